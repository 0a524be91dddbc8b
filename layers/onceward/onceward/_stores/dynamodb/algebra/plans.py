"""What a message requires of an item and what it does to it, and how two of those combine.

Everything that a handler learnt about an item goes into a `Guard`: a test on the item as it was
just before that message. DynamoDB checks the guards when the plan commits. So a plan is right
whenever its guards hold, whatever became of the other messages in its batch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any, Final, NamedTuple

from onceward._stores.dynamodb.algebra import paths
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.algebra.edits import Edit
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.outside_reads import OutsideRead
from onceward._stores.dynamodb.algebra.paths import Kinds, Name
from onceward._stores.dynamodb.algebra.values import ABSENT, EXACT, ZERO, Attributes, same

INFINITY = Decimal("Infinity")
_NOTHING: Mapping[Any, Any] = MappingProxyType({})
_NO_NAMES: Set[Name] = frozenset()

# Ranges, writes and guards are shared, so none may ever change. `Final` has the type checker see to
# that. Several are made for each message, which would take much longer if they were frozen.


@dataclass(slots=True)
class Range:
    """Bounds on a counter, where an absent one is 0. An open bound excludes its value."""

    low: Final[Decimal] = -INFINITY
    low_open: Final[bool] = False
    high: Final[Decimal] = INFINITY
    high_open: Final[bool] = False

    def admits(self, value: Any) -> bool:
        if value is ABSENT:
            value = ZERO
        return (
            isinstance(value, Decimal)
            and (value > self.low if self.low_open else value >= self.low)
            and (value < self.high if self.high_open else value <= self.high)
        )

    def before(self, delta: Decimal) -> Range:
        if self is ANY_NUMBER:
            return self
        low, high = EXACT.subtract(self.low, delta), EXACT.subtract(self.high, delta)
        return Range(low, self.low_open, high, self.high_open)

    def within(self, other: Range) -> Range:
        if other is ANY_NUMBER:
            return self
        low = max((self.low, self.low_open), (other.low, other.low_open))
        high, closed = min((self.high, not self.high_open), (other.high, not other.high_open))
        return Range(*low, high, not closed)


ANY_NUMBER = Range()


@dataclass(slots=True)
class Write:
    """None of its names lies inside another, as DynamoDB requires of an update.

    One that `replaces` has only `values`, which are the new item's attributes.
    """

    values: Final[Mapping[Any, Any]] = field(default_factory=dict)  # by Name; ABSENT removes it
    deltas: Final[Mapping[Name, Decimal]] = field(default_factory=dict)
    replaces: Final[bool] = False  # nothing of the old item remains
    deletes: Final[bool] = False
    edits: Final[Mapping[Name, Edit]] = field(default_factory=dict)

    def apply(self, old: Attributes | None, key: Attributes) -> Attributes | None:
        if self.replaces:
            return None if self.deletes else {**key, **self.values}
        item = dict(key if old is None else old)
        for name, value in self.values.items():
            if type(name) is tuple:
                item = paths.changed(item, name, partial(_set, value))
            elif value is not ABSENT:
                item[name] = value
            else:
                item.pop(name, None)
        for name, edit in self.edits.items():
            item = paths.changed(item, paths.steps(name), edit.apply)
        for name, delta in self.deltas.items():
            if isinstance(name, str):
                item[name] = _added(delta, item.get(name, ABSENT))
            else:
                item = paths.changed(item, name, partial(_added, delta))
        return item

    def then(self, later: Write) -> Write:
        if later.replaces:
            return later
        if not (self.values or self.edits or self.replaces or later.values or later.edits):
            sums = {**self.deltas}  # only counters: the usual case on a busy item
            for name, delta in later.deltas.items():
                sums[name] = EXACT.add(sums[name], delta) if name in sums else delta
            return Write(_NOTHING, sums)
        values = _outside(self.values, later.values)
        deltas, edits = _outside(self.deltas, later.values), _outside(self.edits, later.values)

        def folded(name: Name, change: Callable[[Any], Any]) -> bool:
            """A change to a value that is already being set becomes part of that value."""
            top = paths.root(name) if self.replaces else paths.holder(name, values)
            if top is not None:
                values[top] = paths.changed(values.get(top, ABSENT), paths.below(name, top), change)
            return top is not None

        for name, value in later.values.items():
            if isinstance(name, str) or not folded(name, partial(_set, value)):
                values[name] = value
        for name, edit in later.edits.items():
            if not folded(name, edit.apply):
                edits[name] = edits[name].then(edit) if name in edits else edit
        for name, delta in later.deltas.items():
            if not folded(name, partial(_added, delta)):
                deltas[name] = _added(delta, deltas.get(name, ABSENT))
        if self.replaces:
            values = {name: value for name, value in values.items() if value is not ABSENT}
        return Write(values, deltas, self.replaces, False, edits)

    @property
    def names(self) -> list[Name]:
        return [*self.values, *self.deltas, *self.edits]

    @property
    def only_removes(self) -> bool:
        """An update that only removes attributes does not reliably create a missing item."""
        if self.replaces or self.deltas or any(e.appended or e.added for e in self.edits.values()):
            return False
        return all(value is ABSENT for value in self.values.values())

    @property
    def parents(self) -> Set[Name]:
        """The maps that it changes something in."""
        for part in (self.deltas, self.values, self.edits):
            if part and tuple in map(type, part):
                break
        else:
            return _NO_NAMES
        # Thousands of names may lie in one map, so each map's own parents are worked out once.
        one_in_each = {name[:-1]: name for name in self.names if type(name) is tuple}
        return {parent for name in one_in_each.values() for parent in paths.parents(name)}

    def value_set_at(self, name: Name) -> Any:
        """What it leaves at this place whatever was there before, or _UNKNOWN."""
        top = paths.holder(name, self.values)
        return _UNKNOWN if top is None else paths.find(self.values[top], paths.below(name, top))

    def overwrites(self, name: Name) -> bool:
        """Whether it does anything to this place but add a number."""
        return bool(paths.holder(name, self.values) or name in self.edits or name in self.parents)

    def kinds_left_at(self, name: Name, parents: Set[Name]) -> Kinds | None:
        """None if it leaves this place alone."""
        if (value := self.value_set_at(name)) is not _UNKNOWN:
            return frozenset({paths.kind_of(value)})
        if name in self.deltas:
            return frozenset({"N"})
        if name in self.edits:
            return self.edits[name].leaves
        return paths.MAP if name in parents else None


DELETE = Write(replaces=True, deletes=True)
_UNKNOWN = object()


def _outside(part: Mapping[Name, Any], overwritten: Mapping[Name, Any]) -> dict[Name, Any]:
    if not overwritten:
        return dict(part)
    return {name: each for name, each in part.items() if paths.holder(name, overwritten) is None}


def _set(value: Any, _: Any) -> Any:
    return value


def _added(delta: Decimal, value: Any) -> Any:
    # Adding to something that is not a number fails its guard, so any result will do for that.
    if value is ABSENT or value is None:
        return delta
    return EXACT.add(value, delta) if isinstance(value, Decimal) else value


@dataclass(slots=True)
class Guard:
    exists: Final[bool | None] = None
    equal: Final[Mapping[str, Any]] = field(default_factory=dict)  # ABSENT if it must be absent
    ranges: Final[Mapping[Name, Range]] = field(default_factory=dict)
    conditions: Final[tuple[Condition, ...]] = ()
    kinds: Final[Mapping[Name, Kinds]] = field(default_factory=dict)

    def holds(self, item: Attributes | None) -> bool:
        if self.exists is (item is None):
            return False
        for name, value in self.equal.items():
            if not same(item.get(name, ABSENT) if item else ABSENT, value):
                return False
        for place, span in self.ranges.items():
            if not span.admits(paths.find(item, place)):
                return False
        if self.conditions and not all(condition.holds(item) for condition in self.conditions):
            return False
        return not self.kinds or self.wrong_kind(item) is None

    def wrong_kind(self, item: Attributes | None) -> Name | None:
        kinds = self.kinds.items()
        return next((n for n, ok in kinds if paths.kind_of(paths.find(item, n)) not in ok), None)

    @property
    def roots(self) -> set[str]:
        """The top-level attributes that it depends on."""
        tested = map(paths.root, (*self.equal, *self.ranges, *self.kinds))
        return set(tested).union(*(condition.names for condition in self.conditions))

    def before(
        self, write: Write | None, key: Attributes, known: Mapping[str, Any] = _NOTHING
    ) -> Guard | None:
        """The guard that must hold before `write`, for this one to hold after it.

        None if this one cannot hold after the write, or if no guard can express that it will.
        `known` has values that the item is sure to have before the write.
        """
        if write is None:
            return self
        if write.replaces:
            return NO_GUARD if self.holds(write.apply(None, key)) else None
        if self.conditions or self.exists is False:
            return None
        parents = write.parents
        equal, ranges, kinds = {}, {}, {}
        for name, allowed in self.kinds.items():
            if (left := write.kinds_left_at(name, parents)) is None:
                kinds[name] = allowed
            elif not left <= allowed:
                return None
        for name, span in self.ranges.items():
            if write.values and (value := write.value_set_at(name)) is not _UNKNOWN:
                if not span.admits(value):
                    return None
            elif name in parents or name in write.edits:
                return None
            else:
                ranges[name] = span.before(write.deltas.get(name, ZERO))
        for name, value in self.equal.items():
            if name in parents or name in write.edits:
                after = name in known and write.apply({name: known[name]}, key)
                if after is False or not same(paths.find(after, name), value):
                    return None
            elif name in write.deltas:
                if not isinstance(value, Decimal):
                    return None
                exactly = Range(value, False, value, False).before(write.deltas[name])
                ranges[name] = exactly.within(ranges.get(name, ANY_NUMBER))
            elif name not in write.values:
                equal[name] = value
            elif not same(write.values[name], value):
                return None
        return Guard(None, equal, ranges, (), kinds)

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
        kinds = self.kinds
        if other.kinds:
            kinds = {**kinds, **{n: ok & kinds.get(n, ok) for n, ok in other.kinds.items()}}
            if not all(kinds.values()):
                return None
        return Guard(
            other.exists if self.exists is None else self.exists,
            {**self.equal, **other.equal},
            ranges,
            self.conditions + tuple(c for c in other.conditions if c not in self.conditions),
            kinds,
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
        required = later.guard.before(self.write, key, self.guard.equal)
        guard = None if required is None else self.guard.both(required)
        if guard is None:
            return None
        if self.write is None or later.write is None:
            return Change(guard, self.write or later.write)
        write = self.write.then(later.write)
        if write.edits and not all(edit.is_one_clause(n) for n, edit in write.edits.items()):
            return None
        return None if write.only_removes and not guard.exists else Change(guard, write)


@dataclass(slots=True)
class Plan:
    """All that one run of a handler staged, its receipt included."""

    changes: dict[Item, Change]
    size: int = 0
    # No condition can say that an item has no other attributes. So an item that the run could have
    # relied on as a whole is also compared in memory, with the latest that we know of it.
    seen: dict[Item, Attributes] = field(default_factory=dict)
    # Those among them that are read again just before the commit, unless a version is guarded.
    rechecks: set[Item] = field(default_factory=set)
    read: set[Item] = field(default_factory=set)  # the items that the handler was given to look at
    outside: Sequence[OutsideRead] = ()

    def holds(self, item: Item, state: Attributes | None) -> bool:
        """Whether everything that the run learnt about the item is true of this state."""
        seen = self.seen.get(item)
        return self.changes[item].guard.holds(state) and (seen is None or same(seen, state))
