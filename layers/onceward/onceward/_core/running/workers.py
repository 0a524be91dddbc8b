"""Where runs execute: on the core's own thread, or on threads of their own."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from types import FrameType
from typing import Any, Protocol

from onceward._concurrency import jobs, threads
from onceward._core.boundary.endings import Again, Ending
from onceward._core.deadlines import Deadlines
from onceward._core.pace import Pace
from onceward._core.running.asks import Ask
from onceward._core.running.timer import Watch, stack_of
from onceward._core.tasks import Task

# After one piece of news, wait this long for the next, so that more work shares each request.
LINGER_SECONDS = 0.002
MAX_LINGER_SECONDS = 0.025
UNWINDING_SECONDS = 2


class Run(Protocol):
    watch: Watch
    is_async: bool
    thread: int | None

    def execute(self) -> Ending: ...
    def conclude(self, ending: Ending) -> None: ...


class Workers:
    def __init__(self, deadlines: Deadlines, pace: Pace, *, inline: bool) -> None:
        self._deadlines, self._pace = deadlines, pace
        self.inline = inline  # whether runs execute on the core's own thread
        self._cores_thread = threading.get_ident()
        self._inbox: threads.Mailbox[Callable[[], object]] = threads.Mailbox()
        self.running: dict[Task, Run] = {}
        self.plain_runs = 0  # those among them that are not async
        self.asks: list[Ask] = []

    def start(self, run: Run) -> None:
        self.running[run.watch.task], run.watch.inline = run, self.inline
        self.plain_runs += not run.is_async
        if not self.inline:
            threads.start(partial(self._execute, run))
            return
        self._ended(run, copy_context().run(run.execute))
        self.inline = not run.watch.needs_a_thread

    def _execute(self, run: Run) -> None:
        try:
            self._inbox.put(partial(self._ended, run, run.execute()))
        except BaseException as error:
            self._inbox.put(partial(_raise, error))

    def when_done(self, job: Future[Any], then: Callable[[Future[Any]], object]) -> None:
        """Have `wait` call this, on the core's thread."""
        job.add_done_callback(lambda done: self._inbox.put(partial(then, done)))

    def ask(self, ask: Ask, answer_here: Callable[[Ask], None]) -> Any:
        """Called by a handler's thread. It unwinds the handler if its run has been ended.

        If that is the core's own thread, nobody else can answer, so `answer_here` has to.
        """
        # A thread that the handler started has none of our context, and so no deadline.
        with jobs.deadline(self._deadlines.commit_by):
            answer = self._await_answer(ask, answer_here)
        if ask.watch.gate.ending or isinstance(answer, Ending):
            ask.watch.gate.stop(answer)
        return answer

    def _await_answer(self, ask: Ask, answer_here: Callable[[Ask], None]) -> Any:
        if ask.watch.inline and threading.get_ident() != self._cores_thread:
            # The core's thread is inside the handler, which is probably waiting for this thread.
            # No other may run the core, so the handler starts again on a thread of its own.
            ask.watch.move_to_a_thread()
            return None
        if ask.watch.gate.ending:
            return None
        ask.watch.parked.add(ask)
        try:
            if ask.watch.inline:
                self.asks.append(ask)
                answer_here(ask)
                reply = ask.reply.poll(0)
            else:
                self._inbox.put(partial(self.asks.append, ask))
                # It polls because nobody answers a run that has outlived its invocation.
                while not (reply := ask.reply.poll(1)) and ask.watch.gate.ending is None:
                    pass
        finally:
            ask.watch.parked.discard(ask)
        return reply[0] if reply else None

    def wait(self, *, idle: bool, wake_at: float, in_background: bool) -> bool:
        """Act on news from other threads. True if there was any.

        If the store is `idle`, wait for news, but not beyond `wake_at` or anything else that the
        clock will bring. `in_background` says that the store expects news of its own.
        """
        expects_news = in_background or bool(self.running and not self.inline)
        seconds = LINGER_SECONDS if self.busy() else 0
        if idle:
            seconds = self._seconds_to_wait(wake_at, expects_news)
        if not expects_news:
            if seconds > 0:
                jobs.pause(seconds)
            return False
        news = self._inbox.poll(seconds)
        heard, until = news is not None, time.monotonic() + MAX_LINGER_SECONDS
        while news is not None:
            news()
            linger = self.busy() and time.monotonic() < until
            news = self._inbox.poll(LINGER_SECONDS if linger else 0)
        return heard

    def _seconds_to_wait(self, wake_at: float, expects_news: bool) -> float:
        now, pace, instants = time.monotonic(), self._pace, [wake_at]
        if not pace.over:
            instants += [pace.resumes_at, pace.next_permit_at if self.asks else 0]
        if expects_news:
            instants += [run.watch.limit for run in self.running.values()]
            instants += [self._deadlines.run_by, self._deadlines.commit_by, now + 1]
        return min((instant - now for instant in instants if instant > now), default=0)

    def busy(self) -> bool:
        """Whether any handler is at work on another thread, and not waiting for the store."""
        if self.inline:
            return False
        if len(self.running) > len(self.asks):
            return True
        return len(self.running) > len({ask.watch for ask in self.asks if ask.open})

    def stop_overdue(self, others_wait: Callable[[], bool]) -> bool:
        """True if it stopped any. A run may overstay its time while nothing waits for it."""
        now, run_by, before = time.monotonic(), self._deadlines.run_by, len(self.running)
        if self.inline:
            return False
        for run in list(self.running.values()):
            # Ending a run unwinds its threads too, and it may go on waiting for them for ever.
            gate = run.watch.gate
            if gate.ending and now > gate.shut_at + UNWINDING_SECONDS and not gate.calls_under_way:
                self._ended(run, gate.ending)
        overdue = [
            run
            for run in self.running.values()
            if now >= run_by or (now >= run.watch.limit and not run.watch.parked)
        ]
        if any(run.is_async for run in overdue):
            self._leave_a_blocked_loop()
        if overdue and (now >= run_by or others_wait()):
            for run in overdue:
                self._ended(run, run.watch.time_up(_stack(run)))
        return len(self.running) < before

    def stop_all(self) -> None:
        for run in list(self.running.values()):
            self._ended(run, Again())

    def _leave_a_blocked_loop(self) -> None:
        """One async handler that blocks, as with `time.sleep`, makes all the others look hung.

        They are not to blame, so they start again on a spare loop. If the task that blocks is one
        that an earlier run left behind, it may be working for any of them, and all have timed out.
        """
        from onceward._concurrency import event_loop

        if (culprit := event_loop.set_aside_if_blocked()) is None:
            return
        runs = [run for run in self.running.values() if run.is_async]
        owners = [run for run in runs if culprit in run.watch.gate.tasks]
        for run in runs:
            if run not in owners:
                self._ended(run, Again() if owners else run.watch.time_up(_stack(run)))

    def _ended(self, run: Run, ending: Ending) -> None:
        task = run.watch.task
        if self.running.get(task) is run:  # or else it was stopped, and has only now returned
            del self.running[task]
            self.plain_runs -= not run.is_async
            run.watch.gate.cut(ending)  # it may have left threads or tasks behind
            run.conclude(ending)


def _stack(run: Run) -> list[FrameType]:
    """Where a run on another thread is: in the coroutines that it awaits, or else on its thread.

    It only gives a HandlerTimeout the line to show, and decides nothing.
    """
    frames = []
    for job in list(run.watch.gate.jobs):
        coroutine = job.task and job.task.get_coro()
        if getattr(coroutine, "cr_running", False):  # it is blocking the loop
            return stack_of(sys._current_frames().get(job.thread))
        while frame := getattr(coroutine, "cr_frame", None):
            frames.append(frame)
            coroutine = getattr(coroutine, "cr_await", None)
    return frames or stack_of(sys._current_frames().get(run.thread or 0))


def _raise(error: BaseException) -> None:
    raise error
