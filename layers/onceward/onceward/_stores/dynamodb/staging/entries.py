"""What one run has learnt about one item, and what it has staged for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice

from onceward._naming import naming
from onceward._stores.dynamodb.algebra import paths
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.plans import NO_GUARD, Change, Guard, Plan, Write
from onceward._stores.dynamodb.algebra.values import ABSENT, EXACT, ZERO, Attributes, same
from onceward._stores.dynamodb.api import actions
from onceward._stores.dynamodb.staging.forecast import UNREAD, Seen
from onceward.errors import InvalidEffect

ONE = Decimal(1)
MAX_NESTED_ADDS = 128  # to one item; an expression has no room for more


@dataclass(slots=True)
class Entry:
    item: Item
    base: Seen  # the item just before this message
    guard: Guard
    write: Write | None = None
    read: bool = False
    seen_whole: bool = False  # the handler could have relied on any part of it
    iterated: bool = False  # it is known to have relied on there being no other attribute
    recheck: bool = False  # it must be read again before the commit for some other reason

    @property
    def replaced(self) -> bool:
        return self.write is not None and self.write.replaces

    @property
    def state(self) -> Attributes | None:
        """The item after this run's writes. It must have been loaded."""
        base = None if self.base is UNREAD else self.base
        return base if self.write is None else self.write.apply(base, self.item.key)

    def add_to(self, plan: Plan, change: Change) -> None:
        plan.changes[self.item] = change
        if self.read:
            plan.read.add(self.item)
        if (self.seen_whole or self.recheck) and isinstance(self.base, dict):
            plan.seen[self.item] = self.base
            # Native code leaves no trace, so a delete may rest on the whole item too.
            if self.iterated or self.recheck or self.replaced:
                plan.rechecks.add(self.item)

    def assume(self, guard: Guard) -> bool:
        """Guard what must hold at this point of the run. False if no guard can say it."""
        required = guard if self.write is None else guard.before(self.write, self.item.key)
        combined = None if required is None else self.guard.both(required)
        if combined is not None:
            self.guard = combined
        return combined is not None

    def guard_values(self, write: Write | None, names: Iterable[str] = ()) -> None:
        """Guard the item's existence, its version and these values, unless `write` has set them."""
        if write is not None and write.replaces:
            return
        base, key, version = self.base, self.item.key, self.item.table.version
        guard, equal = self.guard, self.guard.equal
        if isinstance(base, dict) and (names or version):
            seen = {
                name: base.get(name, ABSENT)
                for name in ((version, *names) if version else names)
                if name not in key and (write is None or name not in write.values)
            }
            equal = {**equal, **seen}
        self.guard = Guard(base is not None, equal, guard.ranges, guard.conditions, guard.kinds)

    def note_read(self, write: Write | None, names: Iterable[str] | None) -> None:
        """The handler has these attributes as they are after `write`. None stands for all."""
        self.read = True
        if names is None and isinstance(self.base, dict) and not (write and write.replaces):
            self.seen_whole = True
            names = (*self.base, *map(paths.root, write.names)) if write else self.base
        self.guard_values(write, names or ())

    def set_outright(self, write: Write, roots: Collection[str]) -> Write:
        """The same write, setting these attributes to their results. The item must be loaded."""
        self.guard_values(write, roots)
        after = write.apply(None if self.base is UNREAD else self.base, self.item.key)
        return write.then(Write({name: paths.find(after, name) for name in roots}))

    def difference(self, attributes: Attributes) -> Write:
        """What a put changes in an item that was read.

        Another writer could add an attribute just before the commit, and no condition can rule
        that out. Writing only the difference leaves that attribute in place.
        """
        state, kept = self.state or {}, {*self.item.key, self.item.table.version}
        self.guard_values(self.write)
        self.recheck = True
        difference = {name: ABSENT for name in state if name not in kept} | attributes
        for name in attributes.keys() & self.guard.equal.keys():
            if same(state.get(name, ABSENT), attributes[name]):
                del difference[name]
        return Write(difference)

    def with_next_version(self, write: Write, version: str) -> Write:
        """A message's writes to an item are one write. For a put, the item must be loaded."""
        if not write.replaces:
            return replace(write, deltas={**write.deltas, version: ONE})
        if self.base is not UNREAD:
            self.guard_values(None)
        old = self.base.get(version, ZERO) if isinstance(self.base, dict) else ZERO
        if not isinstance(old, Decimal):
            raise InvalidEffect(
                naming("{} is not a number in table {}", version, self.item.table.name)
            )
        return replace(write, values={**write.values, version: EXACT.add(old, ONE)})

    def shortened(self, write: Write | None) -> Change:
        """The same change in shorter expressions, as far as that is safe. It must be loaded."""
        # Tests are swapped for comparisons with the values that passed them.
        roots, self.guard = self.guard.roots, NO_GUARD
        self.guard_values(None, roots)
        version = self.item.table.version
        if write is not None and not actions.fits(self.item, Change(write=write)):
            if version or self.base is None:  # a put needs no expression, and can destroy nothing
                self.note_read(None, None)
                write = Write(self.state or {}, replaces=True)
            else:
                long = (n for n in write.names if n in write.edits or type(n) is tuple)
                write = self.set_outright(write, set(map(paths.root, long)))
        # A version comes first, and covers the rest. Some values stay with it, because an item
        # that is deleted and made again starts again at 1.
        while version in self.guard.equal and not actions.fits(self.item, Change(self.guard)):
            self.recheck = True
            half = islice(self.guard.equal.items(), len(self.guard.equal) // 2)
            self.guard = replace(self.guard, equal=dict(half))
        return Change(self.guard, write)


def awkward(write: Write) -> set[str]:
    """The attributes whose changes do not fit in an update expression, and must be set outright."""
    names = [name for name, edit in write.edits.items() if not edit.is_one_clause(name)]
    names += write.edits.keys() & write.deltas.keys()
    if len(nested := [name for name in write.deltas if type(name) is tuple]) > MAX_NESTED_ADDS:
        names += nested
    return set(map(paths.root, names))
