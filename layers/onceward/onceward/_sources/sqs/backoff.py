"""When a failed message comes back, in seconds. Callers supply the clock and the randomness.

A message has a fixed number of receives before it is dead-lettered. The promise is that a message
which may yet work does not use them up during a short outage: 5 receives last 20 minutes, and 10
last 95, however soon the handler asks to have the message back.
"""

from __future__ import annotations

import math
from typing import NamedTuple

SOON = 1  # for a message that is only waiting to be dead-lettered
LONGEST_BACKOFF = 900
# SQS allows 12 hours from the receive, and part of that has passed.
LONGEST_DELAY = 11 * 3600
# A FIFO message that the model rejects may be from a producer that was deployed just before us.
DEPLOY_GRACE = 900


def usual(receive: int, chance: float) -> int:
    """At least 15, 60, 240 and then 900 seconds, and up to half as much again."""
    floor = min(15 * 4 ** min(max(receive - 1, 0), 3), LONGEST_BACKOFF)
    return int(floor * (1 + chance / 2))


def promised(max_receives: int) -> int:
    """How long the usual backoff makes this many receives last. We promise no more than for 10."""
    return sum(usual(receive, 0) for receive in range(1, min(max_receives, 10)))


def last_chance(max_receives: int, first_failure: int) -> int:
    """The receive on which a FIFO message that keeps failing is given up.

    SQS delivers its followers along with it, so they lose a receive whenever it does. With 10
    receives, it is given up on the 7th, which leaves them three more. If it was a follower itself
    and first failed on the 7th or 8th, it is given up on the 9th. If later, it uses the 10th.
    """
    leaving_some = max_receives - min(max_receives // 3, 3)
    three_tries = min(first_failure + 2, max_receives - 1)
    return max(leaving_some, three_tries, min(first_failure + 1, max_receives))


class Chances(NamedTuple):
    """The receives on which a message can run, and the time that they have to cover."""

    first: int
    current: int
    last: int
    elapsed: float  # since the first
    promise: int


def paced(wanted: float, chances: Chances, chance: float) -> int:
    """The wait that is wanted, or a longer one if that would use up the receives too fast.

    For the first half of its chances, a message waits just as long as it wants. After that it is
    held to a timetable: its last chance comes no sooner than the promised time, the one before
    that no sooner than a quarter of that time, and so on.
    """
    waits_left = chances.last - chances.current
    early = waits_left > 1 and waits_left >= chances.current - chances.first + 1
    due = 0 if early else chances.promise / 4 ** min(max(waits_left - 1, 0), 16)
    return bounded(max(wanted, (due - chances.elapsed) * (1 + chance / 8)))


def bounded(seconds: float) -> int:
    return min(max(math.ceil(seconds), 0), LONGEST_DELAY)


def turn(position: int, finished: int, seconds: float) -> int:
    """When a deferred message should come back, if `finished` others fitted into `seconds`.

    If all came back at once, most would be deferred again and lose another receive. So they come
    back in lots of the size that fitted, the first lot at once.
    """
    return int(position // finished * seconds) % LONGEST_BACKOFF
