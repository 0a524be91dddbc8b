"""Interrupts a handler that runs too long. Python can do so on the main thread only."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from onceward.errors import Interrupt

T = TypeVar("T")

_AGAIN = 0.1  # a bare `except:` in a retry loop swallows the first ring


class TimeUp(Interrupt):
    pass


class Alarm:
    def __init__(self) -> None:
        self._installed = False
        self._stop: Callable[[Interrupt], Any] | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        if (
            not hasattr(signal, "setitimer")
            or threading.current_thread() is not threading.main_thread()
        ):
            yield
            return
        timer = signal.setitimer(signal.ITIMER_REAL, 0)
        previous = signal.signal(signal.SIGALRM, self._ring)
        self._installed = True
        try:
            yield
        finally:
            signal.signal(signal.SIGALRM, previous or signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, *timer)

    def call(
        self, function: Callable[[], T], seconds: float, stop: Callable[[Interrupt], Any]
    ) -> T:
        """After `seconds`, `stop` is called inside the function, to raise what it is given."""
        if not self._installed:
            return function()
        try:
            self._stop = stop
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6), _AGAIN)
            return function()
        finally:
            self._stop = None
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _ring(self, *_: Any) -> None:
        if self._stop is not None:
            self._stop(TimeUp())
