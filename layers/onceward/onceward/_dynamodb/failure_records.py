"""The stored record of why a message failed. It holds no message content."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any

from onceward._data import values
from onceward._dynamodb import wire

PREFIX = "onceward:failure#"
# A copy that only a verdict writes, so that an overtaken invocation cannot undo one.
VERDICT_PREFIX = "onceward:verdict#"
# Longer than 14 days in a queue and 14 more in its dead-letter queue.
KEEP_SECONDS = 30 * 86400


def record_id(message_id: str, prefix: str = PREFIX) -> str:
    return prefix + message_id


@dataclass(frozen=True)
class FailureRecord:
    message_id: str
    consumer: str
    outcome: str
    attempt: int
    time: int
    error_type: str | None = None
    reason: str | None = None
    where: str | None = None
    key: str | None = None  # the id of the receipt that failed to commit
    # Receipt id to fingerprint, for each record of the message that parsed.
    receipts: dict[str, str] = field(default_factory=dict)
    # A mark: written before the message runs, and so left behind if it ends the process.
    running: bool = False
    deaths: int = 0
    overruns: int = 0
    # Later receives of this message id fail without running, so FIFO followers can go on.
    verdict: bool = False

    def to_wire(self, prefix: str = PREFIX) -> dict[str, Any]:
        item = {name: value for name, value in vars(self).items() if value}
        item |= {
            "id": record_id(self.message_id, prefix),
            "attempt": self.attempt,
            "expiration": self.time + KEEP_SECONDS,
        }
        return {name: wire.to_wire(value) for name, value in item.items()}

    @classmethod
    def from_item(cls, item: values.Attributes) -> FailureRecord:
        """From an item in Python values. Attributes of later releases are passed over."""
        known: dict[str, Any] = {
            name: int(value) if isinstance(value, Decimal) else value
            for name, value in item.items()
            if name in _FIELDS
        }
        return cls(**known)


_FIELDS = {field.name for field in fields(FailureRecord)}
