"""One run's effects while they are staged, and the guards that make them safe to commit."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import NoReturn

from onceward._data import values
from onceward._data.plans import NO_GUARD, Change, Guard, Plan, Range, Write
from onceward._data.values import ABSENT, ZERO, Attributes, same
from onceward._staging.snapshot import Snapshot
from onceward._staging.view import UNREAD, State, View
from onceward.errors import ConditionFailed, Interrupt, InvalidEffect, OncewardError, UsageError
from onceward.tables import Item

MAX_ITEMS = 99  # a transaction's 100, less the receipt


class Wanted(Interrupt):
    """Run again once this item has been read, along with the mates' items."""

    def __init__(self, item: Item) -> None:
        self.item = item


class Stale(Interrupt):
    """Run again: a condition that was taken on trust has proved false."""


class Aborted(Interrupt):
    """Fail with this error. A handler that caught it might commit a wrong decision for good."""

    def __init__(self, error: OncewardError) -> None:
        self.error = error


@dataclass(slots=True)
class _Entry:
    base: State  # the item just before this message
    guard: Guard = NO_GUARD
    write: Write | None = None
    read: bool = False
    read_whole: bool = False

    @property
    def replaced(self) -> bool:
        return self.write is not None and self.write.replaces


class Draft:
    def __init__(self, view: View, *, gather_until: float = 0, certain: bool = False) -> None:
        self._view = view
        # Until this instant, little is lost by stopping the run to share a read with its mates.
        self._gather_until = gather_until
        # Take nothing on trust: read every item anew and judge every condition now.
        self.certain = certain
        self._entries: dict[Item, _Entry] = {}
        self.outbox: list[str] = []
        self._unprotected = False  # effects have been staged since the innermost savepoint
        self.ambiguous: ConditionFailed | None = None
        self.declined = False
        self.stopped: Interrupt | None = None
        self.closed = False

    def stop(self, interrupt: Interrupt) -> NoReturn:
        self.stopped = interrupt
        raise interrupt

    def check_open(self) -> None:
        if self.closed:
            raise UsageError("tx was used after its handler returned")
        if self.stopped:
            raise self.stopped

    def get(self, item: Item) -> Snapshot | None:
        entry = self._entry(item)
        self._load(item, entry)
        self._guard_existence(entry)
        entry.read = True
        return self._snapshot(item, entry)

    def require(self, item: Item, guard: Guard) -> None:
        """Raise ConditionFailed if it is known not to hold. If unknown, the commit will tell."""
        entry = self._entry(item)
        # DynamoDB would test a condition on the item as it was before the writes staged so far.
        by_value = bool(guard.conditions) and (entry.write is not None or item in self._view.staged)
        trust = entry.base is UNREAD and not (by_value or self.certain)
        if trust and self._assume(item, entry, guard) and self._view.allows(item, entry.guard):
            return
        self._load(item, entry)
        state = self._state(item, entry)
        if by_value:
            self._guard_existence(entry)
            for condition in guard.conditions:
                self._guard_values(item, entry, entry.write, condition.names)
        found, problem = _judge(guard, state)
        if not self._assume(item, entry, found._replace(conditions=()) if by_value else found):
            raise AssertionError("what was seen on an item contradicts its guard")
        if problem is None:
            return
        if found.equal:
            raise InvalidEffect(f"{problem} in table {item.table.name}")
        error = ConditionFailed(problem, item, self._snapshot(item, entry))
        self.declined = True
        if self._unprotected:
            self.ambiguous = error
        raise error

    def put(self, item: Item, attributes: Attributes) -> None:
        entry = self._entry(item)
        if not (entry.read and isinstance(entry.base, dict)) or entry.replaced:
            return self.write(item, Write(attributes, replaces=True))
        state = self._state(item, entry) or {}
        # No condition can say "no attribute was added", so leave alone what was not seen.
        self._guard_existence(entry)
        entry.read_whole = True
        difference = {name: ABSENT for name in state if name not in item.key} | attributes
        for name in attributes.keys() & entry.guard.equal.keys():
            if same(state.get(name, ABSENT), attributes[name]):
                del difference[name]
        return self.write(item, Write(difference))

    def write(self, item: Item, write: Write) -> None:
        entry = self._entry(item)
        if entry.write is not None:
            write = entry.write.then(write)
        if write.only_removes and not entry.guard.exists:
            self._load(item, entry)
            self._guard_existence(entry)
            if entry.base is None:
                write = Write(replaces=True)
        if write.values and values.size(write.values) > values.MAX_ITEM_BYTES:
            raise InvalidEffect(f"an item of table {item.table.name} is over DynamoDB's 400 KB")
        entry.write = write
        self._unprotected = True

    def publish(self, encoded: str) -> None:
        self.outbox.append(encoded)
        self._unprotected = True

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        self.check_open()
        writes = {item: entry.write for item, entry in self._entries.items()}
        published, unprotected, ambiguous = len(self.outbox), self._unprotected, self.ambiguous
        self._unprotected = False
        try:
            yield
        except BaseException:
            # Guards stay: what the handler does next depends on what it learnt in the block.
            for item, entry in self._entries.items():
                entry.write = writes.get(item)
            del self.outbox[published:]
            self._unprotected, self.ambiguous = False, ambiguous
            raise
        finally:
            self._unprotected |= unprotected

    def plan(self, *, with_writes: bool) -> Plan:
        changes, shapes = {}, {}
        for item, entry in self._entries.items():
            write = entry.write if with_writes else None
            if write is not None or entry.guard != NO_GUARD:
                changes[item] = Change(entry.guard, write)
            if entry.read_whole and isinstance(entry.base, dict):
                shapes[item] = frozenset(entry.base)
        return Plan(changes, shapes=shapes)

    def _entry(self, item: Item) -> _Entry:
        self.check_open()
        if not isinstance(item, Item):
            raise UsageError("an item is named as table[key] or table[key, sort_key]")
        entry = self._entries.get(item)
        if entry is None:
            if len(self._entries) == MAX_ITEMS:
                raise InvalidEffect(f"a message can read and write at most {MAX_ITEMS} items")
            entry = self._entries[item] = _Entry(UNREAD if self.certain else self._view.peek(item))
        return entry

    def _load(self, item: Item, entry: _Entry) -> None:
        if entry.base is not UNREAD or entry.replaced:
            return
        if time.monotonic() < self._gather_until:
            self.stop(Wanted(item))
        try:
            self._view.store.read(item)
        except OncewardError as error:
            self.stop(Aborted(error))
        entry.base = base = self._view.peek(item)
        if base is UNREAD or not entry.guard.holds(base):
            self.stop(Stale())

    def _state(self, item: Item, entry: _Entry) -> Attributes | None:
        """With this run's writes. The item must have been loaded."""
        base = None if entry.base is UNREAD else entry.base
        return base if entry.write is None else entry.write.apply(base, item.key)

    def _assume(self, item: Item, entry: _Entry, guard: Guard) -> bool:
        required = guard.before(entry.write, item.key)
        combined = None if required is None else entry.guard.both(required)
        if combined is not None:
            entry.guard = combined
        return combined is not None

    def _guard_existence(self, entry: _Entry) -> None:
        if not entry.replaced:
            entry.guard = entry.guard._replace(exists=entry.base is not None)

    def _guard_values(
        self, item: Item, entry: _Entry, write: Write | None, names: Iterable[str]
    ) -> None:
        """Require these attributes unchanged, but for those that `write` decides."""
        if not isinstance(entry.base, dict) or (write is not None and write.replaces):
            return
        seen = {
            name: entry.base.get(name, ABSENT)
            for name in names
            if name not in item.key and (write is None or name not in write.values)
        }
        entry.guard = entry.guard._replace(equal={**entry.guard.equal, **seen})

    def _snapshot(self, item: Item, entry: _Entry) -> Snapshot | None:
        state, write = self._state(item, entry), entry.write
        replaced = entry.replaced

        def look(names: Iterable[str] | None) -> None:
            if not replaced:
                entry.read = True
                entry.read_whole |= names is None
                entry.guard = entry.guard._replace(exists=entry.base is not None)
                self._guard_values(item, entry, write, (state or ()) if names is None else names)

        return None if state is None else Snapshot(state, look)


def _judge(guard: Guard, state: Attributes | None) -> tuple[Guard, str | None]:
    """The guard itself if it holds. If not, one under which it fails the same way, and why.

    A decline is a read: it may commit only while what caused it is still so.
    """
    if guard.exists is (state is None):
        problem = "the item does not exist" if state is None else "the item already exists"
        return Guard(state is not None), problem
    exists = state is not None  # the handler can tell from the error's item
    for condition in guard.conditions:
        if not condition.holds(state):
            problem = f"the condition on `{'`, `'.join(sorted(condition.names))}` fails"
            return Guard(exists, conditions=(condition.negated(),)), problem
    for name, span in guard.ranges.items():
        value = (state or {}).get(name, ZERO)
        if not isinstance(value, Decimal):
            return Guard(exists, {name: value}), f"`{name}` is not a number"
        if value < span.low:
            below = Range(high=span.low, high_open=True)
            return Guard(exists, ranges={name: below}), f"`{name}` would fall below its floor"
        if value > span.high:
            above = Range(low=span.high, low_open=True)
            return Guard(exists, ranges={name: above}), f"`{name}` would rise above its ceiling"
    return guard, None
