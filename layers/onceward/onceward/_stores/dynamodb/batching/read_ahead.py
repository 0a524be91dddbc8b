"""Reads items before any handler asks for them. It only affects speed: the guards check them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from onceward._concurrency import jobs
from onceward._core.settings import Recent
from onceward._core.tasks import Task
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.api.cache import MAX_BATCH_GET, Found, ItemCache
from onceward._stores.dynamodb.batching.habits import BOUNDS, READS
from onceward._stores.dynamodb.batching.window import Window

# The first request is small, so that handlers can start soon. Each later one is a little larger.
FIRST_KEYS, MORE_KEYS = 30, 10
PATIENCE = 0.5  # seconds; a guess may be wrong, so no handler waits longer than this for one


class _Request(NamedTuple):
    job: Future[Found]
    deadline: float


class ReadAhead:
    def __init__(self, recent: Recent, cache: ItemCache, window: Window) -> None:
        self._recent, self._cache, self._window = recent, cache, window
        self._items: list[Item] = []  # for the next request
        self._tasks: list[Task] = []  # that need them
        self._size = FIRST_KEYS
        self._requests: dict[Task, _Request] = {}
        # When DynamoDB is struggling to answer, we stop all reads that nobody has asked for.
        self._failed = False

    def expect(self, task: Task) -> None:
        """Read what a new task will probably need, while later messages are being parsed.

        Not for a slow handler, as it could be out of date before its turn comes. And not for a
        redelivery, which often turns out to need no run.
        """
        recent, subject = self._recent, task.subject
        if subject is None or self._failed or task.message.receive_count > 1:
            return
        if subject.parsed.handler not in recent.quick:
            return
        items = [subject.receipt] if recent.duplicates else []
        wanted = READS | BOUNDS if recent.declines else READS
        if subject.habits.uses & wanted:
            guess = subject.habits.guess(subject.parsed.payload.value, subject.receipt.table)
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

    def await_reads(self, task: Task) -> None:
        if (request := self._requests.get(task)) is None:
            return
        self._requests = {other: its for other, its in self._requests.items() if its != request}
        with jobs.deadline(request.deadline):
            self._failed |= not self._cache.collect(request.job, self._window.needs)

    def await_requests(self) -> None:
        for task in list(self._requests):
            self.await_reads(task)

    def after_runs(self) -> list[Item]:
        """What is still worth reading before plans are sent. Each task is asked only once."""
        items: list[Item] = []
        if self._recent.cancellations:
            for task in self._window.ready():
                items += self._risks(task)
                task.tries.read_ahead = True
        return items

    def _risks(self, task: Task) -> Iterator[Item]:
        """The unread items on which its plan may well fail, after a recent duplicate or decline.

        A read costs far less than a cancelled commit.
        """
        assert task.subject is not None
        if self._failed or task.tries.read_ahead:
            return
        recent = self._recent
        for item, (guard, _) in task.plan.changes.items():
            is_receipt = item is task.subject.receipt
            likely = recent.duplicates if is_receipt else recent.declines and guard.can_decline
            if likely and item not in self._cache.known:
                yield item
