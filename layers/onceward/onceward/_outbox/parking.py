"""Published messages that could not be sent, which the store keeps until a replay."""

from __future__ import annotations

import hashlib
import time
from dataclasses import dataclass

from onceward._outbox import outgoing

PREFIX = "onceward:parked#"
UNREADABLE = "UnreadableOutbox"


@dataclass(frozen=True, slots=True)
class Parked:
    """One message with those that follow it in its FIFO group, or one unreadable outbox.

    A message and its followers are one record, so a replay cannot send the followers without it.
    An id always stands for the same messages, so nothing is lost if the record is written twice,
    or written while a replay runs.
    """

    id: str
    # In the outbox's format. It is not named `outbox`, or a relay would take it for one to send.
    messages: str
    receipt: str
    reason: str
    parked_at: int

    @classmethod
    def of(cls, unsent: list[outgoing.Outgoing], receipt: str, reason: str) -> Parked:
        return cls(
            PREFIX + unsent[0].id, outgoing.encode(unsent), receipt, reason, int(time.time())
        )

    @classmethod
    def unreadable(cls, stored: str, receipt: str) -> Parked:
        digest = hashlib.sha256(ascii((receipt, stored)).encode()).hexdigest()[:32]
        return cls(PREFIX + digest, stored, receipt, UNREADABLE, int(time.time()))
