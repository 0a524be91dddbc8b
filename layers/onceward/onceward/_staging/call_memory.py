"""What is known of a task's calls, which lasts from one run to the next."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from onceward._data.items import Item
from onceward._data.values import Attributes
from onceward._dynamodb import call_records, receipts
from onceward._dynamodb.receipts import Identity


@dataclass(slots=True)
class Memory:
    """What this invocation knows of one task's calls. It lasts from one run to the next."""

    receipt: Item
    time: Decimal  # `tx.time`, in milliseconds
    # On a first receive there are almost never any earlier calls, so their records are not read.
    # If that is wrong, the claim's conditions fail and this is turned off.
    presumed_new: bool = False
    stored: Attributes | None = None  # the item under the receipt's id
    states: dict[str, str] = field(default_factory=dict)  # by digest
    records: dict[str, Attributes | None] = field(default_factory=dict)

    def learn(self, stored: Attributes | None) -> bool:
        """Take in the item under the receipt's id. Returns whether it was news."""
        news = receipts.unchanged(stored) != receipts.unchanged(self.stored)
        if news:
            self.presumed_new = False
            self.stored, self.states, self.records = stored, call_records.calls_in(stored), {}
            if stored and self.states:
                self.time = stored["time"]
        return news

    def record(self, digest: str) -> Attributes | None:
        found = self.records.get(digest)
        return None if found is None or receipts.is_expired(found) else found


class Call(NamedTuple):
    identity: Identity
    digest: str
    key: str  # for the remote service
    name: str
    label: str  # how reasons name it
    bound: str | None = None  # a hash of the numbers that its function carries

    def differs_from(self, record: Attributes) -> bool:
        rebound = self.bound is not None and record.get("bound", self.bound) != self.bound
        return bool(rebound or record["validation"] != self.identity.fingerprint)

    def about(self) -> Attributes:
        """What its record holds besides Powertools' own attributes."""
        claimed_at = Decimal(time.time_ns() // 1000)
        about = {"name": self.name, "label": self.label, "key": self.key, "claimed_at": claimed_at}
        return about | {"bound": self.bound} if self.bound else about
