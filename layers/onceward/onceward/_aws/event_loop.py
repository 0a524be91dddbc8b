"""The event loop that async handlers and async calls run on.

It has a thread of its own and lives as long as the process, because clients such as httpx's keep
connections that belong to the loop that opened them. The engine itself is not async: one of its
threads waits here for each coroutine.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from onceward._aws import threads

T = TypeVar("T")

# A loop that cannot run a callback in this many seconds is blocked by code that does not await.
BLOCKED_SECONDS = 0.25

# For the reads and calls of all async handlers together. Lambda allows 1,024 threads in all.
MAX_THREADS = 400

# Where to list the unfinished tasks that are created in the current context.
created: ContextVar[list[Any] | None] = ContextVar("created", default=None)

_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
_lock = threading.Lock()


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
    task = asyncio.Task(coroutine, loop=loop, **options)
    if (tasks := created.get()) is not None:
        tasks.append(task)
        task.add_done_callback(tasks.remove)
    return task


class _Loop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(_create_task)
        self.responsive = threading.Event()
        self.responsive.set()
        self.thread = threading.Thread(target=_spin, args=(self.loop,), daemon=True)
        self.thread.start()


# Normally just one. A spare stands in only for as long as the ones before it are blocked.
_loops: list[_Loop] = []


def _current() -> _Loop:
    with _lock:
        for each in _loops:
            if each.responsive.is_set() and each.thread.is_alive():  # a fork keeps no threads
                return each
        _loops.append(_Loop())
        return _loops[-1]


def _spin(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio stops the loop when any task raises one of these. Only that task should fail.
        with suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


class Job(Generic[T]):
    """An awaitable that an ordinary thread runs on the loop, and that any thread can cancel."""

    def __init__(self, awaitable: Awaitable[T]) -> None:
        self._awaitable = awaitable
        self._loop = _current().loop
        self._cancelled = False
        self._end: threads.Mailbox[tuple[Any, BaseException | None]] = threads.Mailbox()
        self.task: asyncio.Task[None] | None = None
        self.thread = 0

    def run(self) -> T:
        if errand := threads.errand.get():
            errand.on_cancel.append(self.cancel)
            self._cancelled |= errand.cancelled
        self._loop.call_soon_threadsafe(self._start)
        value, error = self._end.get()
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def cancel(self) -> None:
        self._cancelled = True
        self._loop.call_soon_threadsafe(lambda: self.task and self.task.cancel())

    def _start(self) -> None:
        self.thread = threading.get_ident()
        self.task = self._loop.create_task(self._await())
        # A task that is cancelled before its first step never runs the code that reports its end.
        self.task.add_done_callback(lambda _: self._end.put((None, asyncio.CancelledError())))

    async def _await(self) -> None:
        try:
            if not self._cancelled:
                self._end.put((await self._awaitable, None))
        except BaseException as error:
            self._end.put((None, error))


async def in_thread(function: Callable[[], T]) -> T:
    """Run blocking code off the running loop.

    If the caller is cancelled, as by `asyncio.wait_for`, so is any Job that the code runs. The
    code itself cannot be stopped, so the caller waits for it: a call must not be left half made.
    """
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()
    errand, started = threads.Errand(), False

    def work() -> None:
        threads.errand.set(errand)
        end: tuple[Any, BaseException | None]
        try:
            end = function(), None
        except BaseException as error:
            end = None, error
        loop.call_soon_threadsafe(done.set_result, end)

    try:
        async with _slots.setdefault(loop, asyncio.Semaphore(MAX_THREADS)):
            threads.start(work)
            started = True
            value, error = await asyncio.shield(done)
    except asyncio.CancelledError:
        errand.cancelled = True
        for cancel in errand.on_cancel:
            cancel()
        if started:
            await asyncio.shield(done)
        for abandon in errand.on_abandon:
            abandon()
        raise
    finally:
        errand.on_cancel.clear()  # its jobs refer back to it, and so would not be freed
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


def set_aside_if_blocked() -> asyncio.Task[Any] | None:
    """If a task is blocking the loop, return it. New jobs go to a spare loop until it lets go."""
    current = _current()
    answered = threading.Event()
    current.loop.call_soon_threadsafe(answered.set)
    suspect = asyncio.current_task(current.loop)
    if answered.wait(BLOCKED_SECONDS) or suspect is not asyncio.current_task(current.loop):
        return None
    if suspect is not None:
        current.responsive.clear()
        current.loop.call_soon_threadsafe(current.responsive.set)
    return suspect
