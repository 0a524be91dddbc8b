"""Where runs execute: on the engine's own thread, or on threads of their own."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from types import FrameType
from typing import Any

from onceward._concurrency import jobs, threads
from onceward._core.endings import Again, Ending
from onceward._core.running.asks import Ask
from onceward._core.running.runner import Run
from onceward._core.running.timer import stack_of
from onceward._core.tasks import Task

# After one piece of news, wait this long for the next, so that more work shares each request.
LINGER_SECONDS = 0.002
MAX_LINGER_SECONDS = 0.025
UNWINDING_SECONDS = 2


class Workers:
    def __init__(
        self,
        finish: Callable[[Run, Ending], None],
        work_until: Callable[[Ask], None],
        *,
        inline: bool,
    ) -> None:
        self._finish = finish
        self._work_until = work_until  # runs the engine until that question is answered
        self.inline = inline  # whether runs execute on the engine's own thread
        self._engines_thread = threading.get_ident()
        self._inbox: threads.Mailbox[Callable[[], object]] = threads.Mailbox()
        self.running: dict[Task, Run] = {}
        self.asks: list[Ask] = []

    def start(self, run: Run) -> None:
        self.running[run.task], run.watch.inline = run, self.inline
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
        """Have `wait` call this, on the engine's thread."""
        job.add_done_callback(lambda done: self._inbox.put(partial(then, done)))

    def ask(self, ask: Ask) -> Any:
        """Called by a handler's thread. Returns the answer, or None if its run has been ended."""
        if ask.watch.inline and threading.get_ident() != self._engines_thread:
            # The engine's thread is inside the handler, which is probably waiting for this thread.
            # No other may run the engine, so the handler starts again on a thread of its own.
            ask.watch.move_to_a_thread()
            return None
        if ask.watch.gate.ending:
            return None
        ask.watch.parked.add(ask)
        try:
            if ask.watch.inline:
                self.asks.append(ask)
                self._work_until(ask)
                reply = ask.reply.poll(0)
            else:
                self._inbox.put(partial(self.asks.append, ask))
                # It polls because nobody answers a run that has outlived its invocation.
                while not (reply := ask.reply.poll(1)) and ask.watch.gate.ending is None:
                    pass
        finally:
            ask.watch.parked.discard(ask)
        return reply[0] if reply else None

    def wait(self, seconds: float, *, in_background: bool) -> bool:
        """Wait this long for news from other threads, and act on it. True if there was any."""
        if not (in_background or (self.running and not self.inline)):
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

    def busy(self) -> bool:
        """Whether any handler is at work on another thread, and not waiting for the engine."""
        if self.inline:
            return False
        if len(self.running) > len(self.asks):
            return True
        return len(self.running) > len({ask.watch for ask in self.asks if ask.open})

    def stop_overdue(self, *, others_wait: Callable[[], bool], run_by: float) -> None:
        """A run on its own thread may pass its limit for as long as nothing is waiting for it."""
        now = time.monotonic()
        if self.inline:
            return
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
        victims = self._victims_of_a_blocked_loop() if any(r.is_async for r in overdue) else []
        for run in victims:
            self._ended(run, Again())
        if overdue and (now >= run_by or others_wait()):
            for run in overdue:
                if run not in victims:
                    self._ended(run, run.watch.time_up(_stack(run)))

    def stop_all(self) -> None:
        for run in list(self.running.values()):
            self._ended(run, Again())

    def _victims_of_a_blocked_loop(self) -> list[Run]:
        """One async handler that blocks, as with `time.sleep`, makes all the others look hung."""
        from onceward._concurrency import event_loop

        if (culprit := event_loop.set_aside_if_blocked()) is None:
            return []
        runs = [run for run in self.running.values() if run.is_async]
        others = [run for run in runs if culprit not in run.watch.gate.tasks]
        if len(others) == len(runs):  # a task that an earlier run left behind
            for run in runs:
                self._ended(run, run.watch.time_up(_stack(run)))
            return []
        return others

    def _ended(self, run: Run, ending: Ending) -> None:
        if self.running.get(run.task) is run:  # or else it was stopped, and has only now returned
            del self.running[run.task]
            run.watch.gate.cut(ending)  # it may have left threads or tasks behind
            self._finish(run, ending)


def _stack(run: Run) -> list[FrameType]:
    """Where a run on another thread is: in the coroutines that it awaits, or else on its thread."""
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
