"""How long to wait and how long to work, in seconds. Pure: callers bring clock and chance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import timedelta

SOON = 1
# SQS allows 12 hours from the receive, and part of that has passed.
LONGEST_DELAY = 11 * 3600


def redelivery_delay(receive_count: int, chance: float) -> int:
    """The floors are 15, 60, 240, 900, so five receives outlast a 20-minute outage."""
    floor = min(15 << 2 * min(max(receive_count - 1, 0), 3), 900)
    return int(floor * (1 + chance / 2))


def chosen_delay(after: timedelta) -> int:
    return min(max(math.ceil(after.total_seconds()), 0), LONGEST_DELAY)


@dataclass(frozen=True, slots=True)
class Budget:
    """An invocation's time, as instants: handlers stop first, then commits, then the report."""

    start: float
    run_by: float
    commit_by: float
    report_by: float

    @classmethod
    def of(cls, now: float, remaining: float, messages: int) -> Budget:
        end = now + remaining
        reserve = min(remaining / 10, 1 + messages / 1000)
        # Writing the logs and the response comes last, and takes time for each message.
        report_by = end - min(remaining / 20, 0.5) - min(remaining / 10, messages / 5000)
        return cls(now, report_by - 2 * reserve, report_by - reserve, report_by)

    def fair_time(self, longest_run: float) -> float:
        """A run that is interrupted sooner than this was merely unlucky."""
        return max(2 * longest_run, (self.run_by - self.start) / 50)

    def share(self, now: float, part: float, longest_run: float) -> float:
        """How long one handler may run, if it is due this part of the time left."""
        left = self.run_by - now
        return min(left, max(left * part, self.fair_time(longest_run)))
