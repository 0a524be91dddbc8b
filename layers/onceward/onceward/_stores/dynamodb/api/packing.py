"""Decides which plans share a transaction. It makes no request.

A pack is the plans of one transaction. Plans that share an item or a FIFO group must commit in
order, so their packs form a lane and are sent one after another. Lanes are sent in parallel.
"""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.plans import Change, Plan
from onceward._stores.dynamodb.api import actions

T = TypeVar("T")

MAX_ACTIONS = 100
MAX_SCOUT_ACTIONS = 25
# Below DynamoDB's 4 MB, as it also counts the items that updates change.
MAX_BYTES = 3 * 1024 * 1024
# See `_best_size`. Below 1,769 MB, Lambda gives a function only part of a core. Each request then
# takes longer to make, so fewer and larger packs finish sooner.
_CORE = min(int(os.environ.get("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", 1769)) / 1769, 1)
TAPER = 2.4 / math.sqrt(_CORE)
# The CPU time of staging an action, as a share of DynamoDB's time for it.
STAGING = 0.08 / _CORE


@dataclass(slots=True)
class Member(Generic[T]):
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
    _actions: list[dict[str, Any]] | None = None

    def request(self) -> list[dict[str, Any]]:
        """Its actions as DynamoDB takes them. Ask only when no more plans will be added."""
        if self._actions is None:
            self._actions = [actions.action(*pair) for pair in self.changes.items()]
        return self._actions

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


def unblocked(members: Sequence[Member[T]], busy: Set[Hashable]) -> list[list[Member[T]]]:
    """The sets of related members in which none needs one of these items or FIFO groups."""
    return [
        related
        for related in related_sets(members)
        if not busy or all(m.group not in busy and busy.isdisjoint(m.plan.changes) for m in related)
    ]


def _best_size(left: int, unstaged: int) -> int:
    """How many actions the next pack of unrelated plans should have, of those left to send.

    A transaction takes longer the more actions it has, and each request waits for the CPU time of
    those before it. Those that are `unstaged` wait for their handlers too. Packs that shrink in
    this way all finish at about the same time.
    """
    return min(round(TAPER * math.sqrt(left) + STAGING * unstaged), MAX_ACTIONS)


def lanes(
    sets: Sequence[Sequence[Member[T]]], *, more_actions: int = 0, polling: bool = True
) -> list[Lane[T]]:
    """If `more_actions` are about to be staged, a pack with much room left waits for them."""
    sizes = [sum([len(member.plan.changes) for member in related]) for related in sets]
    left = more_actions + sum(sizes)
    result: list[Lane[T]] = []
    filling: Pack[T] | None = None
    limit = 0
    for related, size in zip(sets, sizes, strict=True):
        apart = any(member.apart or member.leads for member in related)
        lane = _in_sequence(related)
        if apart or len(lane) > 1:
            lane = _with_scout(lane, related, polling)
        if len(lane) > 1 or apart:
            result.append(lane)
        elif filling is None or not filling.absorb(lane[0], limit):
            filling, limit = lane[0], _best_size(left, more_actions)
            result.append(lane)
        left -= size
    if more_actions and filling and len(filling.changes) < limit * 3 / 4:
        return [lane for lane in result if lane[0] is not filling]
    return result


def _with_scout(lane: Lane[T], related: Sequence[Member[T]], polling: bool) -> Lane[T]:
    """The first pack finds out whether the items are free, so it should be the cheapest to lose.

    That is the small remainder, or a single plan if the items were busy before.
    """
    scouts = len(lane[-1].members)
    if polling and any(m.apart for m in related) and len(lane[-1].changes) > MAX_SCOUT_ACTIONS:
        scouts = 1
    if scouts == len(related):
        return lane
    return _in_sequence(related[:scouts]) + _in_sequence(related[scouts:])


def _in_sequence(members: Sequence[Member[T]]) -> Lane[T]:
    lane: Lane[T] = []
    for member in members:
        if member.leads or not (lane and lane[-1].add(member)):
            lane.append(Pack([member], member.plan.changes.copy(), member.plan.size, member.most))
    return lane


def related_sets(members: Sequence[Member[T]]) -> list[list[Member[T]]]:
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
