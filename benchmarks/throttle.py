"""A fraction of a core, as Lambda gives a small function: it stops once its quota is spent."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PERIOD = 0.02
SHORTEST_SLEEP = 0.0005


@contextmanager
def throttled(pid: int, share: float) -> Iterator[None]:
    """Signals stand in for a cgroup's quota, which would need privileges."""
    done = threading.Event()
    thread = threading.Thread(target=_enforce, args=(pid, share * PERIOD, done))
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.kill(pid, signal.SIGCONT)


def _enforce(pid: int, quota: float, done: threading.Event) -> None:
    clock = (~pid << 3) | 2  # Linux's id for the CPU clock of a whole process
    allowed, end = time.clock_gettime(clock), time.monotonic()
    while not done.is_set():
        # Quota that was not used is lost, and CPU that was used beyond it is owed.
        allowed = min(allowed, time.clock_gettime(clock)) + quota
        end += PERIOD
        while (left := end - time.monotonic()) > 0:
            unspent = allowed - time.clock_gettime(clock)
            os.kill(pid, signal.SIGCONT if unspent > 0 else signal.SIGSTOP)
            time.sleep(min(max(unspent, SHORTEST_SLEEP), left) if unspent > 0 else left)
