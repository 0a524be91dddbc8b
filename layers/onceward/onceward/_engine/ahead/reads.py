"""Reads items before any handler asks for them."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future

from onceward._aws import sdk
from onceward._data.habits import BOUNDS, READS
from onceward._data.items import Item
from onceward._dynamodb.cache import MAX_BATCH_GET, Found, ItemCache
from onceward._engine.settings import Recent
from onceward._engine.states import Task
from onceward._engine.window import Window

# The first request is small, so that handlers can start soon. Each later one is a little larger.
FIRST_KEYS, MORE_KEYS = 30, 10


class ReadAhead:
    def __init__(self, recent: Recent, cache: ItemCache, window: Window) -> None:
        self._recent, self._cache, self._window = recent, cache, window
        self._items: list[Item] = []  # for the next request
        self._tasks: list[Task] = []  # that need them
        self._size = FIRST_KEYS
        self._jobs: dict[Task, Future[Found]] = {}
        self._failed = False

    def expect(self, task: Task) -> None:
        """Read what a new task will probably need, while later messages are being parsed.

        Only for quick handlers, as it could be out of date before a slow one's turn comes.
        """
        recent, subject = self._recent, task.subject
        if subject is None or subject.parsed.handler not in recent.quick or self._failed:
            return
        items = [subject.receipt] if recent.duplicates and task.message.receive_count == 1 else []
        wanted = READS | BOUNDS if recent.declines else READS
        if subject.habits.uses & wanted:
            items += [item for item, use in subject.guess().items() if use & wanted]
        if len(self._items) + len(items) > self._size:
            self.flush()
        if items:
            self._items += items
            self._tasks.append(task)

    def flush(self) -> None:
        if job := self._items and self._cache.prefetch(self._items):
            self._jobs |= dict.fromkeys(self._tasks, job)
            self._size = min(self._size + MORE_KEYS, MAX_BATCH_GET)
        self._items, self._tasks = [], []

    def await_reads(self, task: Task) -> None:
        if self._jobs and (job := self._jobs.get(task)):
            self._jobs = {other: its for other, its in self._jobs.items() if its is not job}
            self._failed |= not self._cache.collect(job, self._window.needs)

    def await_requests(self) -> None:
        sdk.await_all(set(self._jobs.values()))

    def after_runs(self) -> list[Item]:
        """What is still worth reading before plans are sent. Each task is asked only once."""
        items: list[Item] = []
        for task in self._window.ready() if self._recent.cancellations else ():
            items += self.risks(task)
            task.tries.read_ahead = True
        return items

    def risks(self, task: Task) -> Iterator[Item]:
        """The unread items on which its plan may well fail, after a recent duplicate or decline.

        A read costs far less than a cancelled commit.
        """
        assert task.subject is not None
        recent, tried = self._recent, self._failed or task.tries.read_ahead
        for item, (guard, _) in () if tried else task.plan.changes.items():
            is_receipt = item is task.subject.receipt
            likely = recent.duplicates if is_receipt else recent.declines and guard.can_decline
            if likely and item not in self._cache.known:
                yield item
