"""Work that waits for the network runs here as jobs, so that none outlives its invocation."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

from onceward._concurrency import threads

T = TypeVar("T")

THREADS = 32

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
_pool = ThreadPoolExecutor(THREADS, initializer=threads.adopt)


class OutOfTime(Exception):
    """The deadline came first. A request that was under way may still take effect."""


def _after_fork() -> None:
    global _pool
    _pool = ThreadPoolExecutor(THREADS, initializer=threads.adopt)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def deadline(instant: float) -> Iterator[None]:
    """Requests made inside the block end by this `time.monotonic()` instant."""
    token = _deadline.set(instant)
    try:
        yield
    finally:
        _deadline.reset(token)


def time_left() -> float:
    return _deadline.get() - time.monotonic()


def pause(seconds: float) -> None:
    time.sleep(max(min(seconds, time_left()), 0))


def start(job: Callable[[], T]) -> Future[T]:
    """Jobs run on the pool, so they must not wait for other jobs."""
    return _pool.submit(copy_context().run, job)


def await_all(futures: Collection[Future[T]]) -> None:
    """Wait until they are done, or the deadline comes."""
    left = time_left()
    wait(futures, timeout=None if left == math.inf else max(left, 0))


def end_of(future: Future[T]) -> T | Exception:
    """Its result or its error. A job that has not ended is given up on."""
    if future.cancel() or not future.done():
        return OutOfTime()
    try:
        return future.result()
    except Exception as error:
        return error


def parallel(jobs: Sequence[Callable[[], T]]) -> list[T | Exception]:
    """Each job's result or error."""
    futures = [start(job) for job in jobs]
    await_all(futures)
    return [end_of(future) for future in futures]


def run(job: Callable[[], T]) -> T:
    """One job, on the pool: the deadline then holds even if a name lookup or a reply stalls."""
    (result,) = parallel([job])
    if isinstance(result, Exception):
        raise result
    return result
