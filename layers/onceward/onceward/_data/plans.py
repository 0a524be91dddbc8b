"""What a message requires of an item and what it does to it, and how two of those combine.

Everything that a handler learnt about an item goes into a `Guard`: a test on the item as it was
just before that message. DynamoDB checks the guards when the plan commits. So a plan is right
whenever its guards hold, whatever became of the other messages in its batch.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from decimal import Decimal
from types import MappingProxyType
from typing import Any, NamedTuple

from onceward._data.conditions import Condition
from onceward._data.values import ABSENT, EXACT, ZERO, Attributes, same
from onceward.tables import Item

INFINITY = Decimal("Infinity")
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Range(NamedTuple):
    """Bounds on a counter, where an absent one is 0. An open bound excludes its value."""

    low: Decimal = -INFINITY
    low_open: bool = False
    high: Decimal = INFINITY
    high_open: bool = False

    def admits(self, value: Any) -> bool:
        if value is ABSENT:
            value = ZERO
        return (
            isinstance(value, Decimal)
            and (value > self.low if self.low_open else value >= self.low)
            and (value < self.high if self.high_open else value <= self.high)
        )

    def before(self, delta: Decimal) -> Range:
        low, high = EXACT.subtract(self.low, delta), EXACT.subtract(self.high, delta)
        return Range(low, self.low_open, high, self.high_open)

    def within(self, other: Range) -> Range:
        low = max(self[:2], other[:2])
        high, closed = min((self.high, not self.high_open), (other.high, not other.high_open))
        return Range(*low, high, not closed)


ANY_NUMBER = Range()


class Write(NamedTuple):
    values: Mapping[str, Any] = _NOTHING  # ABSENT removes the attribute
    deltas: Mapping[str, Decimal] = _NOTHING
    replaces: bool = False  # nothing of the old item remains
    deletes: bool = False

    def apply(self, old: Attributes | None, key: Attributes) -> Attributes | None:
        if self.deletes:
            return None
        item = dict(key if old is None or self.replaces else old)
        for name, value in self.values.items():
            if value is ABSENT:
                item.pop(name, None)
            else:
                item[name] = value
        for name, delta in self.deltas.items():
            item[name] = _added(item.get(name, ABSENT), delta)
        return item

    def then(self, later: Write) -> Write:
        if later.replaces:
            return later
        values = {**self.values, **later.values}
        deltas = {name: delta for name, delta in self.deltas.items() if name not in later.values}
        for name, delta in later.deltas.items():
            if self.replaces or name in values:  # a put has no ADD
                values[name] = _added(values.get(name, ABSENT), delta)
            else:
                deltas[name] = _added(deltas.get(name, ABSENT), delta)
        return Write(values, deltas, self.replaces)

    @property
    def only_removes(self) -> bool:
        """An update that only removes attributes does not reliably create a missing item."""
        return not (self.replaces or self.deltas) and all(v is ABSENT for v in self.values.values())


DELETE = Write(replaces=True, deletes=True)


def _added(value: Any, delta: Decimal) -> Any:
    # Adding to something that is not a number fails its guard, so any result will do for that.
    if value is ABSENT:
        return delta
    return EXACT.add(value, delta) if isinstance(value, Decimal) else value


class Guard(NamedTuple):
    exists: bool | None = None
    equal: Mapping[str, Any] = _NOTHING  # ABSENT requires that the attribute is absent
    ranges: Mapping[str, Range] = _NOTHING
    conditions: tuple[Condition, ...] = ()

    def holds(self, item: Attributes | None) -> bool:
        if self.exists is (item is None):
            return False
        found = item or _NOTHING
        return (
            all(same(found.get(name, ABSENT), value) for name, value in self.equal.items())
            and all(span.admits(found.get(name, ABSENT)) for name, span in self.ranges.items())
            and all(condition.holds(item) for condition in self.conditions)
        )

    def before(self, write: Write | None, key: Attributes) -> Guard | None:
        """The guard that must hold before `write`, for this one to hold after it.

        None if this one cannot hold after the write, or if no guard can express that it will.
        """
        if write is None:
            return self
        if write.replaces:
            return NO_GUARD if self.holds(write.apply(None, key)) else None
        if self.conditions or self.exists is False:
            return None
        equal, ranges = {}, {}
        for name, span in self.ranges.items():
            if name not in write.values:
                ranges[name] = span.before(write.deltas.get(name, ZERO))
            elif not span.admits(write.values[name]):
                return None
        for name, value in self.equal.items():
            if name in write.deltas:
                if not isinstance(value, Decimal):
                    return None
                exactly = Range(value, False, value, False).before(write.deltas[name])
                ranges[name] = exactly.within(ranges.get(name, ANY_NUMBER))
            elif name not in write.values:
                equal[name] = value
            elif not same(write.values[name], value):
                return None
        return Guard(None, equal, ranges)

    def both(self, other: Guard) -> Guard | None:
        """None if they plainly contradict each other."""
        if self is NO_GUARD:
            return other
        if {self.exists, other.exists} == {True, False}:
            return None
        if any(not same(self.equal.get(name, v), v) for name, v in other.equal.items()):
            return None
        ranges = dict(self.ranges)
        for name, span in other.ranges.items():
            ranges[name] = span.within(ranges.get(name, ANY_NUMBER))
        return Guard(
            other.exists if self.exists is None else self.exists,
            {**self.equal, **other.equal},
            ranges,
            self.conditions + tuple(c for c in other.conditions if c not in self.conditions),
        )

    @property
    def can_decline(self) -> bool:
        """Whether it has a floor, a ceiling or a condition, or needs the item to be absent."""
        bounded = any(span != ANY_NUMBER for span in self.ranges.values())
        return bounded or self.exists is False or bool(self.conditions)


NO_GUARD = Guard()


class Change(NamedTuple):
    """One action of a DynamoDB transaction."""

    guard: Guard = NO_GUARD
    write: Write | None = None

    def then(self, later: Change, key: Attributes) -> Change | None:
        """One change that does both in order, or None if there is none."""
        required = later.guard.before(self.write, key)
        guard = None if required is None else self.guard.both(required)
        if guard is None:
            return None
        if self.write is None or later.write is None:
            return Change(guard, self.write or later.write)
        write = self.write.then(later.write)
        return None if write.only_removes and not guard.exists else Change(guard, write)


class Recheck(NamedTuple):
    """What a run learnt about an item that does not fit in a DynamoDB condition.

    No condition can say that an item has no other attributes, and a condition has room for about
    150 comparisons. So the item is read again just before the commit, and compared in memory.
    """

    names: frozenset[str] | None = None  # all its attributes, if the run relied on that
    equal: Mapping[str, Any] = _NOTHING

    def holds(self, item: Attributes | None) -> bool:
        same_names = self.names is None or self.names == frozenset(item or ())
        return same_names and Guard(equal=self.equal).holds(item)


@dataclass(slots=True)
class Plan:
    """All that one run of a handler staged, its receipt included."""

    changes: dict[Item, Change]
    size: int = 0
    rechecks: dict[Item, Recheck] = field(default_factory=dict)
    read: Set[Item] = frozenset()  # the items that the handler was given to look at

    def holds(self, item: Item, state: Attributes | None) -> bool:
        """Whether everything that the run learnt about the item is true of this state."""
        recheck = self.rechecks.get(item)
        return self.changes[item].guard.holds(state) and (not recheck or recheck.holds(state))
