"""Decides which handlers start, and moves each task on when its run has ended."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import assert_never

from onceward._concurrency import pauses
from onceward._core.deliveries import Delivery
from onceward._core.endings import Again, Ending, Failed, Paused, Planned
from onceward._core.outcomes.history import History, why_barred
from onceward._core.outcomes.settling import Settler
from onceward._core.running.runner import Run, Surroundings
from onceward._core.running.timer import Timer
from onceward._core.running.workers import Workers
from onceward._core.tasks import FAILING, RUNNING, STAGED, WAITING, Task
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.queries import Query
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward._stores.dynamodb.batching.read_ahead import ReadAhead
from onceward._stores.dynamodb.batching.window import Window

MAX_GATHERS = 3


class Scheduler:
    def __init__(
        self,
        around: Surroundings,
        cache: ItemCache,
        window: Window,
        reads: ReadAhead,
        workers: Workers,
        timer: Timer,
        history: History,
        settler: Settler,
    ) -> None:
        self._around = around
        self._settings = around.settings
        self._cache = cache
        self._window = window
        self._reads = reads
        self._workers = workers
        self._timer = timer
        self._history = history
        self._settler = settler
        self._plain_runs = 0
        self._gathered: list[Item | Query] = []  # what runs were stopped to read together

    def advance(self, commit_is_due: Callable[[], bool]) -> bool:
        """Start every handler that may start. True if any is now running on another thread.

        Handlers on the engine's own thread wait while a commit is due.
        """
        started = False
        while True:
            version = self._cache.version
            started |= self._start_runs(commit_is_due)
            wanted, self._gathered = self._gathered, []
            if not self._workers.busy():
                wanted += self._reads.after_runs()
            if wanted and self._cache.load(wanted):
                self._settings.recent.quick.clear()  # each run now reads alone, and meets the error
            if version == self._cache.version:
                break
        if not self._workers.running:
            self._history.mark(None)
        return started and not self._workers.inline

    def _start_runs(self, commit_is_due: Callable[[], bool]) -> bool:
        workers, started = self._workers, False
        # Stopping a run to share its read pays only if another task can run meanwhile.
        gather = len(self._window.heads()) > 1
        # Tasks that have paused go last, in case they are the only ones with a problem.
        for paused in (False, True) if self._around.pace.resumes_at else (False,):
            for task in self._window.walk():
                may_run = self._around.pace.may_run() and not (workers.inline and commit_is_due())
                if may_run and bool(task.tries.pauses) == paused:
                    started |= self._start(task, gather and workers.inline)
            if started:
                break
        return started

    def _start(self, task: Task, gather: bool) -> bool:
        message, subject = task.message, task.subject
        assert subject is not None
        stored = self._cache.known.get(subject.receipt, subject.calls.stored)
        if barred := why_barred(message, stored):
            task.move(FAILING, Failed(barred))
            return False
        is_async = subject.parsed.handler.function in self._settings.async_handlers
        if not (self._has_room(task, is_async) and self._is_its_turn(task)):
            return False
        # Earlier tasks are waiting for a shared read. What they then stage could force this run
        # to be repeated, so a slow handler waits for them.
        quick = subject.parsed.handler in self._settings.recent.quick
        if self._gathered and not quick:
            return False
        suspect = _is_suspect(task)
        self._history.mark(message if suspect else None)
        if subject.receipt in self._cache.known:
            subject.calls.learn(self._cache.known[subject.receipt])
        gather = gather and quick and not suspect and task.tries.gathers < MAX_GATHERS
        task.move(RUNNING)
        self._plain_runs += not is_async
        # If it hangs once more it is given up, and its followers should then have time to run.
        alone = not (message.overruns and self._is_last_before_followers(message))
        self._workers.start(Run(self._around, self._timer.watch(task, alone=alone), gather=gather))
        return True

    def _has_room(self, task: Task, is_async: bool) -> bool:
        running = self._workers.running
        if not running:
            return True
        # If the process dies, only a message that ran alone can be blamed for it.
        if _is_suspect(task) or _is_suspect(next(iter(running))):
            return False
        if not is_async and self._plain_runs >= self._settings.slots(is_async=False):
            return False
        group = task.message.group
        if group is not None and any(other.message.group == group for other in running):
            return False
        return len(running) < self._settings.slots(is_async=True)

    def _is_its_turn(self, task: Task) -> bool:
        """Tasks that lost an item to one another take turns, or all but one would lose again."""
        item, reservations = task.tries.contested, self._window.reservations
        if task.tries.missed_a_write and self._workers.inline and self._window.line:
            return False  # it would miss the next write too
        if task in reservations.plans:  # it has made a call, and waits only for those in its way
            return not reservations.is_blocked(task)
        if item is None:
            return True
        rivals = (other.tries.contested == item for other in self._workers.running)
        return not any(rivals) and not reservations.holders(item, but=task)

    def finish(self, run: Run, ending: Ending) -> None:
        task = run.task
        self._plain_runs -= not run.is_async
        if run.watch.needs_a_thread:
            self._settings.threading_handlers.add(run.handler)
        if not isinstance(ending, Again):
            self._window.reservations.stop_waiting(task)
        match ending:
            case Planned():
                task.move(STAGED, ending)
                assert task.subject is not None
                body = task.subject.parsed.payload.value
                task.subject.habits.learn(body, ending.plan, self._settings.table)
            case Failed():
                task.move(FAILING, ending)
            case Paused():
                self._pause(task, ending)
            case Again():
                task.move(WAITING)
                if ending.read_first is not None:
                    task.tries.gathers += 1
                    self._gathered.append(ending.read_first)
            case _:
                assert_never(ending)

    def _pause(self, task: Task, ending: Paused) -> None:
        pace, tries, needed = self._around.pace, task.tries, self._timer.fair_time
        tries.pauses += 1
        tries.error = ending.error
        # Even with after=0 it waits a little longer each time, so that it cannot spin.
        seconds = pauses.retry_pause(tries.pauses, random.random())
        asked = ending.error.seconds
        seconds = max(seconds, 2 ** min(tries.pauses - 1, 5) if asked is None else asked)
        # On its last chance, pausing would leave its followers to be dead-lettered without a run.
        # And the caller of `process` decides for itself whether to wait.
        if self._is_last_before_followers(task.message) or task.message.given:
            task.move(FAILING, Failed(ending.error))
        else:
            pace.pause(seconds, needed)
            task.move(WAITING)

    def _is_last_before_followers(self, message: Delivery) -> bool:
        return self._settler.has_followers(message) and self._settler.is_last_chance(message)


def _is_suspect(task: Task) -> bool:
    """The process may have died on its last receive."""
    return bool(task.message.deaths or task.message.unreported)
