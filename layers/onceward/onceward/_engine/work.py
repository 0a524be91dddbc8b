"""One invocation's messages, and how far each has got."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onceward._data.plans import Plan
from onceward._decode.handlers import Parsed
from onceward._dynamodb.failure_records import FailureRecord
from onceward._dynamodb.packing import MAX_ACTIONS
from onceward._dynamodb.receipts import Identity
from onceward.message import system_attribute
from onceward.outcomes import Outcome, Result
from onceward.tables import Item

# A message of several records takes the outcome that comes first here.
_PRECEDENCE = (
    Outcome.UNKNOWN,
    Outcome.FAILED,
    Outcome.DEFERRED,
    Outcome.POISON,
    Outcome.HELD,
    Outcome.COMMITTED,
    Outcome.DISCARDED,
    Outcome.DUPLICATE,
    Outcome.IGNORED,
)


@dataclass(slots=True)
class Failure:
    """It stands only once the receipt is known absent, and what the run relied on is true."""

    error: BaseException
    relied_on: Plan = field(default_factory=lambda: Plan({}))
    confirmed: bool = False


@dataclass(slots=True)
class Subject:
    """A payload that parsed, with its receipt."""

    parsed: Parsed
    identity: Identity
    receipt: Item


@dataclass(slots=True, eq=False)
class Unit:
    """What has one receipt: a message, or one record of an S3 notification."""

    delivery: Delivery
    subject: Subject | None = None
    plan: Plan | None = None
    discarded: BaseException | None = None  # the plan stores only the receipt
    failure: Failure | None = None
    result: Result | None = None
    identity: tuple[str, str] | None = None  # receipt id and fingerprint, which outlive `subject`

    calls: bool = False  # its handler makes an external call
    gathers: int = 0  # runs that were stopped to share a read
    doubts: int = 0  # failures that proved to rest on something untrue
    read_ahead: bool = False  # tried only once, as a read that fails takes seconds

    most: int = MAX_ACTIONS  # members in its pack
    setbacks: int = 0  # commits lost to contention or faults
    setback: BaseException | None = None
    unanswered: int = 0  # commits that may have gone through


@dataclass(slots=True, eq=False)
class Delivery:
    """One record of the event."""

    record: Mapping[str, Any]
    id: str
    queue: str
    receive_count: int
    lane: str | None  # its group, where that orders it
    units: list[Unit] = field(default_factory=list)

    history: FailureRecord | None = None
    history_lost: bool = False  # it may have one that could not be read
    verdict: bool = False
    overran: bool = False
    behind: Delivery | None = None
    delay: int | None = None

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Delivery:
        queue = record["eventSourceARN"]
        count = int(system_attribute(record, "ApproximateReceiveCount") or 1)
        group = system_attribute(record, "MessageGroupId")
        lane = f"{queue} {group}" if queue.endswith(".fifo") else None
        return cls(record, record["messageId"], queue, count, lane)

    @property
    def deaths(self) -> int:
        """How often the process is known to have ended while this message ran."""
        return self.history.deaths + self.history.running if self.history else 0

    @property
    def overruns(self) -> int:
        return self.history.overruns if self.history else 0

    @property
    def unexplained(self) -> int:
        """Its latest receives that ended with no report, as they do when the process dies."""
        if self.history is None:
            return 0 if self.history_lost else self.receive_count - 1
        return max(self.receive_count - 1 - self.history.attempt, 0)

    @property
    def receipts(self) -> dict[str, str]:
        found = dict(unit.identity for unit in self.units if unit.identity)
        return found or (self.history.receipts if self.history else {})

    @property
    def result(self) -> Result:
        """Acknowledged only if every unit is."""
        results = [unit.result or Result(self.id, Outcome.UNKNOWN) for unit in self.units]
        return min(results, key=lambda result: _PRECEDENCE.index(result.outcome))
