"""How an invocation's time is divided. Instants are `time.monotonic()` seconds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Deadlines:
    """Handlers must stop first, then commits, then the report."""

    start: float
    run_by: float
    commit_by: float
    report_by: float

    @classmethod
    def of(cls, now: float, remaining: float, messages: int) -> Deadlines:
        end = now + remaining
        reserve = min(remaining / 10, 1 + messages / 1000)
        # Writing the logs and the response comes last, and takes time for each message.
        report_by = end - min(remaining / 20, 0.5) - min(remaining / 10, messages / 5000)
        return cls(now, report_by - 2 * reserve, report_by - reserve, report_by)

    def fair_time(self, longest_run: float) -> float:
        """A run that is stopped sooner than this did not hang. It only started too late."""
        return max(2 * longest_run, (self.run_by - self.start) / 50)

    def limit(self, now: float, part: float, longest_run: float) -> float:
        """When a run that starts now must end, if it may use this part of the time left."""
        left = self.run_by - now
        return now + min(left, max(left * part, self.fair_time(longest_run)))
