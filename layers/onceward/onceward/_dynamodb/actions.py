"""A change as an action of TransactWriteItems. Names and values go in placeholders only."""

from __future__ import annotations

import re
from typing import Any

from boto3.dynamodb.conditions import ConditionExpressionBuilder

from onceward._data import values
from onceward._data.plans import ANY_NUMBER, Change, Guard, Plan, Range, Recheck, Write
from onceward._data.values import ABSENT
from onceward._dynamodb import wire
from onceward.errors import InvalidEffect
from onceward.tables import Item

MAX_TRANSACTION_BYTES = 4 * 1024 * 1024
MAX_EXPRESSION_BYTES = 4096
MAX_OPERATORS = 300
_OPERATOR = re.compile(r"[<=>]+|\w+\(|AND|OR|NOT|IN|BETWEEN")


class _Placeholders:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        self._by_name: dict[str, str] = {}

    def name(self, name: str) -> str:
        if name not in self._by_name:
            self._by_name[name] = placeholder = f"#{len(self._by_name):x}"
            self.names[placeholder] = name
        return self._by_name[name]

    def value(self, value: Any) -> str:
        placeholder = f":{len(self.values):x}"
        self.values[placeholder] = wire.to_wire(value)
        return placeholder


def action(item: Item, change: Change) -> dict[str, Any]:
    guard, write = change
    use = _Placeholders()
    body: dict[str, Any] = {"TableName": item.table.name}
    if condition := _condition(item, guard, write, use):
        body["ConditionExpression"] = condition
        body["ReturnValuesOnConditionCheckFailure"] = "ALL_OLD"
    if write is not None and write.replaces and not write.deletes:
        kind, whole = "Put", write.apply(None, item.key) or {}
        body["Item"] = {name: wire.to_wire(value) for name, value in whole.items()}
    else:
        body["Key"] = wire.key_of(item)
        if write is not None and write.deletes:
            kind = "Delete"
        elif write is not None and (write.values or write.deltas):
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
    for name, span in guard.ranges.items():
        # ADD itself refuses what is not a number.
        if span != ANY_NUMBER or write is None or name not in write.deltas:
            terms.append(_in_range(use.name(name), span, use))
    if guard.conditions:
        builder = ConditionExpressionBuilder()  # its placeholders are #n0 and :v0, unlike ours
        for condition in guard.conditions:
            text, names, found = builder.build_expression(condition.tree)
            terms.append(text)
            use.names |= names
            use.values |= {name: wire.to_wire(value) for name, value in found.items()}
    return " AND ".join(terms)


def _in_range(name: str, span: Range, use: _Placeholders) -> str:
    tests = []
    if span.low.is_finite():
        tests.append(f"{name} {'>' if span.low_open else '>='} {use.value(span.low)}")
    if span.high.is_finite():
        tests.append(f"{name} {'<' if span.high_open else '<='} {use.value(span.high)}")
    test = " AND ".join(tests) or f"attribute_type({name}, {use.value('N')})"
    return f"(attribute_not_exists({name}) OR {test})" if span.admits(ABSENT) else test


def _update(write: Write, use: _Placeholders) -> str:
    clauses: dict[str, list[str]] = {"SET": [], "REMOVE": [], "ADD": []}
    for name, value in write.values.items():
        if value is ABSENT:
            clauses["REMOVE"].append(use.name(name))
        else:
            clauses["SET"].append(f"{use.name(name)} = {use.value(value)}")
    for name, delta in write.deltas.items():
        clauses["ADD"].append(f"{use.name(name)} {use.value(delta)}")
    return " ".join(f"{verb} {', '.join(parts)}" for verb, parts in clauses.items() if parts)


def fits(item: Item, change: Change) -> bool:
    """Whether its expressions are short enough."""
    guard, write = change
    terms = len(guard.equal) + len(guard.ranges)
    if write is not None and not write.replaces:
        terms += len(write.values) + len(write.deltas)
    if terms < 40 and not guard.conditions:  # far below the limits: skip building them
        return True
    try:
        (body,) = action(item, change).values()
    except InvalidEffect:
        return False
    condition, update = body.get("ConditionExpression", ""), body.get("UpdateExpression", "")
    short = max(len(condition), len(update)) <= MAX_EXPRESSION_BYTES
    return short and len(_OPERATOR.findall(condition)) <= MAX_OPERATORS


def measure(plan: Plan) -> None:
    """Fit the plan to DynamoDB's limits and set its size, or refuse it."""
    for item, change in plan.changes.items():
        if not fits(item, change):
            change = _shorten(plan, item)
        if change.guard.equal:
            plan.size += values.size(change.guard.equal)
        if change.write is not None and change.write.values:
            plan.size += values.size(change.write.values)
    if plan.size > MAX_TRANSACTION_BYTES:
        raise InvalidEffect("the message's effects are over DynamoDB's 4 MB for a transaction")


def _shorten(plan: Plan, item: Item) -> Change:
    """Move comparisons out of a condition that is too long, into the plan's recheck.

    Those on attributes that the plan writes always stay. Without them, the write could overwrite
    what another writer has just stored.
    """
    guard, write = plan.changes[item]
    written = {*write.values, *write.deltas} if write else set()
    kept = {name: value for name, value in guard.equal.items() if name in written}
    others = [pair for pair in guard.equal.items() if pair[0] not in written]
    for count in reversed(range(min(len(others), MAX_OPERATORS // 2) + 1)):
        change = Change(guard._replace(equal=kept | dict(others[:count])), write)
        if fits(item, change):
            plan.changes[item] = change
            recheck = plan.rechecks.get(item, Recheck())
            plan.rechecks[item] = recheck._replace(equal=dict(others[count:]))
            return change
    raise InvalidEffect(
        f"too many attributes of one item in table {item.table.name} are changed at once "
        "for DynamoDB's expressions of 4 KB and 300 operators"
    )
