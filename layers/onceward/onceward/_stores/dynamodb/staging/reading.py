"""The ways to read through `tx`, from a handler's arguments to what it gets back."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from itertools import chain, islice
from typing import Any, TypeVar

from onceward._stores.dynamodb.algebra import queries
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.outside_reads import OutsideRead
from onceward._stores.dynamodb.algebra.plans import Write
from onceward._stores.dynamodb.algebra.queries import key_tests
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward._stores.dynamodb.staging import arguments, models
from onceward._stores.dynamodb.staging.draft import Draft
from onceward._stores.dynamodb.staging.forecast import UNREAD
from onceward._stores.dynamodb.staging.snapshot import copied
from onceward.errors import UsageError

T = TypeVar("T")


def get(draft: Draft, item: Item, model: Any) -> Any:
    names, read = (None, None) if model is None else models.reader(model)
    found = draft.get(item, names)
    return found if found is None or read is None else read(found)


def query(
    draft: Draft, table: Table, key: Any, condition: Any, reverse: bool, limit: Any, model: Any
) -> list[Any]:
    if not (isinstance(table, Table) and table.queried):
        raise UsageError(
            "tx.query takes a Table that is declared with queried=True, "
            "here and in every other consumer that writes to it"
        )
    read = None if model is None else models.reader(model)[1]
    key, test = table.partition(key), queries.sort_condition(table, condition)
    if (limit := arguments.limit(limit)) == 0:
        return []
    counter = queries.counter_of(draft.lookup.records, table, key)
    timed = test if test and test.has_times else None
    sent = Condition.of(queries.widened(timed.tree)) if timed else test

    def fetch(count: int | None) -> list[Attributes]:
        return draft.rows(queries.Query(counter, table, key, sent, bool(reverse), count)).in_order()

    def matches(row: Attributes) -> bool:
        return not timed or timed.holds({queries.SORT: row[table.key_names[-1]]})

    found = map(copied, _first(limit, fetch, matches))
    return list(found if read is None else map(read, found))


def candidates(
    draft: Draft, table: Table, index: str, condition: Any, reverse: bool, limit: Any
) -> list[Item]:
    """What the index has, once earlier messages' writes are in it, and then what it lacks yet."""
    if not (isinstance(table, Table) and isinstance(index, str) and key_tests(condition)):
        raise UsageError(
            "tx.candidates takes a Table, an index's name and a condition on the index's keys, "
            "such as Key('email').eq(email)"
        )
    if (limit := arguments.limit(limit)) == 0:
        return []
    test = Condition.of(condition)
    sent = Condition.of(queries.widened(test.tree))
    tests, wide, forecast = key_tests(test.tree), key_tests(sent.tree), draft.forecast
    if any(sign == "=" and type(given[0]) is datetime for sign, _, given in tests):
        raise UsageError(
            "an index finds a key by its exact text, so eq() cannot take a time: pass "
            "time.isoformat(), or for a sort key write between(time, time)"
        )
    rows: dict[Item, Attributes] = {}
    # An index lags behind its table, so the latest writes are applied to what it says.
    own = {item: write for item, write in draft.writes().items() if item.table.name == table.name}
    committed: dict[Item, Write] = {}

    def concerns(item: Item) -> bool:
        """Whether a write to the item could change the answer."""
        state = forecast.peek(item)
        return item in rows or state is UNREAD or queries.passes(wide, state)

    def ask(count: int | None) -> list[Item]:
        found = draft.lookup.in_index(table, index, sent, bool(reverse), count)
        rows.update(found)
        committed.update(forecast.committed_to(table))
        return list(found)

    def fetch(count: int | None) -> list[Item]:
        # Only DynamoDB knows the index's sort key, and so where a staged write would put an item.
        # The writes of earlier messages therefore commit first, as for a read that bypasses `tx`.
        reads = [OutsideRead(table.short_name, frozenset({index, sent.text}), concerns=concerns)]
        dated, found = forecast.dated(reads), ask(count)
        if not forecast.hides_from(reads):
            draft.outside += dated
            return found
        draft.lookup.read_outside(reads, wait=True)
        return ask(count)

    def matches(item: Item) -> bool:
        state = forecast.peek(item) if item in committed or item in own else UNREAD
        if state is UNREAD:
            state = committed.get(item, Write()).apply(rows.get(item), item.key)
        state = own[item].apply(state, item.key) if item in own else state
        return queries.passes(wide + tests, state)

    found = dict.fromkeys(_first(limit, fetch, matches))
    lacking = (item for item in committed | own if item not in found and matches(item))
    return list(islice(chain(found, lacking), limit))


def _first(
    limit: int | None, fetch: Callable[[int | None], list[T]], matches: Callable[[T], bool]
) -> list[T]:
    """Fetch more and more, until enough of it matches or nothing is left."""
    count = limit
    while True:
        fetched = fetch(count)
        found = list(islice(filter(matches, fetched), limit))
        if count is None or len(fetched) < count or len(found) == limit:
            return found
        count *= 8
