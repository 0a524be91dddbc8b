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

from onceward._aws import threads

T = TypeVar("T")

# A loop that cannot run a callback in this many seconds is blocked by code that does not await.
BLOCKED_SECONDS = 0.25

_lock = threading.Lock()
_current: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None


def _loop() -> asyncio.AbstractEventLoop:
    global _current
    with _lock:
        if _current is None or not _current[1].is_alive():  # a fork keeps no threads
            loop = asyncio.new_event_loop()
            _current = loop, threading.Thread(target=_spin, args=(loop,), daemon=True)
            _current[1].start()
        return _current[0]


def _spin(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio stops the loop when any task raises one of these. Only that task should fail.
        with suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


class _Scope:
    """The jobs that one use of `in_thread` has run."""

    def __init__(self) -> None:
        self.jobs: list[Job[Any]] = []
        self.cancelled = False


_scope: ContextVar[_Scope | None] = ContextVar("scope", default=None)


class Job(Generic[T]):
    """An awaitable that an ordinary thread runs on the loop, and that any thread can cancel."""

    def __init__(self, awaitable: Awaitable[T]) -> None:
        self._awaitable = awaitable
        self._loop = _loop()
        self._cancelled = False
        self._end: threads.Mailbox[tuple[Any, BaseException | None]] = threads.Mailbox()
        self.task: asyncio.Task[None] | None = None
        self.thread = 0

    def run(self) -> T:
        if scope := _scope.get():
            scope.jobs.append(self)
            self._cancelled |= scope.cancelled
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
    scope = _Scope()

    def work() -> None:
        _scope.set(scope)
        end: tuple[Any, BaseException | None]
        try:
            end = function(), None
        except BaseException as error:
            end = None, error
        loop.call_soon_threadsafe(done.set_result, end)

    threads.start(work)
    try:
        value, error = await asyncio.shield(done)
    except asyncio.CancelledError:
        scope.cancelled = True
        for job in scope.jobs:
            job.cancel()
        await asyncio.shield(done)
        raise
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


def replace_if_blocked() -> asyncio.Task[Any] | None:
    """If a task is blocking the loop, return that task and use a new loop from now on."""
    global _current
    loop = _loop()
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    suspect = asyncio.current_task(loop)
    if answered.wait(BLOCKED_SECONDS) or suspect is not asyncio.current_task(loop) or not suspect:
        return None
    _current = None
    loop.call_soon_threadsafe(loop.stop)
    return suspect
