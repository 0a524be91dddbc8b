"""Reads items before any handler asks for them. It only affects speed: the guards check them."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from onceward._concurrency import jobs
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.queries import Query
from onceward._stores.dynamodb.api.cache import MAX_BATCH_GET, Fetched, ItemCache
from onceward._stores.dynamodb.batching.habits import BOUNDS, READS, Habits
from onceward._stores.dynamodb.batching.work import Work

# The first request is small, so that handlers can start soon. Each later one is a little larger.
FIRST_KEYS, MORE_KEYS = 30, 10
PATIENCE = 0.5  # seconds; a guess may be wrong, so no handler waits longer than this for one
_REMEMBERED_BATCHES = 4


@dataclass
class Recent:
    """What the last few batches were like. It only affects speed."""

    # For how many more batches it is worth reading ahead, because we have seen one of these.
    duplicates: int = 0
    declines: int = 0
    quick: set[object] = field(default_factory=set)  # handlers whose last run took no time
    habits: defaultdict[object, Habits] = field(default_factory=lambda: defaultdict(Habits))

    @property
    def cancellations(self) -> bool:
        """Whether a commit is likely to be cancelled, unless its items are read first."""
        return bool(self.duplicates or self.declines)

    def is_quick(self, task: Work) -> bool:
        return task.subject is not None and task.subject.parsed.handler in self.quick

    def saw_duplicate(self) -> None:
        self.duplicates = _REMEMBERED_BATCHES

    def saw_decline(self) -> None:
        self.declines = _REMEMBERED_BATCHES

    def fade(self) -> None:
        self.duplicates = max(self.duplicates - 1, 0)
        self.declines = max(self.declines - 1, 0)


class _Request(NamedTuple):
    job: Future[Fetched]
    deadline: float


class ReadAhead:
    def __init__(self, recent: Recent, cache: ItemCache) -> None:
        self.recent, self._cache = recent, cache
        self.gathered: list[Item | Query] = []  # what runs were stopped at, to be read together
        self._items: list[Item] = []  # for the next request
        self._tasks: list[Work] = []  # that need them
        self._size = FIRST_KEYS
        self._requests: dict[Work, _Request] = {}
        # When DynamoDB is struggling to answer, we stop all reads that nobody has asked for.
        self._failed = False

    def expect(self, task: Work) -> None:
        """Read what a new task will probably need, while later messages are being parsed.

        Not for a slow handler, as it could be out of date before its turn comes.
        """
        recent, receipt = self.recent, task.receipt
        if task.subject is None or receipt is None or self._failed or not recent.is_quick(task):
            return
        parsed, items = task.subject.parsed, [receipt] if recent.duplicates else []
        habits, wanted = recent.habits[parsed.handler], READS | BOUNDS if recent.declines else READS
        if habits.uses & wanted:
            guess = habits.guess(parsed.payload.value, receipt.table)
            items += [item for item, use in guess.items() if use & wanted]
        if len(self._items) + len(items) > self._size:
            self.flush()
        if items:
            self._items += items
            self._tasks.append(task)

    def flush(self) -> None:
        if not self._items:
            return
        deadline = time.monotonic() + min(PATIENCE, jobs.time_left() / 20)
        with jobs.deadline(deadline):
            job = None if self._failed else self._cache.prefetch(self._items)
        if job is not None:
            self._requests |= dict.fromkeys(self._tasks, _Request(job, deadline))
            self._size = min(self._size + MORE_KEYS, MAX_BATCH_GET)
            self._failed = not job.done() and time.monotonic() >= deadline  # it never left
        self._items, self._tasks = [], []

    def await_reads(self, task: Work, matters: Callable[[set[Item]], bool]) -> None:
        if (request := self._requests.get(task)) is None:
            return
        self._requests = {other: its for other, its in self._requests.items() if its != request}
        with jobs.deadline(request.deadline):
            self._failed |= not self._cache.collect(request.job, matters)

    def await_requests(self) -> None:
        for task in list(self._requests):
            self.await_reads(task, lambda _: False)

    def after_runs(self, ready: Iterable[Work]) -> None:
        """Read what runs were stopped at, and what is worth knowing before these plans are sent."""
        wanted, self.gathered = self.gathered, []
        for task in ready if self.recent.cancellations else ():
            wanted += self._risks(task)
            task.read_ahead = True
        if wanted and self._cache.load(wanted):
            self.recent.quick.clear()  # each run now reads alone, and meets the error

    def _risks(self, task: Work) -> Iterator[Item]:
        """The unread items on which its plan may well fail, after a recent duplicate or decline.

        A read costs far less than a cancelled commit.
        """
        if self._failed or task.read_ahead:
            return
        recent = self.recent
        for item, (guard, _) in task.plan.changes.items():
            is_receipt = item is task.receipt
            likely = recent.duplicates if is_receipt else recent.declines and guard.can_decline
            if likely and item not in self._cache.known:
                yield item
