"""Finds each line at which a handler uses a socket, a database or a process outside `tx.call`.

A connection may be older than the test, and its class may be written in C, where nothing can be
patched. So this uses Python's profile hook, which reports the calls that a thread makes. The hook
is on only for the user's code and for the threads and tasks that this code starts. A fake server
in the same process is therefore free to use what it likes.
"""

from __future__ import annotations

import asyncio
import inspect
import os
import socket
import sys
import sysconfig
import threading
import traceback
from asyncio.proactor_events import BaseProactorEventLoop
from asyncio.selector_events import BaseSelectorEventLoop
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import BuiltinMethodType, CodeType, FrameType
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from onceward._core.boundary.gate import calling
from onceward._core.running.timer import Watch
from onceward.local.isolation import require_loopback
from onceward.local.names import StackError

_SOCKET, _DATABASE, _PROCESS = "uses a socket", "uses a database", "starts a process"
_SENDS = ("connect", "send", "write")
_STATEMENTS = ("execute", "callproc", "commit", "copy", "stream", "backup", "blobopen")
# The methods that the database standard requires of every driver's connections, and of its cursors.
_PEP_249 = [("cursor", "commit", "close"), ("execute", "fetchone")]
_SPAWNS = {"system", "fork", "forkpty", "posix_spawn", "posix_spawnp", "fork_exec", "CreateProcess"}
# An event loop makes a pair of sockets, through which other threads wake it.
_WAKE_UPS = [
    socket.socketpair,
    *(vars(loop)["_write_to_self"] for loop in (BaseSelectorEventLoop, BaseProactorEventLoop)),
]
_CALLERS = {"onceward", "aws_lambda_powertools", "pydantic", *sys.stdlib_module_names}
_ONCEWARD = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD = f"{sysconfig.get_path('stdlib')}{os.sep}"

_real_path = cache(os.path.realpath)


def is_own(file: str) -> bool:
    """Whether the file is the user's, and not part of Python, a library or Onceward."""
    return not ("-packages" in file or file.startswith((_ONCEWARD, _STANDARD, "<")))


def _use(name: str, receiver: object) -> str | None:
    """What a call of the receiver's method does, if it reaches outside the process."""
    kind = type(receiver)
    if issubclass(kind, socket.SocketType):
        return _SOCKET if name.startswith(_SENDS) else None
    if name.startswith(_STATEMENTS) and any(all(hasattr(kind, m) for m in ms) for ms in _PEP_249):
        return _DATABASE
    if name in _SPAWNS and inspect.ismodule(receiver):
        return _PROCESS
    return None


def _test_for_tx() -> Callable[[object], bool]:
    from onceward._stores.postgres.lending import Lent  # which imports psycopg

    def is_of_tx(receiver: object) -> bool:
        # SQLAlchemy's wrappers pass each call on to a driver's own object, which is judged then.
        if type(receiver).__module__.startswith("sqlalchemy."):
            return True
        return isinstance(receiver, Lent) or isinstance(getattr(receiver, "connection", None), Lent)

    return is_of_tx


def _identity(code: CodeType) -> tuple[str, int, str]:
    """The same for each import of a function, since every cold start imports it again."""
    return _real_path(code.co_filename), code.co_firstlineno, code.co_qualname


def _code_of(lookup: Any) -> CodeType:
    code = getattr(inspect.unwrap(lookup), "__code__", None)
    if not isinstance(code, CodeType):
        raise StackError(
            f"lookups= takes a list of functions that are written with def, and {lookup!r} is not "
            "one. Put the lookup in a function of its own, and pass that function"
        )
    return code


@dataclass
class _Search:
    allowed: set[tuple[str, int, str]]
    found: dict[str, None]
    is_of_tx: Callable[[object], bool]  # whether a connection or cursor is the transaction's own
    over: bool = False


