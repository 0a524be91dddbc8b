"""Drives messages to their outcomes, a window at a time: stage, commit, confirm failures."""

from __future__ import annotations

import random
import time
from collections import Counter, deque
from collections.abc import Sequence

from onceward._aws import pauses, sdk
from onceward._dynamodb import commit, packing, receipts
from onceward._dynamodb.commit import Answer, Trouble
from onceward._dynamodb.packing import Member, Pack
from onceward._dynamodb.store import Store
from onceward._engine import timing
from onceward._engine.history import History
from onceward._engine.runner import Runner
from onceward._engine.settings import Settings
from onceward._engine.settling import Settler
from onceward._engine.staging import Stager
from onceward._engine.work import Delivery, Failure, Unit
from onceward._staging.view import View
from onceward.outcomes import Outcome
from onceward.tables import Item

# Bounds the work that one cancellation can undo, so that time and memory grow with the batch.
WINDOW = 256
MAX_DOUBTS = 5
STUCK_SETBACKS = 8


class Waves:
    def __init__(
        self,
        settings: Settings,
        budget: timing.Budget,
        runner: Runner,
        settler: Settler,
        history: History,
    ) -> None:
        self._budget = budget
        self._runner = runner
        self._settler = settler
        self._store = Store()
        self._stager = Stager(settings, self._store, runner, settler, history)
        self.troubles: Counter[Trouble] = Counter()

    def process(self, deliveries: Sequence[Delivery], *, last: bool, patient: bool) -> None:
        """Settles every unit. `last` says that no other message waits for the time."""
        waiting = deque(deliveries)
        window: list[Unit] = []
        halfway = (time.monotonic() + self._budget.run_by) / 2
        while (waiting or window) and time.monotonic() < self._budget.commit_by:
            self._runner.patient = patient or (last and len(waiting) + len(window) == 1)
            window += self._admit(waiting, WINDOW - len(window))
            ready = self._stager.stage(window, self._budget.run_by)
            callers = any(unit.calls and not (unit.plan or unit.result) for unit in window)
            hurried = (callers or not last) and time.monotonic() > halfway
            pause = self._commit(ready, hurried)
            if hurried:
                self._make_way(ready)
            rejudge = self._confirm(window)
            self._tidy(window)
            before, window = len(window), [unit for unit in window if unit.result is None]
            stuck = not (ready or rejudge) and len(window) == before
            if stuck and time.monotonic() >= self._budget.run_by:
                break
            if pause:
                sdk.pause(pause)
        for delivery in waiting:
            delivery.units = [Unit(delivery)]
            window += delivery.units
        for unit in window:
            self._settler.abandon(unit)

    def _admit(self, waiting: deque[Delivery], room: int) -> list[Unit]:
        units: list[Unit] = []
        while waiting and len(units) < room and time.monotonic() < self._budget.run_by:
            delivery = waiting.popleft()
            delivery.units = self._runner.parse(delivery)
            if not delivery.units:
                delivery.units = [Unit(delivery)]
                self._settler.settle(delivery.units[0], Outcome.IGNORED)
            units += delivery.units
        # A redelivery often has a receipt, and its handler should not run if so.
        again = (unit.subject for unit in units if unit.delivery.receive_count > 1)
        self._store.load(subject.receipt for subject in again if subject)
        return units

    def _commit(self, ready: list[Unit], hurried: bool) -> float:
        """Returns how long to pause before trying again."""
        members = [
            Member(unit, unit.plan, unit.delivery.lane, unit.most, unit.setbacks > 0)
            for unit in ready
            if unit.plan
        ]
        troubles: set[Trouble] = set()
        # Polling a busy item with one message would have its mates make way one at a time.
        for pack, answer in commit.commit(packing.lanes(members, polling=not hurried)):
            self.troubles[Trouble.CONFLICT] += answer.conflicts
            if answer.committed:
                self._store.committed(pack.changes)
                for member in pack.members:
                    self._settler.committed(member.owner)
            else:
                troubles |= self._set_back(pack, answer)
        tries = min((unit.setbacks for unit in ready if unit.result is None), default=0)
        if troubles & {Trouble.THROTTLE, Trouble.UNKNOWN}:
            return pauses.retry_pause(tries, random.random())
        return pauses.conflict_pause(tries, random.random()) if Trouble.CONFLICT in troubles else 0

    def _set_back(self, pack: Pack[Unit], answer: Answer) -> set[Trouble]:
        for item, found in answer.found.items():
            self._store.learn(item, found)
        troubled: set[Unit] = set()
        for setback in answer.setbacks:
            named = setback.item
            suspects = [m for m in pack.members if named is None or named in m.plan.changes]
            for unit, plan, *_ in suspects:
                if setback.trouble is not Trouble.REFUSAL:
                    troubled.add(unit)
                    unit.setback = setback.error
                    unit.unanswered += setback.trouble is Trouble.UNKNOWN
                    if unit.unanswered >= sdk.TRIES:
                        unit.plan, unit.failure = None, Failure(setback.error)
                elif len(suspects) > 1:
                    unit.most = min(unit.most, len(suspects) // 2)
                else:
                    unit.plan, unit.failure = None, Failure(setback.error, plan)
        for unit in troubled:
            unit.setbacks += 1
        troubles = {setback.trouble for setback in answer.setbacks}
        self.troubles.update(troubles)
        return troubles

    def _make_way(self, ready: list[Unit]) -> None:
        """Calls and later rounds wait for these, so one on a busy item must not take all day."""
        for unit in ready:
            if unit.result is None and unit.setback and unit.setbacks >= STUCK_SETBACKS:
                unit.plan, unit.failure = None, Failure(unit.setback)

    def _confirm(self, window: list[Unit]) -> bool:
        """Settle the failures that stand. True if one turned out to have a receipt instead."""
        store = self._store
        due, behind = [], set()
        for unit in window:
            lane = unit.delivery.lane
            if unit.result is None:
                if unit.failure and lane not in behind:
                    due.append((unit, unit.failure))
                if lane is not None:
                    behind.add(lane)
        items: list[Item] = []
        for unit, failure in due:
            if unit.subject and not failure.confirmed:
                items += [unit.subject.receipt, *failure.relied_on.changes]
        store.forget(items)
        store.load(items)
        rejudge = False
        for unit, failure in due:
            if unit.subject and not failure.confirmed:
                if receipts.is_live(store.known.get(unit.subject.receipt)):
                    unit.failure, rejudge = None, True
                    continue
                holds = View(store).admits(failure.relied_on)
                if not holds and unit.doubts < MAX_DOUBTS:
                    unit.failure, unit.doubts = None, unit.doubts + 1
                    continue
                # A key that does not fit its table is the message's fault, but a receipt's is not.
                relied = failure.relied_on.changes
                read = all(item in store.known or item in store.invalid for item in relied)
                failure.confirmed = holds and read and unit.subject.receipt in store.known
            self._settler.fail(unit, failure.error, confirmed=failure.confirmed)
        return rejudge

    def _tidy(self, window: list[Unit]) -> None:
        if len(self._store.known) > 4 * WINDOW:
            needed = {item for unit in window if unit.plan for item in unit.plan.changes}
            needed |= {unit.subject.receipt for unit in window if unit.subject}
            self._store.forget(self._store.known.keys() - needed)
