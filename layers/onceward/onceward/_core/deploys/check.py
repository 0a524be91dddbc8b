"""Stops a deploy that would lose sight of its receipts, before any handler runs.

A process compares its code with the stored records once for each queue, and keeps the answer.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from onceward._aws import sdk
from onceward._concurrency import jobs
from onceward._core.decoding import keys
from onceward._core.decoding.envelopes import Payload
from onceward._core.decoding.routing import Handlers, type_of
from onceward._core.deliveries import Delivery
from onceward._core.deploys import identity
from onceward._core.deploys.identity import Declared, Deployed
from onceward._core.stored import registry
from onceward._core.stored.records import Records
from onceward.errors import OncewardError, SetupError, StoreError


class _Accepted(NamedTuple):
    """What a process keeps of the record, for the messages of the handler without a type."""

    type_field: keys.Expression
    withheld: set[str]
    met: set[str]  # the types that it has had since the process began


class DeployCheck:
    """For one invocation."""

    def __init__(
        self, records: Records, handlers: Handlers, declared: Declared, context: Any
    ) -> None:
        self._records, self._handlers, self._declared = records, handlers, declared
        self._context = context
        # By the object, since a test may put several versions of a consumer in one process.
        self._accepted: dict[str, _Accepted] = sdk.cache.setdefault("deploys", {}).setdefault(
            (handlers, len(handlers.routes)), {}
        )
        self._queue = ""
        self._has_read = False
        self._failure: OncewardError | None = None

    def refusal(self, messages: Sequence[Delivery]) -> OncewardError | None:
        """Why no message of the batch may run, if there is a reason."""
        try:
            for message in messages:
                self._queue = message.origin
                if self._queue not in self._accepted:
                    # A dead letter names its first queue, whose receipts it must share.
                    self._join(message.first_origin)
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

        A later deploy may have given its type a handler while this process was warm. So the record
        is read again when a type comes here for the first time.
        """
        accepted = self._accepted[self._queue]
        kind = type_of(accepted.type_field, payload)
        if kind and kind not in accepted.met and len(accepted.met) < identity.MAX_REMEMBERED:
            accepted = accepted if self._has_read else self._join()
            accepted.met.add(kind)
        if kind in accepted.withheld:
            raise SetupError(
                f"type={kind!r} has had a handler of its own, whose receipts the handler without "
                f"a type would not find. Register a handler with type={kind!r} again; it can be "
                "the same function. See docs/changes.md."
            )

    def _join(self, source: str | None = None) -> _Accepted:
        handlers, name = self._handlers, self._handlers.original_name
        queues, function = {self._queue, source or self._queue}, registry.function_of(self._context)

        def change(readers: list[Deployed], names: list[str] | None = None) -> tuple[str, set[str]]:
            if names is not None:
                identity.join_queue(names, name, self._declared)
            return identity.join_name(readers, handlers, self._declared, queues, function)

        ids = [registry.CONSUMER_PREFIX + name]
        if self._queue != identity.DIRECT:
            ids.append(registry.QUEUE_PREFIX + self._queue)
        # After one failure, the batch's other messages fail without waiting for the store again.
        if self._failure is not None:
            raise self._failure
        # The other half of the time is for reporting the failure.
        seconds = min(self._context.get_remaining_time_in_millis() / 2000, jobs.time_left())
        try:
            with jobs.deadline(time.monotonic() + seconds):
                field, withheld = registry.update(self._records, ids, change)
        except StoreError as error:
            self._failure = error
            raise
        met = self._accepted[self._queue].met if self._queue in self._accepted else set()
        self._accepted[self._queue] = _Accepted(keys.Expression("type_field", field), withheld, met)
        self._has_read = True
        return self._accepted[self._queue]