@dataclass(frozen=True)
class _Hook:
    """The profile hook of one piece of the user's code, or of a thread or task that it started."""

    search: _Search
    started_at: str | None = None  # the line to name if the stack holds only libraries' frames

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if self.search.over:  # this thread has outlived the check
            sys.setprofile(None)
        elif event == "c_call":
            self.note(_use(function.__name__, getattr(function, "__self__", None)), frame)
        elif event == "call":
            code = frame.f_code
            if code.co_argcount and code.co_name.startswith(_SENDS + _STATEMENTS):
                use = _use(code.co_name, receiver := frame.f_locals.get(code.co_varnames[0]))
                if use and not self.search.is_of_tx(receiver):
                    self.note(use, frame)
            elif code is require_loopback.__code__:
                # The stack refuses other hosts before a socket is used, and a handler may catch
                # that refusal.
                self.note(_SOCKET, frame)

    def note(self, use: str | None, frame: FrameType) -> None:
        if use and (here := self.at(frame)):
            line = here.started_at or f"{frame.f_code.co_filename}:{frame.f_lineno}"
            self.search.found[f"{use} at {line}"] = None

    def at(self, innermost: FrameType) -> _Hook | None:
        """The hook for work that starts at this frame. None inside a call, an undo or a lookup."""
        if calling.get():
            return None
        own = outermost = None
        for frame, number in traceback.walk_stack(innermost):
            if frame.f_code is _run.__code__:
                break
            if _identity(frame.f_code) in self.search.allowed:
                return None
            line = f"{frame.f_code.co_filename}:{number}"
            if own is None and is_own(frame.f_code.co_filename):
                own = line
            # A handler that is installed as a package has no file that we can tell is the user's.
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in _CALLERS:
                outermost = line
        return _Hook(self.search, own or self.started_at or outermost)


def _run(hook: _Hook | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before = sys.getprofile()
    sys.setprofile(hook)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(before if callable(before) else None)  # cProfile's cannot be put back


def _inherited(starter: FrameType) -> _Hook | None:
    hook = sys.getprofile()
    return hook.at(starter) if isinstance(hook, _Hook) else None


def _inherited_by_thread(starter: FrameType) -> _Hook | None:
    """Onceward's own threads make its requests and run calls, so they are not watched."""
    return None if starter.f_code.co_filename.startswith(_ONCEWARD) else _inherited(starter)


def _built_ins(*parts: object) -> Iterator[BuiltinMethodType]:
    for part in parts:
        if isinstance(part, partial):
            yield from _built_ins(part.func, *part.args)
        elif isinstance(part, BuiltinMethodType):
            yield part


@contextmanager
def finding_strays(
    lookups: Collection[Callable[..., object]], has_database: bool
) -> Iterator[Collection[str]]:
    """Yields a collection that grows by a text such as "uses a socket at app.py:7" for each use."""
    if callable(lookups) or isinstance(lookups, str):
        lookups = [lookups]
    allowed = {_identity(_code_of(each)) for each in (*lookups, *_WAKE_UPS)}
    search = _Search(allowed, {}, _test_for_tx() if has_database else lambda _: False)
    call, start, submit = Watch.call, threading.Thread.start, ThreadPoolExecutor.submit
    schedule = asyncio.Handle.__init__
    tasks: WeakKeyDictionary[asyncio.Task[Any], _Hook | None] = WeakKeyDictionary()

    def watched_call(watch: Watch, function: Callable[[], Any]) -> Any:
        """The core runs every handler, validator and `decode` through this."""
        return call(watch, partial(_run, _Hook(search), function))

    def watched_start(thread: Any) -> None:
        if hook := _inherited_by_thread(sys._getframe(1)):
            thread.run = partial(_run, hook, thread.run)
        start(thread)

    def watched_submit(pool: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        if hook := _inherited_by_thread(starter := sys._getframe(1)):
            # In `asyncio.to_thread(connection.execute, ...)` C calls C, which no hook is told of.
            for method in _built_ins(job):
                hook.note(_use(method.__name__, method.__self__), starter)
        return submit(pool, partial(_run, hook, job), *args, **kwargs)

    def watched_schedule(handle: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
        hook = _inherited(sys._getframe(1))
        # A task's first step is scheduled by its creator, and later ones by whoever wakes it.
        if isinstance(task := getattr(callback, "__self__", None), asyncio.Task):
            hook = tasks.setdefault(task, hook)
        schedule(handle, partial(_run, hook, callback), *args, **kwargs)

    with (
        patch.object(Watch, "call", watched_call),
        patch.object(threading.Thread, "start", watched_start),
        patch.object(ThreadPoolExecutor, "submit", watched_submit),
        patch.object(asyncio.Handle, "__init__", watched_schedule),
    ):
        try:
            yield search.found
        finally:
            search.over = True
