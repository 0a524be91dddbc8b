"""What the exactly-once check does to one run of a scenario."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import timedelta

from onceward.local.protocol import Request, RoundTrip
from onceward.local.services import tables
from onceward.testing.orders import Order
from onceward.testing.rivals import Rival

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A REST request's operation is its path, and a schedule's name there differs from run to run.
_MADE_UP = re.compile(r"[0-9a-f]{8,}")


@dataclass(frozen=True)
class Aim:
    """Which request meets a fault: the `nth` of its kind.

    Threads make requests in no fixed order, so a request's kind includes the items that it names.
    """

    fault: str
    kind: tuple[str, ...]
    nth: int

    def matches(self, request: Request) -> bool:
        return kind_of(request)[: len(self.kind)] == self.kind


@dataclass(frozen=True)
class Trial:
    """What is different about one run of the scenario."""

    words: str = ""
    aims: tuple[Aim, ...] = ()  # tried in turn, until one of them meets its request
    crash_at: int | None = None  # the invocation that is never acknowledged
    copies: int = 1
    redrive: bool = False
    order: Order | None = None  # deliver the messages one at a time, in this order
    rival: Rival | None = None
    delay: timedelta = timedelta()


def kind_of(request: Request) -> tuple[str, ...]:
    keys = sorted(_UUID.sub("*", key) for key in tables.named_keys(request))
    if isinstance(request, RoundTrip) and request.receipt:
        keys = [request.receipt]
    return request.function or "", _MADE_UP.sub("*", request.operation), *keys, ""
