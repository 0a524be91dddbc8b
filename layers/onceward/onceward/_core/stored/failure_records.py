"""The stored record of why a message failed. It holds no message content."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from decimal import Decimal
from itertools import accumulate, compress
from typing import Any

from onceward._core.stored.records import Record

PREFIX = "onceward:failure#"
# A verdict has an item of its own. An invocation that runs late may overwrite the ordinary record,
# and must not erase a verdict by doing so.
VERDICT_PREFIX = "onceward:verdict#"
# Longer than 14 days in a queue and 14 more in its dead-letter queue.
KEEP_SECONDS = 30 * 86400
RECEIPT_BYTES = 350_000  # of the 400 KB that an item can hold


def record_id(message_id: str, prefix: str = PREFIX) -> str:
    return prefix + message_id


def fitting(receipts: dict[str, str]) -> dict[str, str]:
    sizes = accumulate(len("".join(pair).encode()) + 4 for pair in receipts.items())
    return dict(compress(receipts.items(), (size <= RECEIPT_BYTES for size in sizes)))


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
    # Receipt id to fingerprint, for each record of the message that parsed. Of many records, it
    # holds a sample and those that have made calls, and `records` is then their number.
    receipts: dict[str, str] = field(default_factory=dict)
    receipts_cut: bool = False  # on this receive or an earlier one, they did not all fit
    # Set before a suspected message runs and cleared afterwards. If it stays, the process died.
    running: bool = False
    deaths: int = 0
    overruns: int = 0
    paused: bool = False  # its handler raised Pause
    # Later receives of this message id fail without running, so FIFO followers can go on.
    verdict: bool = False
    # A FIFO message may spend its first receives waiting behind another. These say on which
    # receive, and at what time, it first failed by itself. They are 0 until then.
    first_failure: int = 0
    failing_since: int = 0
    # For a message of many records: how many, how many have receipts, and which (see `Progress`).
    records: int = 0
    done: int = 0
    progress: str = ""

    def to_item(self, prefix: str = PREFIX) -> Record:
        item = {name: value for name, value in vars(self).items() if value}
        return item | {
            "id": record_id(self.message_id, prefix),
            "attempt": self.attempt,
            "expiration": self.time + KEEP_SECONDS,
        }

    @classmethod
    def from_item(cls, item: Record) -> FailureRecord:
        """From an item in Python values. Attributes of later releases are passed over."""
        known: dict[str, Any] = {
            name: int(value) if isinstance(value, Decimal) else value
            for name, value in item.items()
            if name in _FIELDS
        }
        return cls(**known)


_FIELDS = {field.name for field in fields(FailureRecord)}
