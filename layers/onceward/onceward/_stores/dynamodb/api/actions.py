"""A change as an action of TransactWriteItems. Names and values go in placeholders only."""

from __future__ import annotations

import re
import string
from collections.abc import Callable
from functools import cache
from typing import Any

from boto3.dynamodb.conditions import ConditionExpressionBuilder

from onceward._stores.dynamodb.algebra import paths, values
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.paths import Kinds, Name
from onceward._stores.dynamodb.algebra.plans import ANY_NUMBER, Change, Guard, Plan, Range, Write
from onceward._stores.dynamodb.algebra.values import ABSENT, ZERO
from onceward._stores.dynamodb.api import wire
from onceward._stores.dynamodb.api.layout import Layout
from onceward.errors import InvalidEffect

MAX_TRANSACTION_BYTES = 4 * 1024 * 1024
MAX_EXPRESSION_BYTES = 4096
MAX_OPERATORS = 300
_OPERATOR = re.compile(r"[<=>]+|\w+\(|AND|OR|NOT|IN|BETWEEN")
# Short placeholders leave room for more attributes. boto3's own begin with n and v.
_DIGITS = string.digits + string.ascii_letters.replace("n", "").replace("v", "")


@cache
def _short(number: int) -> str:
    rest, digit = divmod(number, len(_DIGITS))
    return _short(rest) + _DIGITS[digit] if rest else _DIGITS[digit]


class _Placeholders:
    __slots__ = ("_by_name", "_layout", "names", "values")

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.names: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        self._by_name: dict[Name, str] = {}

    def name(self, name: Name) -> str:
        placeholder = self._by_name.get(name)
        if placeholder is None:
            if not isinstance(name, str):
                return ".".join(map(self.name, name))
            self._by_name[name] = placeholder = "#" + _short(len(self._by_name))
            self.names[placeholder] = self._layout.name(name)
        return placeholder

    def value(self, value: Any) -> str:
        placeholder = ":" + _short(len(self.values))
        self.values[placeholder] = wire.to_wire(value)
        return placeholder


def action(item: Item, change: Change) -> dict[str, Any]:
    guard, write = change
    use = _Placeholders(wire.layout_of(item.table))
    body: dict[str, Any] = {"TableName": item.table.name}
    if condition := _condition(item, guard, write, use):
        body["ConditionExpression"] = condition
        body["ReturnValuesOnConditionCheckFailure"] = "ALL_OLD"
    if write is not None and write.replaces and not write.deletes:
        kind, whole = "Put", write.apply(None, item.key) or {}
        body["Item"] = wire.whole(item, whole)
    else:
        body["Key"] = wire.key_of(item)
        if write is not None and write.deletes:
            kind = "Delete"
        elif write is not None and (write.values or write.deltas or write.edits):
            kind, body["UpdateExpression"] = "Update", _update(write, use)
        else:
            kind = "ConditionCheck"
    if use.names:
        body["ExpressionAttributeNames"] = use.names
    if use.values:
        body["ExpressionAttributeValues"] = use.values
    return {kind: body}


def _condition(item: Item, guard: Guard, write: Write | None, use: _Placeholders) -> str:
    terms = []
    if guard.exists is not None:
        test = "attribute_exists" if guard.exists else "attribute_not_exists"
        terms.append(f"{test}({use.name(item.table.key)})")
    for name, value in guard.equal.items():
        if value is ABSENT:
            terms.append(f"attribute_not_exists({use.name(name)})")
        else:
            terms.append(f"{use.name(name)} = {use.value(value)}")
    for place, kinds in guard.kinds.items():
        terms.append(_of_kind(use.name(place), kinds, use))
    for place, span in guard.ranges.items():
        # Adding itself refuses what is not a number.
        if span != ANY_NUMBER or write is None or place not in write.deltas:
            terms.append(_in_range(use.name(place), span, use))
    if guard.conditions:
        builder = ConditionExpressionBuilder()  # its placeholders are #n0 and :v0, unlike ours
        for condition in guard.conditions:
            text, names, found = builder.build_expression(condition.tree)
            terms.append(text)
            use.names |= names
            use.values |= {name: wire.to_wire(value) for name, value in found.items()}
    return " AND ".join(terms)


