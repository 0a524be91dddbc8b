"""Where a value is in an item, and of what kind it is.

A name is a string for a top-level attribute, and a tuple of two or more for one inside maps.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from decimal import Decimal
from typing import Any

from boto3.dynamodb.types import Binary

from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.algebra.values import ABSENT
from onceward.errors import InvalidEffect, UsageError

Name = str | tuple[str, ...]
Kinds = frozenset[str]  # DynamoDB's names for its types, and NO_VALUE

NO_VALUE = "absent"
TYPES: Kinds = frozenset({"S", "SS", "N", "NS", "B", "BS", "BOOL", "NULL", "L", "M"})
MAP: Kinds = frozenset({"M"})
MISSING: Kinds = frozenset({NO_VALUE})
NOT_A_MAP = TYPES - MAP | MISSING
_TYPE_NAMES = {str: "S", Decimal: "N", Binary: "B", bool: "BOOL", list: "L", dict: "M"}


def name_of(given: Any) -> Name:
    """A handler's string or tuple, checked."""
    if not isinstance(given, tuple):
        return values.attribute_name(given)
    if any(isinstance(step, int) for step in given):
        raise UsageError(
            "a path holds map keys only: to change a list's member, set the whole list"
        )
    if not 0 < len(given) <= values.MAX_DEPTH:
        raise InvalidEffect(f"a path has 1 to {values.MAX_DEPTH} names")
    path = tuple(map(values.attribute_name, given))
    return path if len(path) > 1 else path[0]


def steps(name: Name) -> tuple[str, ...]:
    return (name,) if isinstance(name, str) else name


def root(name: Name) -> str:
    return name if isinstance(name, str) else name[0]


def parents(name: Name) -> list[Name]:
    """The maps that hold it, outermost first."""
    if isinstance(name, str):
        return []
    return [name[0], *(name[:length] for length in range(2, len(name)))]


def holder(name: Name, among: Container[Name]) -> Name | None:
    """The name itself or one of its parents, whichever is among these."""
    if name in among:
        return name
    return None if isinstance(name, str) else next((p for p in parents(name) if p in among), None)


def below(name: Name, parent: Name) -> tuple[str, ...]:
    return steps(name)[len(steps(parent)) :]


def find(value: Any, name: Name) -> Any:
    """What is at this place, or ABSENT."""
    for step in (name,) if isinstance(name, str) else name:
        value = value.get(step, ABSENT) if isinstance(value, dict) else ABSENT
    return value


def changed(value: Any, path: tuple[str, ...], change: Callable[[Any], Any]) -> Any:
    """A copy with `change` applied at this place. Maps that are missing on the way are made."""
    if not path:
        return change(value)
    members = dict(value) if isinstance(value, dict) else {}
    members[path[0]] = inner = changed(members.get(path[0], ABSENT), path[1:], change)
    if inner is not ABSENT:
        return members
    del members[path[0]]
    return members if isinstance(value, dict) else value


def kind_of(value: Any) -> str:
    if isinstance(value, set | frozenset):
        return kind_of(next(iter(value))) + "S"
    return NO_VALUE if value is ABSENT else _TYPE_NAMES.get(type(value), "NULL")
