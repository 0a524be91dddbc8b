"""When handlers and calls may start: after any Pause, and within `calls_per_second`."""

from __future__ import annotations

import threading
import time

from onceward._concurrency import jobs

# A call is permitted this many seconds before its turn, which leaves time to claim it.
_LEAD = 0.1


class Pace:
    def __init__(self, calls_per_second: float | None, run_by: float) -> None:
        self._gap = 1 / calls_per_second if calls_per_second else 0.0
        self.run_by = run_by
        self._next_permit = self._next_call = 0.0
        self._lock = threading.Lock()
        self.resumes_at = 0.0
        self.halted = False  # a pause lasts beyond this invocation

    def fits(self, seconds: float, needed: float) -> bool:
        """Whether a pause this long would leave a handler the time that it needs."""
        return time.monotonic() + seconds + needed < self.run_by

    def pause(self, seconds: float, needed: float) -> None:
        self.halted |= not self.fits(seconds, needed)
        self.resumes_at = max(self.resumes_at, time.monotonic() + seconds)

    @property
    def over(self) -> bool:
        """Whether no more handlers or calls will start in this invocation."""
        return self.halted or time.monotonic() >= self.run_by

    def may_run(self) -> bool:
        return not self.halted and self.resumes_at <= time.monotonic() < self.run_by

    @property
    def next_permit_at(self) -> float:
        return max(self.resumes_at, self._next_permit - _LEAD)

    def take_permit(self) -> bool:
        now = time.monotonic()
        if now < self.next_permit_at:
            return False
        self._next_permit = max(self._next_permit, now) + self._gap
        return True

    def await_call(self) -> None:
        """Called by the handler's thread. Claims finish in bunches, so calls are spaced again."""
        if self._gap:
            with self._lock:
                now = time.monotonic()
                turn = max(now, self._next_call)
                self._next_call = turn + self._gap
            jobs.pause(turn - now)
