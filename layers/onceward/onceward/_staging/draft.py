"""One run's effects while they are staged, and the guards that make them safe to commit."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal

from onceward._data import values
from onceward._data.plans import NO_GUARD, Change, Guard, Plan, Range, Recheck, Write
from onceward._data.values import ABSENT, ZERO, Attributes, same
from onceward._staging.endings import Again, Gate
from onceward._staging.forecast import UNREAD, Forecast, State
from onceward._staging.snapshot import Snapshot
from onceward.errors import ConditionFailed, InvalidEffect, UsageError
from onceward.tables import Item

MAX_ITEMS = 99  # a transaction's 100, less the receipt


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
    """Hold `lock` while using it, since a handler may share its `tx` between threads."""

    def __init__(self, forecast: Forecast, gate: Gate, read: Callable[[Item], State]) -> None:
        self._forecast = forecast
        self._gate = gate
        self._read = read  # reads the item, and returns its forecast
        self._entries: dict[Item, _Entry] = {}
        self._unprotected = False  # effects have been staged since the innermost savepoint began
        self._savepoints: list[set[object]] = []  # for each open one, who has staged inside it
        self.lock = threading.RLock()
        self.outbox: list[str] = []
        self.ambiguous: ConditionFailed | None = None  # raised while effects were unprotected
        self.declined = False

    def get(self, item: Item) -> Snapshot | None:
        entry = self._entry(item)
        self._load(item, entry)
        self._guard_existence(entry)
        entry.read = True
        return self._snapshot(item, entry)

    def require(self, item: Item, guard: Guard) -> None:
        """Raise ConditionFailed if it is known not to hold. If unknown, the commit will tell."""
        entry = self._entry(item)
        # DynamoDB tests a condition on the item as it was before the transaction. If a write has
        # been staged since, we judge the condition here and guard the values that it looked at.
        written = entry.write is not None or item in self._forecast.staged
        by_value = bool(guard.conditions) and written
        trust = entry.base is UNREAD and not by_value
        if trust and self._assume(item, entry, guard) and self._forecast.allows(item, entry.guard):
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
        # Another writer could add an attribute just before the commit, and no condition can rule
        # that out. So write only the difference from what was read, which leaves it in place.
        self._guard_existence(entry)
        entry.read_whole = True
        difference = {name: ABSENT for name in state if name not in item.key} | attributes
        for name in attributes.keys() & entry.guard.equal.keys():
            if same(state.get(name, ABSENT), attributes[name]):
                del difference[name]
        return self.write(item, Write(difference))

    def write(self, item: Item, write: Write) -> None:
        entry = self._entry(item)
        if item.table.read_only:
            raise UsageError(f"table {item.table.name} is declared with read_only=True")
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
        self._staged()

    def publish(self, encoded: str) -> None:
        self.outbox.append(encoded)
        self._staged()

    def _staged(self) -> None:
        self._unprotected = True
        for stagers in self._savepoints:
            stagers.add(_thread_and_task())

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        with self.lock:
            self._gate.check()
            writes = {item: entry.write for item, entry in self._entries.items()}
            published, unprotected, ambiguous = len(self.outbox), self._unprotected, self.ambiguous
            self._unprotected = False
            stagers = {_thread_and_task()}
            self._savepoints.append(stagers)
        try:
            yield
        except BaseException:
            with self.lock:
                if len(stagers) > 1:
                    self._gate.misuse(
                        "a savepoint was rolled back after another thread or task had staged "
                        "effects, and it is unclear whether those belong to it"
                    )
                # The guards stay, because the handler goes on from what it learnt in the block.
                for item, entry in self._entries.items():
                    entry.write = writes.get(item)
                del self.outbox[published:]
                self._unprotected, self.ambiguous = False, ambiguous
            raise
        finally:
            with self.lock:
                self._savepoints = [each for each in self._savepoints if each is not stagers]
                self._unprotected |= unprotected

    def plan(self, *, with_writes: bool) -> Plan:
        changes, rechecks, read = {}, {}, set()
        with self.lock:
            for item, entry in self._entries.items():
                write = entry.write if with_writes else None
                if write is None and entry.guard == NO_GUARD:
                    continue
                changes[item] = Change(entry.guard, write)
                if entry.read:
                    read.add(item)
                if entry.read_whole and isinstance(entry.base, dict):
                    rechecks[item] = Recheck(frozenset(entry.base))
        return Plan(changes, rechecks=rechecks, read=read)

    def _entry(self, item: Item) -> _Entry:
        if not isinstance(item, Item):
            raise UsageError("an item is named as table[key] or table[key, sort_key]")
        entry = self._entries.get(item)
        if entry is None:
            if len(self._entries) == MAX_ITEMS:
                raise InvalidEffect(f"a message can read and write at most {MAX_ITEMS} items")
            entry = self._entries[item] = _Entry(self._forecast.peek(item))
        return entry

    def _load(self, item: Item, entry: _Entry) -> None:
        if entry.base is not UNREAD or entry.replaced:
            return
        entry.base = base = self._read(item)
        if base is UNREAD or not entry.guard.holds(base):
            # A condition that an earlier line took on trust is false. The next run raises there.
            self._gate.stop(Again())

    def _state(self, item: Item, entry: _Entry) -> Attributes | None:
        """The item after this run's writes. It must have been loaded."""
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
        """Guard the values of these attributes, except any that `write` has already set."""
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
            if replaced:
                return
            with self.lock:
                entry.read = True
                entry.read_whole |= names is None
                entry.guard = entry.guard._replace(exists=entry.base is not None)
                self._guard_values(item, entry, write, (state or ()) if names is None else names)

        return None if state is None else Snapshot(state, look)


def _thread_and_task() -> object:
    """Who is running. Without asyncio imported there can be no task, so it is not imported."""
    if asyncio := sys.modules.get("asyncio"):
        with suppress(RuntimeError):
            return asyncio.current_task()
    return threading.get_ident()


def _judge(guard: Guard, state: Attributes | None) -> tuple[Guard, str | None]:
    """If the guard holds, return it. If not, return the reason and a guard for that reason.

    A handler that catches ConditionFailed has learnt something about the item. What it does next
    may commit only while the condition still fails in the same way.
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
