"""One run's effects while they are staged, and the guards that make them safe to commit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from onceward._core.boundary.endings import Again
from onceward._core.boundary.gate import Gate
from onceward._naming import naming
from onceward._stores.dynamodb.algebra import paths, queries, values
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.outside_reads import OutsideRead
from onceward._stores.dynamodb.algebra.paths import Name
from onceward._stores.dynamodb.algebra.plans import NO_GUARD, Change, Guard, Plan, Write
from onceward._stores.dynamodb.algebra.queries import COUNT, Query, Rows
from onceward._stores.dynamodb.algebra.values import ABSENT, Attributes, same
from onceward._stores.dynamodb.api import actions, wire
from onceward._stores.dynamodb.staging import arguments
from onceward._stores.dynamodb.staging.entries import MAX_NESTED_ADDS, Entry, awkward
from onceward._stores.dynamodb.staging.forecast import UNREAD, Forecast, Seen
from onceward._stores.dynamodb.staging.judging import empty_places, judge
from onceward._stores.dynamodb.staging.snapshot import Snapshot
from onceward.errors import ConditionFailed, InvalidEffect, UsageError

MAX_ITEMS = 99  # a transaction's 100, less the receipt
MAX_COMPARED = 149  # of one item's attributes; a condition has no room for more

TOO_WIDE = (
    "the handler reads or changes more attributes of one item of table {} than a DynamoDB "
    "expression has room for: declare the table with version=, or read fewer with a model, as in "
    "tx.get(item, Model)"
)
COULD_DESTROY = (
    "the handler deletes or replaces an item of table {} that it also iterates over, copies, "
    "compares, prints or counts (as len and match do), which could destroy an attribute that "
    "another writer has just added: declare the table with version=, or use tx.get(item, Model) "
    "with a model that ignores other attributes"
)


class Lookup(Protocol):
    """Where a draft gets what it does not know. Items and rows come as they are forecast."""

    @property
    def records(self) -> Table: ...
    def read(self, item: Item) -> Seen: ...
    def rows(self, query: Query) -> Rows: ...
    def in_index(
        self, table: Table, index: str, condition: Condition, reverse: bool, limit: int | None
    ) -> dict[Item, Attributes]: ...
    def read_outside(self, reads: list[OutsideRead], *, wait: bool) -> None: ...


class Draft:
    """Hold `gate.staging` while using it, since a handler may share its `tx` between threads."""

    def __init__(self, forecast: Forecast, gate: Gate, lookup: Lookup) -> None:
        self.forecast = forecast
        self._gate = gate
        self.lookup = lookup
        self._entries: dict[Item, Entry] = {}
        self.outside: list[OutsideRead] = []
        self.existence: dict[Item, bool] = {}  # what `exists` has found

    def get(self, item: Item, names: Iterable[str] | None = None) -> Snapshot | None:
        """If `names` are given, only those are guarded, and the caller must pass on no others."""
        entry = self._entry(item)
        self._load(entry)
        self._note_read(entry, entry.write, names)
        return self._snapshot(entry)

    def exists(self, item: Item) -> bool:
        entry = self._entry(item)
        if entry.write is not None:
            return not entry.write.deletes
        self._load(entry)
        found = self.existence[item] = entry.base is not None
        entry.guard = replace(entry.guard, exists=found)
        return found

    def rows(self, query: Query) -> Rows:
        """At least as many as it asks for, after this run's own writes."""
        self.forecast.tables.admit(query.table, "query", self._gate)
        entry, own = self._entry(query.counter), self.writes()
        if query.at_least is not None:
            deleted = sum(write.deletes for write in own.values())
            query = replace(query, at_least=query.at_least + deleted)
        rows = self.lookup.rows(query)
        if not same(entry.guard.equal.get(COUNT, rows.count), rows.count):
            self._gate.stop(Again())  # the partition has changed since this run's last query
        entry.guard, entry.read = Guard(equal={COUNT: rows.count}), not query.table.read_only
        return rows.after(own)

    def writes(self) -> dict[Item, Write]:
        return {item: entry.write for item, entry in self._entries.items() if entry.write}

    def require(self, item: Item, guard: Guard, misuse: str | None = None) -> None:
        """Raise ConditionFailed if it is known not to hold. If unknown, the commit will tell.

        With `misuse`, raise a UsageError that has this text instead.
        """
        entry = self._entry(item)
        if not self._trust(entry, guard):
            self._load(entry)
            self._judge(entry, guard, misuse, by_value=self._is_ours_to_judge(entry, guard))

    def _judge(self, entry: Entry, guard: Guard, misuse: str | None, *, by_value: bool) -> None:
        """What no guard can express is judged here, and the values that it rests on are guarded."""
        item = entry.item
        if by_value:
            entry.guard_values(entry.write, guard.roots)
        found, problem = judge(guard, entry.state)
        if not by_value and (found is None or not entry.assume(found)):
            entry.guard_values(entry.write, guard.roots)
        if problem is None:
            return
        if misuse is not None:
            raise UsageError(misuse)
        if found is None:
            raise InvalidEffect(naming("{} in table {}", problem, item.table.name))
        on_read = partial(self._note_read, entry, entry.write, None)
        raise ConditionFailed(problem, item, self._snapshot(entry), on_read)

    def change(self, item: Item, guard: Guard, write: Write) -> None:
        """Require and write. The maps that a nested name lies in are made if they are missing."""
        entry = self._entry(item)
        if parents := write.parents:
            maps = dict.fromkeys(sorted(parents, key=paths.steps), paths.MAP)
            guard = replace(guard, kinds={**maps, **guard.kinds})
        if guard is not NO_GUARD and not self._trust(entry, guard):
            self._load(entry)
            # An update expression cannot start from these, so their results are set outright.
            if empty := empty_places(guard, entry.state):
                kinds = {name: frozenset({paths.kind_of(value)}) for name, value in empty.items()}
                guard = replace(guard, kinds={**guard.kinds, **kinds})
                outermost = (name for name in empty if empty.keys().isdisjoint(paths.parents(name)))
                write = Write({name: empty[name] for name in outermost}).then(write)
            self._judge(entry, guard, None, by_value=any(v is not ABSENT for v in empty.values()))
        self._write(entry, item.table, write)

    def put(self, item: Item, attributes: Attributes) -> None:
        entry = self._entry(item)
        if item.table.version in attributes:  # a model brings its field along
            attributes = {n: value for n, value in attributes.items() if n != item.table.version}
        if entry.read and isinstance(entry.base, dict) and not entry.replaced:
            return self._write(entry, item.table, entry.difference(attributes))
        return self._write(entry, item.table, Write(attributes, replaces=True))

    def update(self, item: Item, changes: dict[Name, Any]) -> None:
        """The changes may repeat the version, as they do when they come from a read."""
        if (version := item.table.version) in changes and version is not None:
            entry, changes = self._entry(item), dict(changes)
            given = changes.pop(version)
            self._load(entry, even_if_replaced=True)
            entry.guard_values(None)
            stored = paths.find(entry.base, version)
            if stored is not ABSENT and given not in (stored, paths.find(entry.state, version)):
                raise arguments.versioned(item.table)
        self.change(item, NO_GUARD, Write(changes))

    def write(self, item: Item, write: Write) -> None:
        self._write(self._entry(item), item.table, write)

    def _write(self, entry: Entry, table: Table, write: Write) -> None:
        if table.read_only:
            raise UsageError(naming("table {} is declared with read_only=True", table.name))
        self.forecast.tables.admit(table, "write", self._gate)
        brings_data = bool(write.values or write.edits)  # a count is not worth measuring the item
        latest = write
        if entry.write is not None:
            write = entry.write.then(write)
        if write.only_removes and not entry.guard.exists:
            self._load(entry)
            entry.guard_values(entry.write)
            if entry.base is None:
                write = Write(replaces=True)
        crowded = len(write.deltas) > MAX_NESTED_ADDS and latest.parents
        if (write.edits or crowded) and (roots := awkward(write)):
            self._load(entry)
            write = entry.set_outright(write, roots)
        if table.version and not write.deletes:
            if write.replaces and entry.guard.exists is not False:
                self._load(entry, even_if_replaced=True)
            write = entry.with_next_version(write, table.version)
        if brings_data and values.size(write.values) > values.MAX_ITEM_BYTES:
            raise InvalidEffect(naming("an item of table {} is over DynamoDB's 400 KB", table.name))
        if table.queried:
            self._entry(self._counter_of(entry.item)).write = queries.bump()
        entry.write = write
        if entry.iterated:
            self._refuse_lossy_delete(entry)

    def write_to(self, item: Item) -> Write | None:
        return self._entry(item).write

    def restore(self, item: Item, write: Write | None) -> None:
        """Go back to what `write_to` once gave."""
        self._entries[item].write = write
        if item.table.queried:
            counter = self._counter_of(item)
            if not any(i.table.queried and self._counter_of(i) == counter for i in self.writes()):
                self._entries[counter].write = None

    def _counter_of(self, item: Item) -> Item:
        return queries.counter_of(self.lookup.records, item.table, item.key[item.table.key])

    def restate(self, plan: Plan, item: Item) -> None:
        """The plan's change to this item is too long for DynamoDB's expressions."""
        entry = self._entries[item]
        self._load(entry, even_if_replaced=True)
        entry.add_to(plan, entry.shortened(plan.changes[item].write))
        if not actions.fits(item, plan.changes[item]):
            raise UsageError(naming(TOO_WIDE, item.table.name))

    def plan(self, *, with_writes: bool) -> Plan:
        plan = Plan({}, outside=tuple(self.outside))
        with self._gate.staging:
            for entry in self._entries.values():
                write = entry.write if with_writes else None
                if write is not None or entry.guard != NO_GUARD:
                    entry.add_to(plan, Change(entry.guard, write))
        return plan

    def _entry(self, item: Item) -> Entry:
        if not isinstance(item, Item):
            raise UsageError(arguments.NOT_AN_ITEM)
        if (entry := self._entries.get(item)) and entry.item.table is item.table:
            return entry
        records = self.lookup.records
        if item.table is not records:  # counters may be in the handler's own table
            self.forecast.tables.admit(item.table, "read", self._gate)
        if entry is None:
            if len(self._entries) == MAX_ITEMS:
                raise InvalidEffect(
                    f"a message can read and write at most {MAX_ITEMS} items, "
                    "where each partition of a queried table counts as one more"
                )
            if wire.is_reserved(item, records):
                raise InvalidEffect(
                    naming(
                        "table {} also holds receipts, so the partition keys "
                        "that begin with 'onceward:' are reserved",
                        item.table.name,
                    )
                )
            entry = self._entries[item] = Entry(item, self.forecast.peek(item), NO_GUARD)
        return entry

    def _is_ours_to_judge(self, entry: Entry, guard: Guard) -> bool:
        """DynamoDB tests the item as it was before the transaction, and compares times as text."""
        if not guard.conditions:
            return False
        written = entry.write is not None or entry.item in self.forecast.staged
        return any(written or condition.has_times for condition in guard.conditions)

    def _trust(self, entry: Entry, guard: Guard) -> bool:
        """Leave it to the commit to test the guard, if the item is unread and DynamoDB can."""
        if entry.base is not UNREAD or self._is_ours_to_judge(entry, guard):
            return False
        before = entry.guard
        if entry.assume(guard) and self.forecast.allows(entry.item, entry.guard):
            return True
        entry.guard = before
        return False

    def _load(self, entry: Entry, *, even_if_replaced: bool = False) -> None:
        if entry.base is not UNREAD or (entry.replaced and not even_if_replaced):
            return
        entry.base = base = self.lookup.read(entry.item)
        if base is UNREAD or not entry.guard.holds(base):
            # A condition that an earlier line took on trust is false. The next run raises there.
            self._gate.stop(Again())

    def _snapshot(self, entry: Entry) -> Snapshot | None:
        state, write = entry.state, entry.write
        rests_on_base = entry.base is not None and not entry.replaced

        def look(name: str | None) -> None:
            if rests_on_base and name not in entry.guard.equal:
                entry.iterated |= name is None
                self._note_read(entry, write, (name,) if name else ())

        return None if state is None else Snapshot(state, look)

    def _note_read(self, entry: Entry, write: Write | None, names: Iterable[str] | None) -> None:
        with self._gate.staging:
            if not self._gate.returned:  # an item or an error can outlive its run
                entry.note_read(write, names)
                if len(entry.guard.equal) > MAX_COMPARED and not entry.item.table.version:
                    self._gate.misuse(naming(TOO_WIDE, entry.item.table.name))
                self._refuse_lossy_delete(entry)

    def _refuse_lossy_delete(self, entry: Entry) -> None:
        """No condition can rule out a new attribute, which the copy lacks and the delete takes."""
        if entry.iterated and entry.replaced and not entry.item.table.version:
            self._gate.misuse(naming(COULD_DESTROY, entry.item.table.name))
