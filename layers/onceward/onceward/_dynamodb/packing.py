"""Decides which plans share a transaction. It makes no request.

A pack is the plans of one transaction. Plans that share an item or a FIFO group must commit in
order, so their packs form a lane and are sent one after another. Lanes are sent in parallel.
"""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from onceward._data.items import Item
from onceward._data.plans import Change, Plan
from onceward._dynamodb import actions

T = TypeVar("T")

MAX_ACTIONS = 100
MAX_SCOUT_ACTIONS = 25
# Below DynamoDB's 4 MB, as it also counts the items that updates change.
MAX_BYTES = 3 * 1024 * 1024
# See `lanes`. Below 1,769 MB, Lambda gives a function only part of a core. Each request then
# takes longer to make, so fewer and larger packs finish sooner.
_CORE = min(int(os.environ.get("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", 1769)) / 1769, 1)
TAPER = 2.6 / math.sqrt(_CORE)


class Member(NamedTuple, Generic[T]):
    owner: T
    plan: Plan
    group: str | None = None
    # The most members that its pack may have. When DynamoDB refuses a pack without saying which
    # member is at fault, this is halved until the member is found.
    most: int = MAX_ACTIONS
    # It has met a conflict or throttling, so it is not packed with plans that do not need it.
    apart: bool = False
    # One of its items is busy. It starts a new pack, so that it cannot fail the plans before it.
    leads: bool = False


@dataclass
class Pack(Generic[T]):
    members: list[Member[T]] = field(default_factory=list)
    changes: dict[Item, Change] = field(default_factory=dict)
    size: int = 0
    most: int = MAX_ACTIONS

    def add(self, member: Member[T]) -> bool:
        """False, with nothing changed, if the plan cannot run after the others in one request."""
        most = min(self.most, member.most)
        if self.members and (len(self.members) >= most or self.size + member.plan.size > MAX_BYTES):
            return False
        merged, count = {}, len(self.changes)
        for item, change in member.plan.changes.items():
            earlier = self.changes.get(item)
            if earlier is None:
                merged[item] = change
                count += 1
            elif (both := earlier.then(change, item.key)) and actions.fits(item, both):
                merged[item] = both
            else:
                return False
        if count > MAX_ACTIONS:
            return False
        self.members.append(member)
        self.changes |= merged
        self.size += member.plan.size
        self.most = most
        return True

    def absorb(self, other: Pack[T], limit: int) -> bool:
        """Take in a pack that shares no item with this one, up to `limit` actions."""
        most = min(self.most, other.most)
        if (
            len(self.changes) + len(other.changes) > limit
            or len(self.members) + len(other.members) > most
            or self.size + other.size > MAX_BYTES
        ):
            return False
        self.members += other.members
        self.changes |= other.changes
        self.size += other.size
        self.most = most
        return True


Lane = list[Pack[T]]


def lanes(members: Sequence[Member[T]], *, polling: bool = True) -> list[Lane[T]]:
    # A transaction takes longer the more actions it has, and each request waits for the CPU time
    # of those before it. So unrelated plans go in packs that shrink with the square root of what is
    # left to send, which makes all of them finish at about the same time.
    left, limit = sum(len(member.plan.changes) for member in members), 0
    result: list[Lane[T]] = []
    filling: Pack[T] | None = None
    for related in _related(members):
        lane = _in_sequence(related)
        apart = any(member.apart or member.leads for member in related)
        # The first pack is the scout. It finds out whether the items are free, so it should be the
        # cheapest to lose: the small remainder, or a single plan if the items were busy before.
        scouts = len(lane[-1].members)
        if polling and any(m.apart for m in related) and len(lane[-1].changes) > MAX_SCOUT_ACTIONS:
            scouts = 1
        if scouts < len(related):
            lane = _in_sequence(related[:scouts]) + _in_sequence(related[scouts:])
        if len(lane) > 1 or apart:
            result.append(lane)
        elif filling is None or not filling.absorb(lane[0], limit):
            filling, limit = lane[0], min(round(TAPER * math.sqrt(left)), MAX_ACTIONS)
            result.append(lane)
        left -= sum(len(member.plan.changes) for member in related)
    return result


def _in_sequence(members: Sequence[Member[T]]) -> Lane[T]:
    lane: Lane[T] = []
    for member in members:
        if member.leads or not (lane and lane[-1].add(member)):
            lane.append(Pack())
            lane[-1].add(member)
    return lane


def _related(members: Sequence[Member[T]]) -> list[list[Member[T]]]:
    """Split the members into sets that share no item and no group, each in the order given."""
    parent = list(range(len(members)))

    def root(index: int) -> int:
        while parent[index] != index:
            parent[index] = index = parent[parent[index]]
        return index

    first: dict[Hashable, int] = {}
    for index, member in enumerate(members):
        for link in (*member.plan.changes, member.group):
            if link is not None and (other := first.setdefault(link, index)) != index:
                parent[root(index)] = root(other)
    components: dict[int, list[Member[T]]] = {}
    for index, member in enumerate(members):
        components.setdefault(root(index), []).append(member)
    return list(components.values())
