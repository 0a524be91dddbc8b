"""One run of a handler, under Powertools' idempotency, from its message to its ending."""

from __future__ import annotations

import inspect
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from onceward._aws import telemetry
from onceward._concurrency import jobs
from onceward._core.calls.calls import Calls
from onceward._core.calls.closures import short_hash
from onceward._core.calls.ledger import Tools
from onceward._core.deliveries import Delivery
from onceward._core.endings import Again, Ending, Failed, Planned
from onceward._core.pace import Pace
from onceward._core.running import leftovers, reentry
from onceward._core.running.asks import Ask, Permit, Read, ReadRows, Turn
from onceward._core.running.timer import Watch
from onceward._core.settings import Settings
from onceward._core.stored import receipts
from onceward._json import exact_json
from onceward._outbox import outgoing, publishing
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.outside_reads import OutsideRead
from onceward._stores.dynamodb.algebra.queries import Query, Rows
from onceward._stores.dynamodb.algebra.values import ABSENT, Attributes
from onceward._stores.dynamodb.api import actions, querying
from onceward._stores.dynamodb.api.faults import request_error
from onceward._stores.dynamodb.batching import outside
from onceward._stores.dynamodb.staging.draft import Draft
from onceward._stores.dynamodb.staging.forecast import Forecast, Seen
from onceward._stores.dynamodb.staging.savepoints import Savepoints
from onceward._stores.dynamodb.staging.transaction import AsyncTransaction, Transaction
from onceward.errors import Discard, HandlerTimeout, Interrupt, OncewardError, Poison, UsageError
from onceward.message import Message, system_attribute

# A handler that takes less time than a read may be stopped at a read and run again, so that the
# reads of many messages share a request.
GATHER_SECONDS = 0.005


class Surroundings(NamedTuple):
    """What all the runs of one invocation share."""

    settings: Settings
    forecast: Forecast
    tools: Tools
    pace: Pace
    ask: Callable[[Ask], Any]
    is_last_chance: Callable[[Delivery], bool]


