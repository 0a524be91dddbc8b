"""Chooses when to send a pack although later handlers have yet to run, and what to keep back."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from onceward._data.items import Item
from onceward._dynamodb import packing
from onceward._engine.ahead.reads import ReadAhead
from onceward._engine.settings import Recent
from onceward._engine.states import WAITING, Task
from onceward._engine.window import Window

MIN_ACTIONS = 30  # a smaller pack gains less by leaving early than choosing it costs


class EarlyPacks:
    def __init__(self, recent: Recent, window: Window, reads: ReadAhead) -> None:
        self._recent, self._window, self._reads = recent, window, reads
        self._plans = self._actions = 0  # staged since a pack was last considered

    def count(self, staged: Task) -> None:
        self._plans += 1
        self._actions += len(staged.plan.changes)

    def reset(self) -> None:
        self._plans = self._actions = 0

    def due(self, unopened: int) -> tuple[int, set[Hashable]] | None:
        """If a pack's worth has been staged: how many plans are to come, and what to keep back.

        A plan that needs an item of a pack on its way has to wait for the answer, which costs
        more than sending early gains. So the items and groups that later tasks need are kept back.
        """
        if self._actions < MIN_ACTIONS:
            return None
        window, each = self._window, self._actions // self._plans
        unstaged = each * (len(window.tasks) - len(window.line) + unopened)
        if self._actions + each <= packing.best_size(self._actions + unstaged, unstaged):
            return None
        self.reset()
        awaited: set[Hashable] = set()
        waiting = [task for task in window.tasks if task.state is WAITING]
        for task in waiting:
            if subject := task.subject:
                if not subject.habits.known:
                    return None
                awaited.update(subject.guess())
                awaited.add(task.message.group)
        awaited.discard(None)
        for task in window.ready():
            awaited.update(_surprises(task))
            if self._recent.cancellations:
                awaited.update(self._reads.risks(task))
        return len(waiting) + unopened, awaited


def _surprises(task: Task) -> Iterator[Item]:
    """Items that we did not foresee for this task, and so may not foresee for later ones.

    An item that is put whole is usually new, and this message's own.
    """
    assert task.subject is not None
    guess = task.subject.guess()
    for item, (_, write) in task.plan.changes.items():
        if not ((write and write.replaces) or item in guess):
            yield item
