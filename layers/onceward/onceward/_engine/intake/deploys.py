"""Stops a deploy that would lose sight of its receipts, before any handler runs.

A process compares its code with the stored records once for each queue, and keeps the answer.
"""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onceward._aws import sdk
from onceward._data.items import Table
from onceward._decode import identity, keys
from onceward._decode.envelopes import Payload
from onceward._decode.identity import Declared, Reader
from onceward._decode.routing import Handlers, type_of
from onceward._dynamodb import registry
from onceward.errors import OncewardError, SetupError, StoreError
from onceward.message import system_attribute


@dataclass(frozen=True)
class _Accepted:
    """What a process keeps of the record, in the form that each message is checked against."""

    type_field: keys.Expression
    withheld: set[str]
    taken: set[str] | None  # digests of types; None if any type may have been taken

    def knows(self, kind: str | None) -> bool:
        if kind is None or kind in self.withheld or self.taken is None:
            return True
        return identity.digest(kind) in self.taken


class DeployCheck:
    """For one invocation."""

    def __init__(self, table: Table, handlers: Handlers, declared: Declared, context: Any) -> None:
        self._table, self._handlers, self._declared = table, handlers, declared
        self._context = context
        # By the object, since a test may put several versions of a consumer in one process.
        self._accepted: dict[str, _Accepted] = sdk.cache.setdefault("deploys", {}).setdefault(
            (handlers, len(handlers.routes)), {}
        )
        self._queue = ""
        self._failure: OncewardError | None = None

    def refusal(self, records: list[dict[str, Any]]) -> OncewardError | None:
        """Why no message of the batch may run, if there is a reason."""
        try:
            for record in records:
                self._queue = record["eventSourceARN"]
                if self._queue not in self._accepted:
                    # A dead letter names its first queue, whose receipts it must share.
                    self._join(system_attribute(record, "DeadLetterQueueSourceArn"))
        except OncewardError as error:
            return error
        return None

    def require_direct(self) -> None:
        """Raises if a message that came by no queue may not run."""
        self._queue = identity.DIRECT
        if self._queue not in self._accepted:
            self._join()

    def admit(self, payload: Payload) -> None:
        """Raises unless the handler without a type may take this message.

        The first message of each type is noted in the record before it runs. That is how a later
        deploy knows whether a new typed handler takes messages that already have receipts.
        """
        accepted = self._accepted[self._queue]
        if not accepted.knows(type_of(accepted.type_field, payload)):
            accepted = self._join(payload=payload)
        if (
            accepted.withheld
            and (kind := type_of(accepted.type_field, payload)) in accepted.withheld
        ):
            raise SetupError(
                f"type={kind!r} has had a handler of its own, whose receipts the handler without "
                f"a type would not find. Register a handler with type={kind!r} again; it can be "
                "the same function. See docs/changes.md."
            )

    def _join(self, source: str | None = None, payload: Payload | None = None) -> _Accepted:
        handlers, name = self._handlers, self._handlers.original_name
        queues = {self._queue, source or self._queue}

        def change(readers: list[Reader], names: list[str] | None = None) -> _Accepted:
            if names is not None:
                identity.join_queue(names, name, self._declared)
            reader = identity.join_name(readers, handlers, self._declared, queues, self._code())
            type_field = keys.Expression("type_field", reader["watched"])
            direct = self._queue == identity.DIRECT
            withheld = (
                identity.withheld(reader, handlers, direct) if None in handlers.routes else set()
            )
            if payload and (kind := type_of(type_field, payload)) and kind not in withheld:
                identity.note_taken(reader, kind)
            taken = None if reader["taken_any"] else set(reader["taken"])
            return _Accepted(type_field, withheld, taken)

        ids = [registry.CONSUMER_PREFIX + name]
        if self._queue != identity.DIRECT:
            ids.append(registry.QUEUE_PREFIX + self._queue)
        self._accepted[self._queue] = self._update(ids, change)
        return self._accepted[self._queue]

    def _update(self, ids: list[str], change: Callable[..., _Accepted]) -> _Accepted:
        # After one failure, the batch's other messages fail without waiting for DynamoDB again.
        if self._failure is None:
            # The other half of the time is for reporting the failure.
            seconds = min(self._context.get_remaining_time_in_millis() / 2000, sdk.time_left())
            try:
                with sdk.deadline(time.monotonic() + seconds):
                    return registry.update(self._table, ids, change)
            except SetupError:
                raise
            except OncewardError as error:
                self._failure = error
        raise StoreError(f"the consumer's record in {self._table.name} is needed: {self._failure}")

    def _code(self) -> str:
        functions = (inspect.unwrap(one.handler.function) for one in self._handlers.routes.values())
        names = sorted(getattr(one, "__qualname__", "") for one in functions)
        return identity.digest(repr([getattr(self._context, "function_name", ""), *names]))
