"""This store's side of one run: it gives the run's draft what it reads, and makes a plan of it."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from onceward._concurrency import jobs
from onceward._core.boundary.endings import Again, Ending, Failed, Staged
from onceward._core.calls.closures import short_hash
from onceward._core.running.asks import Ask
from onceward._core.running.timer import Watch
from onceward._core.store import Batch
from onceward._core.stored.records import Record
from onceward._core.transaction import Makings
from onceward._json import exact_json
from onceward._outbox import outgoing
from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.outside_reads import OutsideRead
from onceward._stores.dynamodb.algebra.plans import Plan
from onceward._stores.dynamodb.algebra.queries import Query, Rows
from onceward._stores.dynamodb.algebra.values import ABSENT, Attributes
from onceward._stores.dynamodb.api import actions, querying
from onceward._stores.dynamodb.api.faults import request_error
from onceward._stores.dynamodb.api.records import change_of
from onceward._stores.dynamodb.batching import outside
from onceward._stores.dynamodb.batching.asks import Permit, Read, ReadRows, Turn
from onceward._stores.dynamodb.batching.read_ahead import ReadAhead
from onceward._stores.dynamodb.batching.window import Window
from onceward._stores.dynamodb.batching.work import Work
from onceward._stores.dynamodb.staging.draft import Draft
from onceward._stores.dynamodb.staging.forecast import Seen
from onceward._stores.dynamodb.staging.savepoints import Savepoints
from onceward._stores.dynamodb.staging.transaction import AsyncTransaction, Transaction
from onceward.errors import Interrupt, OncewardError

# A handler that takes less time than a read may be stopped at a read and run again, so that the
# reads of many messages share a request.
GATHER_SECONDS = 0.005


class PlanningAttempt:
    def __init__(
        self,
        batch: Batch,
        window: Window,
        reads: ReadAhead,
        answer_here: Callable[[Ask], None],
        watch: Watch,
        gather: bool,
    ) -> None:
        self._task = task = cast(Work, watch.task)
        assert task.subject is not None and task.receipt is not None
        self._subject, self._receipt = task.subject, task.receipt
        self._batch, self._window, self._reads = batch, window, reads
        self._answer_here, self._watch, self._forecast = answer_here, watch, window.forecast
        self._gather_until = time.monotonic() + GATHER_SECONDS if gather else 0
        self._thread = threading.get_ident()
        self._wanted: Item | Query | None = None  # the read that it was stopped at
        self._suggested: dict[tuple[str, ...], str] = {}  # by each index that was asked
        self._has_shared_read = False  # from a thread that may have been working for another run
        self._with_writes, task.is_calling = True, False
        # With no reference cycle, a run is freed as soon as it ends.
        self._draft = Draft(self._forecast, watch.gate, weakref.proxy(self))
        self.scopes = Savepoints(self._draft, watch.gate)
        self.records = task.receipt.table

    def transaction(
        self, makings: Makings, receipt: Callable[[], Record], *, is_async: bool
    ) -> object:
        return (AsyncTransaction if is_async else Transaction)(makings, self._draft, self.scopes)

    def run(self, work: Callable[[], Ending]) -> Ending:
        outside.current.set(self)
        outside.running.add(self)
        try:
            ending = work()
        finally:
            outside.running.discard(self)
        recent, handler = self._reads.recent, self._subject.parsed.handler
        if self.scopes.declined:
            recent.saw_decline()
        if self._task.is_calling or self._watch.seconds >= GATHER_SECONDS:
            recent.quick.discard(handler)
        elif not isinstance(ending, Again):
            recent.quick.add(handler)
        return ending

    def returned(self, *, discarding: bool) -> None:
        self._with_writes = not discarding

    def stage(self, receipt: Record) -> Plan:
        plan = self._draft.plan(with_writes=self._with_writes)
        # The rest of a receipt is too small to matter.
        plan.size = len(receipt["data"]) + values.size(receipt.get(outgoing.ATTRIBUTE, ""))
        actions.measure(plan, self._draft.restate)
        plan.changes[self._receipt] = change_of(self._subject.calls.stored, receipt)
        return plan

    def relied_on(self) -> Plan:
        return self._draft.plan(with_writes=False)

    def ended(self, ending: Ending) -> None:
        reads, parsed = self._reads, self._subject.parsed
        if isinstance(ending, Again) and not self._task.crowded and self._lost_in_a_crowd():
            self._task.crowded, self._task.contested = True, None
        if not isinstance(ending, Again):
            self._window.reservations.stop_waiting(self._task)
        elif self._wanted is not None:
            self._task.gathers += 1
            reads.gathered.append(self._wanted)
        if isinstance(ending, Staged):
            habits = reads.recent.habits[parsed.handler]
            habits.learn(parsed.payload.value, ending.effects, self.records)

    def _lost_in_a_crowd(self) -> bool:
        """Whether it had to give way because of a read that may have been another handler's."""
        if not (self._has_shared_read and (item := self._task.contested)):
            return False
        return any(read.token == item or read.covers(item) for read in self._draft.outside)

    def read(self, item: Item) -> Seen:
        self._gather(item)
        return self._ask(Read(self._watch, item))  # type: ignore[no-any-return]

    def rows(self, query: Query) -> Rows:
        if not self._forecast.knows(query):
            self._gather(query)
        return self._ask(ReadRows(self._watch, query.counter, query))  # type: ignore[no-any-return]

    def _gather(self, wanted: Item | Query) -> None:
        if time.monotonic() < self._gather_until and threading.get_ident() == self._thread:
            self._wanted = self._wanted or wanted
            self._watch.gate.stop(Again())

    def in_index(
        self, table: Table, index: str, condition: Condition, reverse: bool, limit: int | None
    ) -> dict[Item, Attributes]:
        self._gather_until = 0
        try:
            with jobs.deadline(self._batch.commit_by):
                found = jobs.run(
                    partial(querying.in_index, table, index, condition, reverse, limit)
                )
        except Exception as error:
            own = isinstance(error, OncewardError)
            self._watch.gate.stop(Failed(error if own else request_error(error, [table])))
        self._suggested[table.name, index, *sorted(condition.names)] = repr(list(found))
        return found

    def seen(self) -> dict[str, str]:
        plan, declined = self._draft.plan(with_writes=True), self.scopes.declined.copy()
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
        forecast, gate = self._forecast, self._watch.gate
        if gate.ending or gate.returned:
            return
        self._gather_until = 0
        self._has_shared_read |= not wait
        dated = forecast.dated(reads)
        if wait and forecast.hides_from(reads):
            with suppress(Interrupt):  # the gate stays shut, and this may not be the run's thread
                self._ask(Turn(self._watch, reads))
            dated = forecast.dated(reads)
        self._draft.outside += dated

    def stop_if_ended(self) -> None:
        if self._watch.gate.ending is not None and not self._watch.gate.returned:
            raise Interrupt

    def permit(self, ids: Sequence[str], *, paced: bool) -> Mapping[str, Record | None]:
        self._task.is_calling, self._gather_until = True, 0
        plan, items = (
            self._draft.plan(with_writes=self._with_writes),
            [self.records[i] for i in ids],
        )
        return self._ask(Permit(self._watch, self._task, plan, items, paced))  # type: ignore[no-any-return]

    def make_way(self) -> None:
        if self._watch.inline:
            self._ask(Turn(self._watch))

    def _ask(self, ask: Ask) -> Any:
        return self._batch.workers.ask(ask, self._answer_here)
