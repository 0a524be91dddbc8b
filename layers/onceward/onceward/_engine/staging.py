"""Brings a window of units to the point of committing: runs those with no valid plan."""

from __future__ import annotations

import time

from onceward._dynamodb import receipts
from onceward._dynamodb.store import Store
from onceward._engine.history import History
from onceward._engine.runner import Runner
from onceward._engine.settings import Settings
from onceward._engine.settling import Settler
from onceward._engine.work import Subject, Unit
from onceward._staging.view import View
from onceward.outcomes import Outcome
from onceward.tables import Item

# Slow handlers' work is committed this often, so that little is at stake at any time.
SLICE_SECONDS = 1.0


class Stager:
    def __init__(
        self, settings: Settings, store: Store, runner: Runner, settler: Settler, history: History
    ) -> None:
        self._settings = settings
        self._store = store
        self._runner = runner
        self._settler = settler
        self._history = history

    def stage(self, window: list[Unit], run_by: float) -> list[Unit]:
        """The units whose plans can commit now, in order."""
        until = min(time.monotonic() + SLICE_SECONDS, run_by)
        while True:
            version = self._store.version
            ready, wanted = self._pass(window, until)
            self._store.load(wanted + self._precautions(ready))
            if self._store.version == version:
                self._history.mark(None)
                return ready

    def _pass(self, window: list[Unit], until: float) -> tuple[list[Unit], list[Item]]:
        """Always in the window's order, so that waiting for a read costs no unit its place."""
        view = View(self._store)
        ready: list[Unit] = []
        wanted: list[Item] = []
        waiting: set[str | None] = set()  # FIFO groups with a unit that is not ready
        # Sharing a read pays only if another unit can run meanwhile.
        gather = len({unit.delivery.lane or unit for unit in window if not unit.result}) > 1
        first = True  # no earlier unit is unsettled, so none can change what a call relies on
        for unit in window:
            subject, lane = unit.subject, unit.delivery.lane
            if unit.result or (subject and self._is_duplicate(unit, subject)):
                continue
            if lane in self._settler.halted:
                self._settler.hold(unit)
                continue
            may_call, first = first, False
            # A twin with the same key waits until the first is known to have committed.
            free = lane not in waiting and not (subject and subject.receipt in view.staged)
            if subject and free and not unit.failure:
                if unit.plan and not view.admits(unit.plan):
                    unit.plan = None
                may_run = time.monotonic() < until and (may_call or not unit.calls)
                if unit.plan is None and may_run:
                    item = self._runner.run(unit, subject, view, gather)
                    wanted += [item] if item else []
                if unit.plan:
                    view.stage(unit.plan)
                    ready.append(unit)
                    continue
            if lane is not None:
                waiting.add(lane)
        return ready, wanted

    def _is_duplicate(self, unit: Unit, subject: Subject) -> bool:
        """The receipt is judged first. Only a stored one counts, never a mate's staged one."""
        if not receipts.is_live(self._store.known.get(subject.receipt)):
            return False
        if not self._runner.is_duplicate(unit, subject, self._store):
            return False
        stored = self._store.known[subject.receipt] or {}
        if unit.unanswered and stored.get("message_id") == unit.delivery.id:
            self._settler.committed(unit)  # only the reply was lost
            return True
        if unit.delivery.receive_count == 1:
            self._settings.duplicates.seen()
        self._settler.settle(unit, Outcome.DUPLICATE)
        return True

    def _precautions(self, ready: list[Unit]) -> list[Item]:
        """A read costs far less than the cancelled transaction that it can save."""
        duplicates, declines = bool(self._settings.duplicates), bool(self._settings.declines)
        items = []
        for unit in ready:
            assert unit.plan and unit.subject
            if unit.read_ahead or not (duplicates or declines):
                continue
            unit.read_ahead = True
            for item, (guard, _) in unit.plan.changes.items():
                if duplicates if item is unit.subject.receipt else declines and guard.can_decline:
                    items.append(item)
        return items
