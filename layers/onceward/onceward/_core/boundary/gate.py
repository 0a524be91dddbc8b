"""The gate that ends a run early, and keeps whatever its handler does afterwards from counting."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar
from weakref import WeakSet

from onceward._concurrency import threads
from onceward._core.boundary.endings import Ending, Failed, Paused
from onceward.errors import Interrupt, Pause, UsageError

if TYPE_CHECKING:
    from asyncio import Task

    from onceward._concurrency.event_loop import Job

T = TypeVar("T")


# While the function of a `tx.call` or an undo is running, the gate of the run that called it.
calling: ContextVar[Gate | None] = ContextVar("calling", default=None)


outliving: WeakSet[Task[Any]] = WeakSet()  # tasks whose runs have ended


class Scope:
    """A run, or a savepoint in it. Every use of `tx` belongs to one."""

    def __init__(self, gate: Gate, outer: Scope | None) -> None:
        self.gate, self._outer = gate, outer
        self.rolled_back = False

    @property
    def dropped(self) -> bool:
        return self.rolled_back or (self._outer is not None and self._outer.dropped)


scope_here: ContextVar[Scope | None] = ContextVar("scope", default=None)


def is_dropped(scope: Scope | None) -> bool:
    return scope is not None and scope.dropped


class Gate:
    """Stands between a handler and its effects. Once it is shut, nothing gets through.

    A handler can catch any exception, and a thread cannot be stopped at all. So the first reason
    to end a run is kept here, and counts whatever the handler does afterwards.
    """

    def __init__(self) -> None:
        self.staging = threading.RLock()  # held by whichever of its threads is using `tx`
        # A further check of each use of `tx`, and of each task that the run begins.
        self.on_use: Callable[[Task[Any] | None], None] | None = None

        # How far the run has got towards its end.
        self._lock = threading.RLock()
        self.ending: Ending | None = None
        self.shut_at = math.inf
        self.returned = False  # the handler has returned or raised
        self.used_late = False  # and something has tried to use `tx` since
        self.cut_off = False  # its time is up, so not even its calls are waited for

        # What it has under way, which must be waited for or cancelled when it ends.
        self.calls_under_way: dict[object, Task[Any] | None] = {}  # with its task, if it has one
        self.jobs: dict[Job[Any], bool] = {}  # on the event loop. True for the handler itself.
        self.tasks: dict[Task[Any], Scope | None] = {}  # the unfinished ones that it has begun
        self.awaitables: list[tuple[str, Scope | None, Coroutine[Any, Any, Any]]] = []  # from `tx`

    def shut(self, ending: Ending) -> None:
        """Any thread may call this. Calls that have started go on to their end."""
        with self._lock:
            first, self.ending = self.ending is None, self.ending or ending
        if first:
            self.shut_at = time.monotonic()
            for job, is_handler in self.jobs.copy().items():
                if is_handler:
                    job.cancel()

    def cut(self, ending: Ending) -> None:
        """Shut the gate, and cancel the run's calls too.

        Nothing is cancelled twice, as the second time would break into a `finally` block.
        """
        with self._lock:
            first, self.cut_off, self.ending = not self.cut_off, True, self.ending or ending
        if first:
            if self.tasks:
                outliving.update(list(self.tasks))
            for job in list(self.jobs):
                job.cancel()
            for task in filter(None, list(self.calls_under_way.values())):
                task.get_loop().call_soon_threadsafe(task.cancel)

    def stop(self, ending: Ending) -> NoReturn:
        """Shut the gate, and unwind the handler that is calling."""
        self.shut(ending)
        raise Interrupt

    def fail(self, error: BaseException) -> NoReturn:
        """End the run with this error, which the handler must not take for its call's own."""
        self.stop(Paused(error) if isinstance(error, Pause) else Failed(error))

    def misuse(self, problem: str) -> NoReturn:
        """Raise a UsageError that fails the message even if the handler catches it."""
        error = UsageError(problem)
        self.shut(Failed(error))
        raise error

    def check(self) -> None:
        if self.returned:
            self.used_late |= not is_dropped(scope_here.get())
            raise UsageError("tx was used after its handler returned")
        if self.ending is not None:
            raise Interrupt
        if calling.get() is self:
            self.misuse(
                "tx was used inside the function of a tx.call. A later run gets the stored result "
                "and skips that function, so return what it found, and use tx in the handler"
            )
        if self.on_use is not None:
            self.on_use(None)

    def close(self) -> None:
        """The handler is done. Let any call that it left running finish.

        Stopping one would leave us not knowing whether it was made.
        """
        self.returned, self.on_use = True, None
        while self.calls_under_way and not self.cut_off:
            threads.rest()

    def wait_for(self, awaitable: Awaitable[T], *, is_handler: bool = False) -> T:
        """From an ordinary thread, run a coroutine on the event loop."""
        # It is imported only now, because importing asyncio would slow every cold start.
        from onceward._concurrency import event_loop

        event_loop.on_task.set(self._note_task)
        job = event_loop.Job(awaitable)
        self.jobs[job] = is_handler
        if self.cut_off or (is_handler and self.ending):
            job.cancel()
        try:
            return job.run()
        finally:
            del self.jobs[job]

    def _note_task(self, task: Task[Any]) -> None:
        # A handler may leave every use of `tx` to its tasks, so starting one counts as a use.
        if check := self.on_use:
            with suppress(UsageError):  # the gate is shut by then, and asyncio expects no error
                check(task)
        self.tasks[task] = scope_here.get()
        task.add_done_callback(self.tasks.pop)

    def off_the_loop(self, what: str, function: Callable[[], T]) -> Coroutine[Any, Any, T]:
        """From the event loop, run blocking code of ours on a thread."""
        from onceward._concurrency import event_loop

        return self.to_await(what, event_loop.in_thread(function, event_loop.OUR_THREADS))

    def to_await(self, what: str, coroutine: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        # Python's own warning shows this name if the coroutine is never awaited.
        coroutine.__qualname__ = what  # type: ignore[attr-defined]
        self.awaitables.append((what, scope_here.get(), coroutine))
        return coroutine
