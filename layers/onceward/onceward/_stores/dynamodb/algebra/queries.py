"""What a query asks for, and the counter that guards its answer.

No DynamoDB condition covers a range of items. So each partition of a queried table has a counter
in the idempotency table. Every write to the partition adds to it, and a query is guarded by it.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

from boto3.dynamodb.conditions import AttributeBase, ConditionBase, Key
from boto3.dynamodb.types import Binary

from onceward._stores.dynamodb.algebra import times
from onceward._stores.dynamodb.algebra.conditions import OPERATORS, Condition
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.plans import Write
from onceward._stores.dynamodb.algebra.values import ABSENT, EXACT, Attributes
from onceward.errors import UsageError

PREFIX = "onceward:partition#"
COUNT = "changes"
KEEP_SECONDS = 7 * 86400  # it need only outlive the invocations that read it
SORT = "sort"  # what a query's condition calls the sort key, whose real name may hold a dot
_KEY_OPERATORS = {"=", "<", "<=", ">", ">=", "BETWEEN", "begins_with"}

KeyTest = tuple[str, str, list[Any]]  # an operator, a key's name and values


def counter_of(records: Table, table: Table, partition: Any) -> Item:
    """`records` is the idempotency table."""
    if isinstance(partition, Decimal):
        partition = str(partition.normalize(EXACT))
    data = partition.value if isinstance(partition, Binary) else partition.encode()
    return records[f"{PREFIX}{table.short_name}#{hashlib.sha256(data).hexdigest()}"]


def bump() -> Write:
    """Adds a random amount, so that the count tells which writes were made, and not only how many.

    With 1, a rival's write could stand in for a batch-mate's write that a query saw and that then
    failed. A counter that has expired could also climb back to a value that a query saw.
    """
    amount = Decimal(1 + int.from_bytes(os.urandom(8)))
    return Write({"expiration": Decimal(int(time.time()) + KEEP_SECONDS)}, {COUNT: amount})


def count_of(counter: Attributes | None) -> Any:
    return ABSENT if counter is None else counter.get(COUNT, ABSENT)


def key_tests(condition: Any) -> list[KeyTest]:
    """Empty if it is not a condition that DynamoDB accepts on keys."""
    if not isinstance(condition, ConditionBase):
        return []
    operator = condition.expression_operator
    subject, *operands = condition.get_expression()["values"]
    if operator == "AND":
        first, second = key_tests(subject), key_tests(operands[0])
        return first + second if len(first) == len(second) == 1 else []
    plain = not any(isinstance(part, AttributeBase | ConditionBase) for part in operands)
    if operator in _KEY_OPERATORS and isinstance(subject, AttributeBase) and plain:
        return [(operator, subject.name, operands)]
    return []


def passes(tests: list[KeyTest], item: Attributes | None) -> bool:
    """`Condition.holds` would take a dot in a key's name for a path."""
    found = item or {}
    return all(OPERATORS[sign](found.get(name, ABSENT), *given) for sign, name, given in tests)


def widened(tree: Any) -> Any:
    """A key condition for DynamoDB, with each time swapped for texts that enclose it."""
    sign, (key, *operands) = tree.expression_operator, tree.get_expression()["values"]
    if sign == "AND":
        return widened(key) & widened(operands[0])
    if type(operands[0]) is not datetime:
        return tree
    low, high = times.text_range(operands[0], operands[-1])
    return key.lte(high) if "<" in sign else key.gte(low) if ">" in sign else key.between(low, high)


def sort_condition(table: Table, condition: Any) -> Condition | None:
    if condition is None:
        return None
    tests = key_tests(condition)
    if [name for _, name, _ in tests] != [table.sort_key]:
        raise UsageError(
            f"a query's condition is one test of the sort key, as in "
            f"Key({table.sort_key!r}).begins_with('ORDER#')"
        )
    return Condition.of(type(condition)(Key(SORT), *tests[0][2]))


@dataclass(frozen=True, slots=True)
class Query:
    """Queries that differ only in `at_least` are equal, and share the rows that were read."""

    counter: Item
    table: Table
    partition: Any = field(compare=False)
    condition: Condition | None
    reverse: bool
    at_least: int | None = field(compare=False)  # how many stored rows to read; None for all

    def matches(self, item: Item) -> bool:
        table = self.table
        if item.table.name != table.name or item.key.get(table.key) != self.partition:
            return False
        sort_key = item.key.get(table.sort_key or "")
        return self.condition is None or self.condition.holds({SORT: sort_key})

    def position(self, item: Item) -> tuple[str, Any]:
        """A staged key may be of the wrong type. Its commit will fail, but sorting must not."""
        value: Any = item.key.get(self.table.sort_key or "")
        return type(value).__name__, value.value if type(value) is Binary else value


@dataclass(frozen=True, slots=True)
class Rows:
    """What a query finds for as long as its partition's counter stands at `count`."""

    query: Query
    count: Any
    items: Mapping[Item, Attributes]
    last: Item | None  # where reading stopped, if it stopped before the end

    def after(self, writes: Mapping[Item, Write]) -> Rows:
        """The rows once these writes are made. Every write to them comes with one to the count."""
        query = self.query
        if query.counter not in writes:
            return self
        items = dict(self.items)
        for item, write in writes.items():
            if query.matches(item) and self._reaches(item):
                row = write.apply(items.pop(item, None), item.key)
                if row is not None:
                    items[item] = row
        count = count_of(writes[query.counter].apply({COUNT: self.count}, {}))
        return Rows(query, count, items, self.last)

    def in_order(self) -> list[Attributes]:
        order = sorted(self.items, key=self.query.position, reverse=self.query.reverse)
        return [self.items[item] for item in order]

    def has(self, wanted: int | None) -> bool:
        return self.last is None or (wanted is not None and len(self.items) >= wanted)

    def _reaches(self, item: Item) -> bool:
        if self.last is None:
            return True
        here, end = self.query.position(item), self.query.position(self.last)
        return here >= end if self.query.reverse else here <= end
