"""A clock that ticks normally and can also jump forward, so that tests need not wait."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import time_machine

from onceward._concurrency import jobs


class Clock:
    def __init__(self) -> None:
        self._travel = ExitStack()
        self._traveller: time_machine.Traveller | None = None
        self._lock = threading.Lock()
        self.skipped = 0.0

    def now(self) -> float:
        return time.time()

    def advance(self, by: float | timedelta) -> None:
        seconds = by.total_seconds() if isinstance(by, timedelta) else by
        if seconds <= 0:
            return
        with self._lock:
            if self._traveller is None:
                self._traveller = self._travel.enter_context(time_machine.travel(time.time()))
            self._traveller.shift(seconds)
            self.skipped += seconds

    def restore(self) -> None:
        self._travel.close()
        self._traveller = None
        self.skipped = 0.0

    @contextmanager
    def skipping_pauses(self) -> Iterator[None]:
        """Make the retry pauses of the layer and of boto3 move the clock instead of sleeping."""
        monotonic = time.monotonic
        paused = 0.0

        def sleep(seconds: float) -> None:
            nonlocal paused
            paused += seconds
            self.advance(seconds)

        def pause(seconds: float) -> None:
            sleep(max(min(seconds, jobs.time_left()), 0))

        with (
            patch.object(time, "monotonic", lambda: monotonic() + paused),
            patch.object(jobs, "pause", pause),
            patch("botocore.endpoint.time", SimpleNamespace(sleep=sleep, time=time.time)),
        ):
            yield