class Run:
    def __init__(self, around: Surroundings, watch: Watch, *, gather: bool = False) -> None:
        assert watch.task.subject is not None
        self._around = around
        self._subject = watch.task.subject
        self._gather_until = time.monotonic() + GATHER_SECONDS if gather else 0
        host = weakref.proxy(self)  # with no cycle, a run is freed as soon as it ends
        self._draft = Draft(around.forecast, watch.gate, host)
        self._savepoints = Savepoints(self._draft, watch.gate)
        self.handler = self._subject.parsed.handler.function
        self._calls = Calls(
            self._subject.calls, watch.gate, self._savepoints, host, around.tools, self.handler
        )
        self._suggested: dict[tuple[str, ...], str] = {}  # by each index that was asked
        self._discarded: Discard | None = None
        self._called = False
        self.records = around.settings.table
        self.watch = watch
        self.task = watch.task
        self.is_async = self.handler in around.settings.async_handlers
        self.thread: int | None = None

    def execute(self) -> Ending:
        """Call it in a context of its own, so that what it sets does not reach the next run."""
        self.thread = threading.get_ident()
        telemetry.tag_logs(message_id=self.task.message.id, receipt_id=self._calls.receipt_id)
        if refusal := self.task.tries.refusal:
            ending = self.watch.call(self._calls.take_back)
            return ending if isinstance(ending, Again) else replace(refusal, certain=True)
        outside.current.set(self)
        outside.running.add(self)
        try:
            ending = self.watch.call(self._plan)
        finally:
            outside.running.discard(self)
        assert ending is not None
        recent, handler = self._around.settings.recent, self._subject.parsed.handler
        if self._savepoints.declined:
            recent.saw_decline()
        if self._called or self.watch.seconds >= GATHER_SECONDS:
            recent.quick.discard(handler)
        elif not isinstance(ending, Again):
            recent.quick.add(handler)
        # A run that hung is not tried again in this invocation, whatever it read.
        if isinstance(ending, Failed) and not isinstance(ending.error, HandlerTimeout):
            relied_on = self._draft.plan(with_writes=False)
            return replace(ending, relied_on=relied_on, in_doubt=bool(self._calls.doubts))
        return ending

    def _plan(self) -> Ending:
        subject, draft = self._subject, self._draft
        idempotency = self._around.tools.idempotency
        record = idempotency.run(subject.identity, subject.calls.stored, self._handle)
        if record is None:  # a duplicate, as the next walk through the window will find
            return Again()
        extras: Attributes = {"message_id": self.task.message.id}
        if self._discarded:
            extras["discarded"] = True
        elif draft.outbox:
            extras[outgoing.ATTRIBUTE] = publishing.seal(draft.outbox)
        plan = draft.plan(with_writes=not self._discarded)
        plan.changes[subject.receipt] = receipts.change(
            record, subject.calls.stored, subject.parsed.event_type, extras
        )
        actions.measure(plan, draft.restate)
        return Planned(plan, self._discarded)

    def _handle(self, claim: object) -> None:
        gate, settings = self.watch.gate, self._around.settings
        limit = settings.max_age
        if limit and (sent := self._message().sent_at) and datetime.now(UTC) - sent > limit:
            raise Poison(f"the message is older than max_age ({limit})")
        tx = (AsyncTransaction if self.is_async else Transaction)(
            self._draft, gate, self._savepoints, self._message, self._calls
        )
        held = weakref.ref(tx)
        if hasattr(self.handler, "__wrapped__"):
            reentry.watch(self.handler, gate, self._draft)
        try:
            # The handler has a context of its own, so that `tx` is let go if it was kept in there.
            if self.is_async:
                returned = gate.wait_for(self._await_handler(tx), is_handler=True)
            else:
                returned = copy_context().run(self._call_handler, tx)
        except BaseException as raised:
            # asyncio's TaskGroup wraps whatever its tasks raise, even a single Retry or Discard.
            error = raised
            while (
                isinstance(error, BaseExceptionGroup) and len(set(map(type, error.exceptions))) == 1
            ):
                error = error.exceptions[0]
            if not isinstance(error, Discard):
                raise error  # noqa: B904
            self._discarded, returned = error, None
        finally:
            self._savepoints.end()
        with self._draft.lock:
            gate.check()
            gate.returned, gate.on_use = True, None
        if inspect.isawaitable(returned) or inspect.isgenerator(returned):
            raise UsageError(
                "the handler returned a coroutine or a generator, so its work was not done: "
                "a handler that awaits must be an `async def`, and so must its decorators' wrappers"
            )
        del tx, returned
        if not self._discarded:
            leftovers.require_awaited(gate)
            self._savepoints.require_clear()
            leftovers.require_let_go(gate, held, settings.older_threads)
        self._calls.finish(discarding=bool(self._discarded))

    def _call_handler(self, tx: Any) -> Any:
        self._savepoints.begin()
        return self.handler(self._subject.parsed.message(), tx)

    async def _await_handler(self, tx: Any) -> Any:
        return await self._call_handler(tx)

    def _message(self) -> Message:
        """With copies of everything that a handler could change."""
        received = self.task.message
        return Message(
            received.id,
            received.receive_count,
            system_attribute(received.record, "MessageGroupId"),
            exact_json.copy(received.record),
            dict(self._subject.parsed.payload.attributes),
            partial(self._around.is_last_chance, received),
        )

    def read(self, item: Item) -> Seen:
        self._gather(item)
        return self._ask(Read(self.watch, item))  # type: ignore[no-any-return]

    def rows(self, query: Query) -> Rows:
        if not self._around.forecast.knows(query):
            self._gather(query)
        return self._ask(ReadRows(self.watch, query.counter, query))  # type: ignore[no-any-return]

    def _gather(self, wanted: Item | Query) -> None:
        if time.monotonic() < self._gather_until and threading.get_ident() == self.thread:
            self.watch.gate.stop(Again(read_first=wanted))

    def in_index(
        self, table: Table, index: str, condition: Condition, reverse: bool, limit: int | None
    ) -> dict[Item, Attributes]:
        self._gather_until = 0
        try:
            with jobs.deadline(self._around.tools.deadline):
                found = jobs.run(
                    partial(querying.in_index, table, index, condition, reverse, limit)
                )
        except Exception as error:
            own = isinstance(error, OncewardError)
            self.watch.gate.stop(Failed(error if own else request_error(error)))
        self._suggested[table.name, index, *sorted(condition.names)] = repr(list(found))
        return found

    def seen(self) -> dict[str, str]:
        plan, declined = self._draft.plan(with_writes=True), self._savepoints.declined.copy()
        found: dict[Any, Any] = self._suggested.copy()
        found |= {("exists", repr(i)): does for i, does in self._draft.existence.copy().items()}
        for item, (guard, write) in plan.changes.items():
            if write or item in declined:
                found["declined", repr(item)] = item in declined
            if item in plan.read or (guard.equal and item.table is self.records):  # or a query
                present = {name: v for name, v in guard.equal.items() if v is not ABSENT}
                found["read", repr(item)] = guard.exists, exact_json.canonical(present)
        return {short_hash(key): short_hash(value) for key, value in found.items()}

    def read_outside(self, reads: list[OutsideRead], *, wait: bool) -> None:
        """Wait for earlier messages' writes to commit. If it still misses one, it runs again."""
        forecast, gate = self._around.forecast, self.watch.gate
        if gate.ending or gate.returned:
            return
        self._gather_until = 0
        dated = forecast.dated(reads)
        if wait and forecast.hides_from(reads):
            with suppress(Interrupt):  # the gate stays shut, and this may not be the run's thread
                self._ask(Turn(self.watch, reads))
            dated = forecast.dated(reads)
        self._draft.outside += dated

    def stop_if_ended(self) -> None:
        if self.watch.gate.ending is not None and not self.watch.gate.returned:
            raise Interrupt

    def permit(self, items: Sequence[Item], *, paced: bool) -> Mapping[Item, Attributes | None]:
        self._called, self._gather_until = True, 0
        plan = self._draft.plan(with_writes=not self._discarded)
        return self._ask(Permit(self.watch, plan, items, paced))  # type: ignore[no-any-return]

    def await_turn(self) -> None:
        if self.watch.inline:
            self._ask(Turn(self.watch))
        self._around.pace.await_call()
        if self.watch.gate.ending or time.monotonic() >= self._around.pace.run_by:
            self.watch.gate.stop(Again())

    def _ask(self, ask: Ask) -> Any:
        # A thread that the handler started has none of our context, and so no deadline.
        with jobs.deadline(self._around.tools.deadline):
            answer = self._around.ask(ask)
        if self.watch.gate.ending or isinstance(answer, Ending):
            self.watch.gate.stop(answer)
        return answer
