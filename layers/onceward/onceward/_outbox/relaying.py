"""One invocation of a relay, on any store: send, park what cannot be sent, and report.

The store's relay finds the outboxes, writes what is parked, and sees to it that an outbox which
`park` returns comes again.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

from onceward._aws import telemetry
from onceward._aws.error_codes import error_code
from onceward._concurrency import jobs
from onceward._outbox import hops, sending, unpacking
from onceward._outbox.carriers import Delayer
from onceward._outbox.parking import Parked

_OUT_OF_TIME = "OutOfTime"
_LOOK = "`onceward outbox replay --dry-run` names the destinations of what is parked"
_LOOP_ADVICE = (
    "handlers seem to be publishing in a loop: end it, or raise the relay's "
    f"{hops.VARIABLE}, then run `onceward outbox replay`"
)


class Outbox(Protocol):
    """What one commit published, as a store found it."""

    @property
    def receipt(self) -> str: ...

    @property
    def stored(self) -> str: ...


B = TypeVar("B", bound=Outbox)


@dataclass(slots=True)
class Leftover(Generic[B]):
    """Messages that were not sent. Their outbox must come again unless they are parked."""

    outbox: B
    target: str | None
    count: int
    to_park: Parked | None  # None if time merely ran out, as the next invocation will send them
    error: str | None = _OUT_OF_TIME  # why they are not parked, or None once they are


class Relaying(Generic[B]):
    """Call `send`, `park` and `report` in that order, the first two each under a deadline."""

    def __init__(self, delayer: Delayer, max_hops: int) -> None:
        self._delayer, self._max_hops = delayer, max_hops
        self._accepted = {"Sent": 0, "Scheduled": 0}
        self._leftovers: list[Leftover[B]] = []

    def send(self, outboxes: Sequence[B]) -> None:
        """The oldest outbox comes first."""
        work = []
        for outbox in outboxes:
            try:
                work += [(outbox, *pair) for pair in unpacking.unpack(outbox.stored, self._delayer)]
            except ValueError:
                whole = Parked.unreadable(outbox.stored, outbox.receipt)
                self._leftovers.append(Leftover(outbox, None, 1, whole))
        for _, messages, chain in work:
            if hops.count(messages[0].id) > self._max_hops:
                chain.error = hops.TOO_MANY
        sending.deliver([chain for _, _, chain in work])
        for outbox, messages, chain in work:
            # A request that outlived the deadline may still add to this list, so count it once.
            accepted = len(chain.accepted)
            self._accepted["Scheduled" if chain.carrier is self._delayer else "Sent"] += accepted
            if rest := messages[accepted:]:
                # If one invocation is too short even for its first outbox, every retry would be
                # too, and all later ones would be blocked. So the remainder of that one is parked.
                reason = chain.error or (_OUT_OF_TIME if outbox is outboxes[0] else None)
                to_park = Parked.of(rest, outbox.receipt, reason) if reason else None
                self._leftovers.append(Leftover(outbox, rest[0].target, len(rest), to_park))

    def park(self, write: Callable[[Parked], None]) -> list[Leftover[B]]:
        """Returns what is neither sent nor parked. `write` is called on several threads at once."""
        writes = [(left, partial(write, left.to_park)) for left in self._leftovers if left.to_park]
        results = jobs.parallel([job for _, job in writes])
        for (left, _), result in zip(writes, results, strict=True):
            left.error = None if result is None else error_code(result)
        return [left for left in self._leftovers if left.error]

    def report(self, advice: Mapping[str, str]) -> None:
        """Log and count. `advice` is for an operator, by the store's own reasons for parking."""
        advice = {hops.TOO_MANY: _LOOP_ADVICE, **advice}
        groups: Counter[tuple[str | None, str | None, str | None]] = Counter()
        for left in self._leftovers:
            reason = left.to_park.reason if left.to_park else None
            groups[left.target, reason, left.error] += left.count
        totals = self._accepted | {"Parked": 0, "Unsent": 0, "Looped": 0}
        for (target, reason, error), count in groups.items():
            totals["Unsent" if error else "Parked"] += count
            # A handler may have built the destination from its message, as it does a reply address.
            shown = target if target is None or target in os.environ.values() else "*"
            facts = {"destination": shown, "count": count, "reason": reason or error}
            if error is None:
                totals["Looped"] += count if reason == hops.TOO_MANY else 0
                facts["advice"] = advice.get(reason or "", _LOOK)
                telemetry.logger("relay").error("Messages parked", extra=facts)
            else:
                facts["parking_error"] = error if reason else None
                telemetry.logger("relay").warning("Messages left on the stream", extra=facts)
        telemetry.emit(None, totals)
