"""boto3's `Attr(...)` conditions, judged on an item in memory.

DynamoDB allows one action for each item, so it cannot test a condition that follows a write in
the same transaction, nor say which of several conditions failed.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any

from boto3.dynamodb.conditions import AttributeBase, ConditionBase
from boto3.dynamodb.types import Binary

from onceward._stores.dynamodb.algebra import paths, times, values
from onceward._stores.dynamodb.algebra.values import ABSENT, Attributes, same
from onceward.errors import InvalidEffect, UsageError

_PATH = re.compile(r"[^.\[\]]+(?:\.[^.\[\]]+|\[\d+\])*")
_STEP = re.compile(r"([^.\[\]]+)|\[(\d+)\]")
_ORDERINGS = ("<", "<=", ">", ">=", "BETWEEN")


@dataclass(frozen=True, slots=True)
class Condition:
    """Equal when `text` is: boto3's own equality takes True for 1."""

    text: str
    tree: Any = field(compare=False)
    names: frozenset[str] = field(compare=False)  # the top-level attributes that it looks at
    has_times: bool = field(compare=False)  # if so, DynamoDB must not be given it: see `times`

    @classmethod
    def of(cls, condition: Any) -> Condition:
        if not isinstance(condition, ConditionBase) or isinstance(condition, AttributeBase):
            raise UsageError(
                "a condition is built from boto3's Attr, as in Attr('state').eq('open')"
            )
        names: set[str] = set()
        kept: list[datetime] = []
        tree, text = _checked(condition, names, kept)
        return cls(text, tree, frozenset(names), bool(kept))

    def negated(self) -> Condition:
        return Condition(f"NOT({self.text})", ~self.tree, self.names, self.has_times)

    def holds(self, item: Attributes | None) -> bool:
        return bool(_value(self.tree, item or {}))


def _checked(node: Any, names: set[str], kept: list[datetime] | None) -> tuple[Any, str]:
    """A copy of the tree with its values in stored form, and a text that identifies it."""
    if isinstance(node, ConditionBase):
        sign, given = node.expression_operator, node.get_expression()["values"]
        if sign == "IN" and isinstance(given[1], Set):
            given = given[0], list(given[1])
        if sign in _ORDERINGS and any(map(_is_unordered_text, given)):
            raise UsageError(
                "a duration, or a time of day with an offset, is stored as text that does not "
                "sort as its value does: store and compare a number of seconds"
            )
        parts = [_checked(part, names, None if sign == "begins_with" else kept) for part in given]
        operands = [tree for tree, _ in parts]
        _check_operands(sign, operands[1:])
        return type(node)(*operands), f"{sign}({','.join(text for _, text in parts)})"
    if isinstance(node, AttributeBase):
        if not isinstance(node.name, str) or not _PATH.fullmatch(node.name):
            raise InvalidEffect("a condition names an attribute by a path such as 'a.b[0]'")
        names.add(_STEP.findall(node.name)[0][0])
        return node, f"Attr({node.name!r})"
    value = values.stored(node, "condition", kept)
    return value, repr(value)


def _is_unordered_text(value: Any) -> bool:
    return isinstance(value, timedelta) or (isinstance(value, time) and value.tzinfo is not None)


def _check_operands(name: str, operands: list[Any]) -> None:
    """Refuse what DynamoDB would, so that the outcome is the same whoever judges."""
    if name == "IN":
        valid = isinstance(operands[0], list) and 0 < len(operands[0]) <= 100
    elif any(isinstance(operand, ConditionBase | AttributeBase) for operand in operands):
        valid = True
    elif name in _ORDERINGS:
        if (type(operands[0]) is datetime) != (type(operands[-1]) is datetime):
            raise UsageError(
                "between() compares instants if both ends are times, and texts if neither is: "
                "make the other end a datetime too, or pass time.isoformat() to compare texts"
            )
        valid = type(operands[0]) is type(operands[-1]) and _at_most(operands[0], operands[-1])
    elif name == "begins_with":
        valid = isinstance(operands[0], str | Binary)
    else:
        valid = name != "attribute_type" or str(operands[0]) in paths.TYPES
    if not valid:
        raise InvalidEffect(f"DynamoDB does not accept this value for {name} in a condition")


def _value(node: Any, item: Attributes) -> Any:
    if isinstance(node, ConditionBase):
        operands = (_value(part, item) for part in node.get_expression()["values"])
        if (sign := node.expression_operator) in ("AND", "OR"):
            # The first part can rule out a value that the second would refuse to compare.
            return all(operands) if sign == "AND" else any(operands)
        return OPERATORS[sign](*operands)
    if not isinstance(node, AttributeBase):
        return node
    value: Any = item
    for name, index in _STEP.findall(node.name):
        if name:
            value = value.get(name, ABSENT) if isinstance(value, dict) else ABSENT
        else:
            found = isinstance(value, list) and int(index) < len(value)
            value = value[int(index)] if found else ABSENT
    return value


def _equal(a: Any, b: Any) -> bool:
    return a is not ABSENT and same(a, b)


def _on(kinds: tuple[type, ...], test: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """The test on two values of one of these kinds. Any other pair fails it."""

    def judge(a: Any, b: Any) -> bool:
        a, b = times.aligned(a, b, strict=True)
        if type(a) is not type(b) or not isinstance(a, kinds):
            return False
        return test(a.value, b.value) if isinstance(a, Binary) else test(a, b)

    return judge


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(whole, list | set):
        return any(same(member, part) for member in whole)
    return _on((str, Binary), operator.contains)(whole, part)


def _size(value: Any) -> Any:
    if isinstance(value, Binary):
        value = value.value
    if isinstance(value, str):  # DynamoDB counts UTF-16 code units
        return Decimal(len(value.encode("utf-16-le")) // 2)
    return Decimal(len(value)) if isinstance(value, bytes | list | set | dict) else ABSENT


_ORDERED = (str, Decimal, Binary, datetime)
_at_most = _on(_ORDERED, operator.le)
OPERATORS: dict[str, Callable[..., Any]] = {
    "NOT": operator.not_,
    "=": _equal,
    "<>": lambda a, b: not _equal(a, b),
    "<": _on(_ORDERED, operator.lt),
    "<=": _at_most,
    ">": _on(_ORDERED, operator.gt),
    ">=": _on(_ORDERED, operator.ge),
    "BETWEEN": lambda value, low, high: _at_most(low, value) and _at_most(value, high),
    "IN": lambda value, choices: any(_equal(value, choice) for choice in choices),
    "attribute_exists": lambda value: value is not ABSENT,
    "attribute_not_exists": lambda value: value is ABSENT,
    "attribute_type": lambda value, kind: value is not ABSENT and kind == paths.kind_of(value),
    "begins_with": _on((str, Binary), lambda whole, start: whole.startswith(start)),
    "contains": _contains,
    "size": _size,
}
