"""Decides which of the tasks that the store is ready for may start their handlers."""

from __future__ import annotations

from onceward._core import order
from onceward._core.boundary.endings import Failed
from onceward._core.history import History
from onceward._core.runner import Run, Surroundings
from onceward._core.running.workers import Workers
from onceward._core.store import Session
from onceward._core.tasks import Started, Task


class Scheduler:
    def __init__(
        self, around: Surroundings, session: Session, workers: Workers, history: History
    ) -> None:
        self._around, self._settings = around, around.settings
        self._session, self._workers, self._history = session, workers, history

    def start_runs(self) -> bool:
        """Start every handler that may start. True if any is now running on another thread."""
        pace, started = self._around.tools.pace, False
        # Tasks that have paused go last, in case they are the only ones with a problem.
        for paused in (False, True) if pace.resumes_at else (False,):
            for task in self._session.runnable():
                if pace.may_run() and bool(task.pauses) == paused:
                    started |= self._start(task)
            if started:
                break
        if not self._workers.running:
            self._history.mark(None)
        return started and not self._workers.inline

    def _start(self, task: Task) -> bool:
        message, subject, around = task.message, task.subject, self._around
        assert subject is not None
        if barred := order.why_barred(message, subject.calls.stored):
            task.on(Failed(barred))
            return False
        if not self._has_room(
            task, subject.parsed.handler.function in self._settings.async_handlers
        ):
            return False
        self._history.mark(message if message.is_suspect else None)
        task.on(Started())
        # If it hangs once more it is given up, and its followers should then have time to run.
        alone = not (message.overruns and around.groups.is_last_with_followers(message))
        watch = around.timer.watch(task, alone=alone)
        self._workers.start(Run(around, watch, self._session.begin(watch)))
        return True

    def _has_room(self, task: Task, is_async: bool) -> bool:
        running, slots = self._workers.running, self._settings.slots
        if not running:
            return True
        # If the process dies, only a message that ran alone can be blamed for it.
        if task.message.is_suspect or next(iter(running)).message.is_suspect:
            return False
        if not is_async and self._workers.plain_runs >= slots(is_async=False):
            return False
        return len(running) < slots(is_async=True) and order.may_run_beside(task, running)