def _of_kind(name: str, kinds: Kinds, use: _Placeholders) -> str:
    if kinds == paths.NOT_A_MAP:
        return f"NOT attribute_type({name}, {use.value('M')})"
    tests = [f"attribute_type({name}, {use.value(kind)})" for kind in sorted(kinds & paths.TYPES)]
    if paths.NO_VALUE in kinds:
        tests.append(f"attribute_not_exists({name})")
    return tests[0] if len(tests) == 1 else f"({' OR '.join(tests)})"


def _in_range(name: str, span: Range, use: _Placeholders) -> str:
    tests = []
    if span.low.is_finite():
        tests.append(f"{name} {'>' if span.low_open else '>='} {use.value(span.low)}")
    if span.high.is_finite():
        tests.append(f"{name} {'<' if span.high_open else '<='} {use.value(span.high)}")
    test = " AND ".join(tests) or f"attribute_type({name}, {use.value('N')})"
    return f"(attribute_not_exists({name}) OR {test})" if span.admits(ABSENT) else test


def _update(write: Write, use: _Placeholders) -> str:
    clauses: dict[str, list[str]] = {"SET": [], "REMOVE": [], "ADD": [], "DELETE": []}
    for name, value in write.values.items():
        if value is ABSENT:
            clauses["REMOVE"].append(use.name(name))
        else:
            clauses["SET"].append(f"{use.name(name)}={use.value(value)}")
    for name, delta in write.deltas.items():
        at = use.name(name)
        if isinstance(name, str):
            clauses["ADD"].append(f"{at} {use.value(delta)}")
        else:  # ADD is documented for top-level attributes only
            old = f"if_not_exists({at},{use.value(ZERO)})"
            clauses["SET"].append(f"{at}={old} + {use.value(delta)}")
    for name, edit in write.edits.items():
        at = use.name(name)
        if edit.appended:
            old = f"if_not_exists({at},{use.value([])})"
            clauses["SET"].append(f"{at}=list_append({old},{use.value(list(edit.appended))})")
        else:
            members = use.value(set(edit.added or edit.removed))
            clauses["ADD" if edit.added else "DELETE"].append(f"{at} {members}")
    return " ".join([f"{verb} {','.join(parts)}" for verb, parts in clauses.items() if parts])


def fits(item: Item, change: Change) -> bool:
    """Whether its expressions are short enough."""
    guard, write = change
    terms = len(guard.equal) // 3 + len(guard.ranges)  # a comparison is short
    if write is not None and not write.replaces:
        terms += len(write.values) + len(write.deltas) + len(write.edits)
    if guard.kinds:  # there are paths, which can be long
        terms = (terms + len(guard.kinds)) * max(len(paths.steps(name)) for name in guard.kinds)
    if terms < 40 and not guard.conditions:  # far below the limits: skip building them
        return True
    try:
        (body,) = action(item, change).values()
    except InvalidEffect:
        return False
    condition, update = body.get("ConditionExpression", ""), body.get("UpdateExpression", "")
    short = max(len(condition), len(update)) <= MAX_EXPRESSION_BYTES
    return short and len(_OPERATOR.findall(condition)) <= MAX_OPERATORS


def measure(plan: Plan, restate: Callable[[Plan, Item], None]) -> None:
    """Fit the plan to DynamoDB's limits and set its size, or refuse it."""
    for item, change in plan.changes.items():
        if not fits(item, change):
            restate(plan, item)
            change = plan.changes[item]
        if change.guard.equal:
            plan.size += values.size(change.guard.equal)
        if change.write is not None and change.write.values:
            plan.size += values.size(change.write.values)
        if change.write is not None and change.write.edits:
            plan.size += sum(
                values.size([*e.appended, *e.added]) for e in change.write.edits.values()
            )
    if plan.size > MAX_TRANSACTION_BYTES:
        raise InvalidEffect(
            "what the message reads and writes is over DynamoDB's 4 MB for a transaction"
        )
