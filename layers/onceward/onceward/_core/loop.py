"""The main loop: it drives each task through its states, until all are done or time is up."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onceward._core.calls.ledger import Tools
from onceward._core.deadlines import Deadlines
from onceward._core.deliveries import Delivery
from onceward._core.intake.backlog import Backlog
from onceward._core.intake.opening import Intake
from onceward._core.outcomes.history import History
from onceward._core.outcomes.settling import Settler
from onceward._core.pace import Pace
from onceward._core.running import workers
from onceward._core.running.asks import Ask, Read
from onceward._core.running.runner import Surroundings
from onceward._core.running.scheduler import Scheduler
from onceward._core.running.timer import Timer
from onceward._core.settings import Settings
from onceward._core.stored.call_records import CallRecords
from onceward._core.stored.receipts import Idempotency
from onceward._core.stored.registry import function_of
from onceward._core.tasks import DONE, RUNNING, Task
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward._stores.dynamodb.batching import confirming
from onceward._stores.dynamodb.batching.committer import Committer
from onceward._stores.dynamodb.batching.read_ahead import ReadAhead
from onceward._stores.dynamodb.batching.serving import Server
from onceward._stores.dynamodb.batching.window import Window
from onceward._stores.dynamodb.staging.declarations import Declarations

# How many tasks are worked on at a time. It bounds the work that one cancelled transaction can
# undo, so that time and memory grow no faster than the batch.
WINDOW = 256


class Loop:
    def __init__(
        self,
        settings: Settings,
        context: Any,
        deadlines: Deadlines,
        history: History,
        settler: Settler,
    ) -> None:
        self._deadlines, self._settler = deadlines, settler
        self._size = max(WINDOW, settings.concurrency or 0)
        self._last_round, self._halfway = True, deadlines.run_by
        self.pace = pace = Pace(settings.calls_per_second, deadlines.run_by)
        self._cache = cache = ItemCache()
        self._timer = timer = Timer(deadlines)
        idempotency = Idempotency(settings.keep_seconds, context)
        self._intake = Intake(settings, cache, idempotency, history, settler, timer)
        self._unopened = Backlog(self._intake, settler, ())
        tables = Declarations(settings.table, settings.handlers.original_name, function_of(context))
        self._window = window = Window(cache, tables, self._settle_early)
        self._reads = reads = ReadAhead(settings.recent, cache, window)
        self._workers = crew = workers.Workers(
            lambda *end: self._scheduler.finish(*end), self._work_until, inline=settings.inline
        )
        records = CallRecords(shared=not settings.inline)
        tools = Tools(idempotency, records, settings.undos, settings.not_made, deadlines.commit_by)
        around = Surroundings(
            settings, window.forecast, tools, pace, crew.ask, settler.is_last_chance
        )
        self._committer = Committer(cache, window, crew, settler, self._is_hurried)
        self._scheduler: Scheduler = Scheduler(
            around, cache, window, reads, crew, timer, history, settler
        )
        self._server = Server(cache, window, settler, pace)
        self.troubles = self._committer.troubles

    def process(self, messages: Sequence[Delivery], *, last: bool, patient: bool) -> None:
        """Give every message an outcome.

        `last` says that no later round needs any time. With `patient`, any one handler may use all
        the time that is left, unless other records of its message need some.
        """
        self._unopened, self._last_round = Backlog(self._intake, self._settler, messages), last
        self._halfway = (time.monotonic() + self._deadlines.run_by) / 2
        window, committer = self._window, self._committer
        while self._unopened or window.tasks:
            self._timer.patient = patient or self._is_last_task()
            self._parse_more()
            self._timer.patient = (patient and not self._records_wait()) or self._is_last_task()
            started = self._scheduler.advance(committer.is_due)
            # Handlers that have just started may be done in a moment, and could share the commit.
            progress = self._step(commit=not started or committer.is_due(), started=started)
            window.drop_finished(self._size)
            if self._is_stuck(progress):
                break
        self._workers.stop_all()
        for task in window.tasks:
            self._settler.abandon(task)
        self._unopened.abandon()
        window.drop_finished(self._size)
        window.disturb()

    def _settle_early(self, task: Task) -> bool:
        self._reads.await_reads(task)  # its receipt may be among them
        return self._intake.settle_early(task)

    def _step(self, *, commit: bool, started: bool = False) -> bool:
        """Do everything but run handlers, then wait for news. Returns whether anything happened."""
        more = len(self._unopened) + (len(self._workers.running) if self._workers.busy() else 0)
        progress = commit and self._committer.send(more, see_off=bool(self._unopened))
        progress |= self._server.serve(self._workers.asks)
        progress |= confirming.confirm(self._window, self._cache, self._settler)
        if not (progress or started):
            seconds = self._seconds_to_wait()
        else:
            seconds = workers.LINGER_SECONDS if self._workers.busy() else 0
        progress |= self._workers.wait(seconds, in_background=self._committer.sending)
        self._committer.give_up_if_late()
        running = len(self._workers.running)
        self._workers.stop_overdue(others_wait=self._others_wait, run_by=self._deadlines.run_by)
        return progress or len(self._workers.running) < running

    def _work_until(self, ask: Ask) -> None:
        """A handler on the engine's own thread has a question, so the engine works inside it."""
        while ask.open:
            if isinstance(ask, Read) and ask.item not in self._cache.in_flight:
                self._server.serve(self._workers.asks)
            else:
                self._window.update()
                self._step(commit=True)

    def _parse_more(self) -> None:
        tasks, opened = self._window.tasks, len(self._window.tasks)
        running = bool(self._workers.running)
        self._unopened.fill(tasks, self._size, self.pace, self._reads.expect, running=running)
        self._reads.flush()
        # A redelivery often has a receipt, and then its handler should not run at all.
        again = (task.subject for task in tasks[opened:] if task.message.receive_count > 1)
        self._cache.load(subject.receipt for subject in again if subject)

    def _is_last_task(self) -> bool:
        return self._last_round and len(self._unopened) + len(self._window.tasks) == 1

    def _records_wait(self) -> bool:
        """Whether a record that hangs would keep others of its own message from committing.

        It would do so on every receive, as they always come in the same order. On a FIFO queue they
        have to wait for it in any case.
        """
        self._window.update()  # this settles the records that earlier receives have committed
        unfinished = [task.message for task in self._window.tasks if task.state is not DONE]
        standard = [each for each in (*unfinished, *self._unopened.partial) if each.group is None]
        return len(set(standard)) < len(standard)

    def _is_stuck(self, progress: bool) -> bool:
        if self._committer.sending:
            return False
        if time.monotonic() >= self._deadlines.commit_by:
            return True
        return self.pace.over and not (progress or self._workers.running or self._window.line)

    def _seconds_to_wait(self) -> float:
        """Until the next thing that the clock, and not another thread, will bring."""
        now, running = time.monotonic(), self._workers.running
        instants = [self._committer.retry_at] if self._window.line else []
        if not self.pace.over:
            instants += [
                self.pace.resumes_at,
                self.pace.next_permit_at if self._workers.asks else 0,
            ]
        threaded = running and not self._workers.inline
        if threaded or self._committer.sending:
            instants += [run.watch.limit for run in running.values()]
            instants += [self._deadlines.run_by, self._deadlines.commit_by, now + 1]
        return min((instant - now for instant in instants if instant > now), default=0)

    def _others_wait(self) -> bool:
        """Whether any task is waiting for a place, or for one that is running."""
        line = self._window.line
        idle = (t.state not in (RUNNING, DONE) and t not in line for t in self._window.tasks)
        return bool(not self._last_round or self._unopened or self._workers.asks or any(idle))

    def _is_hurried(self) -> bool:
        """Whether half of the time has gone, and something is waiting for the plans in line."""
        if time.monotonic() < self._halfway:
            return False
        settler, messages = self._settler, (task.message for task in self._window.heads())
        heads = (settler.has_followers(each) and settler.is_last_chance(each) for each in messages)
        callers = (not isinstance(ask, Read) for ask in self._workers.asks)
        return not self._last_round or any(callers) or any(heads)

    @contextmanager
    def running(self) -> Iterator[None]:
        """However the invocation ends, no handler can stage or call afterwards."""
        with self._timer.installed():
            try:
                yield
            finally:
                self._workers.stop_all()
                self._committer.await_requests()
                self._reads.await_requests()
