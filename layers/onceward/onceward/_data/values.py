"""Python values as DynamoDB holds them: what it accepts, what is equal, what counts as size."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Set
from datetime import date, time
from decimal import Context, Decimal
from enum import Enum
from typing import Any, Final
from uuid import UUID

from boto3.dynamodb.types import Binary

from onceward.errors import InvalidEffect

Attributes = dict[str, Any]

MAX_ITEM_BYTES = 400 * 1024
MAX_DEPTH = 32
# Wide enough for any sum of DynamoDB numbers. The default context rounds at 28 digits.
EXACT = Context(prec=400)
ZERO = Decimal(0)


class _Absent(Enum):
    ABSENT = "absent"


ABSENT: Final = _Absent.ABSENT


def number(value: Any, name: str) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        raise InvalidEffect(f"`{name}` must be an int or a Decimal, not {type(value).__name__}")
    exact = Decimal(value)
    if type(value) is int and -(10**38) < value < 10**38:
        return exact
    if exact.is_finite() and (not exact or -128 <= exact.adjusted() <= 125):
        if len(exact.as_tuple().digits) <= 38:
            return exact or ZERO
        if (short := Context(prec=38).plus(exact)) == exact:
            return short
    raise InvalidEffect(f"`{name}` is not a number that DynamoDB holds: finite, at most 38 digits")


def fields(value: Any) -> Mapping[str, Any] | None:
    """A mapping, a Pydantic model or a dataclass as a mapping; None for anything else."""
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "model_dump"):
        return dict(value.model_dump())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def stored(value: Any, name: str, depth: int = 0) -> Any:
    """A copy of the value as a later read would return it. `name` is for errors."""
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        if not value.isascii() and value.encode(errors="replace").decode() != value:
            raise InvalidEffect(f"`{name}` holds text that is not valid Unicode")
        return str(value)
    if isinstance(value, int | float | Decimal):
        return number(value, name)
    if isinstance(value, bytes | bytearray | Binary):
        return Binary(bytes(value))
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, UUID):
        return str(value)
    if depth >= MAX_DEPTH:
        raise InvalidEffect(f"`{name}` is nested deeper than DynamoDB's {MAX_DEPTH} levels")
    if isinstance(value, list | tuple):
        return [stored(member, name, depth + 1) for member in value]
    if isinstance(value, Set):
        members = [stored(member, name, depth + 1) for member in value]
        if {type(member) for member in members} not in ({str}, {Decimal}, {Binary}):
            raise InvalidEffect(f"`{name}` must be a non-empty set of strings, numbers or bytes")
        return set(members)
    if (mapping := fields(value)) is None:
        raise InvalidEffect(f"`{name}` is a {type(value).__name__}, which DynamoDB cannot hold")
    return {attribute_name(key): stored(item, name, depth + 1) for key, item in mapping.items()}


def attribute_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidEffect("attribute names and map keys must be non-empty strings")
    return str(stored(name, "name"))


def same(a: Any, b: Any) -> bool:
    """DynamoDB's equality, in which True is not 1."""
    if type(a) is not type(b):
        return False
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(member, b[key]) for key, member in a.items())
    return bool(a == b)


def size(value: Any) -> int:
    """Bytes by DynamoDB's rules, never more: it is the judge of what lies close to a limit."""
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode())
    if isinstance(value, Decimal):
        return 2
    if isinstance(value, Binary):
        return len(value.value)
    if isinstance(value, dict):
        return sum(size(key) + size(member) for key, member in value.items())
    if isinstance(value, list | set):
        return sum(map(size, value))
    return 1
