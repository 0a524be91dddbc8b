"""Published messages that could not be sent, kept in the idempotency table until a replay."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from onceward._aws import sdk
from onceward._outbox import outgoing

PREFIX = "onceward:parked#"
UNREADABLE = "UnreadableOutbox"


@dataclass(frozen=True, slots=True)
class Parked:
    """One message with those that follow it in its FIFO group, or one unreadable outbox.

    Followers share the item so that a replay cannot find them without it. An id always has the
    same messages, so parking twice, or while a replay runs, loses none.
    """

    id: str
    messages: str  # in the outbox's format, under another name to stay out of the relay's stream
    receipt: str
    reason: str
    parked_at: int

    @classmethod
    def of(cls, run: Sequence[outgoing.Outgoing], receipt: str, reason: str) -> Parked:
        return cls(
            PREFIX + run[0].id, outgoing.encode(list(run)), receipt, reason, int(time.time())
        )

    @classmethod
    def unreadable(cls, stored: str, receipt: str) -> Parked:
        digest = hashlib.sha256(ascii((receipt, stored)).encode()).hexdigest()[:32]
        return cls(PREFIX + digest, stored, receipt, UNREADABLE, int(time.time()))

    def store(self, table: str) -> None:
        item = {
            "id": {"S": self.id},
            "messages": {"S": self.messages},
            "receipt": {"S": self.receipt},
            "reason": {"S": self.reason},
            "parked_at": {"N": str(self.parked_at)},
        }
        sdk.request("dynamodb", "put_item", TableName=table, Item=item)
