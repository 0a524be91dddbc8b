"""Python values as DynamoDB holds them: what it accepts, what is equal, what counts as size."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from decimal import Context, Decimal
from enum import Enum
from operator import eq
from typing import Any, Final

from boto3.dynamodb.types import Binary

from onceward._json import plain
from onceward._naming import naming
from onceward._stores.dynamodb.algebra import times
from onceward.errors import InvalidEffect

Attributes = dict[str, Any]

MAX_ITEM_BYTES = 400 * 1024
MAX_DEPTH = 32
# Wide enough for any sum of DynamoDB numbers. The default context rounds at 28 digits.
EXACT = Context(prec=400)
ZERO = Decimal(0)
_LONGEST = 10**38


class _Absent(Enum):
    ABSENT = "absent"


ABSENT: Final = _Absent.ABSENT


def number(value: Any, name: str) -> Decimal:
    """A counter's change or bound. A float is refused, as its error would add up."""
    if type(value) is int and -_LONGEST < value < _LONGEST:
        return Decimal(value)
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        raise InvalidEffect(
            naming("{} must be an int or a Decimal, not {kind}", name, kind=type(value).__name__)
        )
    exact = Decimal(value)
    if exact.is_finite() and (not exact or -130 <= exact.adjusted() <= 125):
        if len(exact.as_tuple().digits) <= 38:
            return exact or ZERO
        if (short := Context(prec=38).plus(exact)) == exact:
            return short
    raise InvalidEffect(
        naming("{} is not a number that DynamoDB holds: finite, at most 38 digits", name)
    )


def fields(value: Any) -> Mapping[str, Any] | None:
    """A mapping, a Pydantic model or a dataclass by attribute name; None for anything else."""
    if not (isinstance(value, Mapping) or plain.is_record(value)):
        return None
    try:
        members = plain.opened(value)  # a RootModel may hold a list
        return plain.with_text_keys(members) if type(members) is dict else None
    except plain.Refused as error:
        raise InvalidEffect(f"the attributes hold {error}") from None


def stored(value: Any, name: str, kept: list[datetime] | None = None) -> Any:
    """A copy of the value as a later read would return it. `name` is for errors.

    If `kept` is given, times do not become text, and are added to it.
    """
    if type(value) is str and value.isascii():  # most keys and attributes
        return value
    try:
        return _stored(value, name, 0, kept)
    except plain.Refused as error:
        raise InvalidEffect(naming("{} holds {what}", name, what=str(error))) from None


def _stored(value: Any, name: str, depth: int, kept: list[datetime] | None) -> Any:
    if kept is not None and isinstance(value, datetime):
        # With a fixed offset, because Python never finds a zone's repeated hour equal to another.
        kept.append(datetime.fromisoformat(value.isoformat()))
        return kept[-1]
    value = plain.opened(value)
    kind = type(value)
    if kind is str:
        if not value.isascii() and value.encode(errors="replace").decode() != value:
            raise plain.Refused("text that is not valid Unicode")
        return value
    if kind is int or kind is Decimal:
        return number(value, name)
    if value is None or kind is bool:
        return value
    if kind is float:  # its shortest form, which reads back as the same float
        return number(Decimal(repr(value)), name)
    if kind is bytes:
        return Binary(value)
    if depth >= MAX_DEPTH:
        raise InvalidEffect(
            naming("{} is nested deeper than DynamoDB's {most} levels", name, most=MAX_DEPTH)
        )
    if kind is dict:
        pairs = plain.with_text_keys(value).items()
        return {attribute_name(key): _stored(item, name, depth + 1, kept) for key, item in pairs}
    members = [_stored(member, name, depth + 1, kept) for member in value]
    return members if kind is list else _as_set(members)


def _as_set(members: list[Any]) -> set[Any] | list[Any]:
    """DynamoDB has only non-empty sets of strings, of numbers or of bytes. Any other is a list."""
    if datetime in (kinds := set(map(type, members))):
        raise plain.Refused("a set of times, which cannot be compared whole: use contains()")
    if kinds not in ({str}, {Decimal}, {Binary}):
        return sorted(members, key=repr)  # in one order, so that equal sets are stored alike
    if len(unique := set(members)) < len(members):
        raise plain.Refused("a set with two members that would be stored alike")
    return unique


def attribute_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidEffect("attribute names and map keys must be non-empty strings")
    return name if type(name) is str and name.isascii() else str(stored(name, "name"))


def same(a: Any, b: Any) -> bool:
    """DynamoDB's equality, in which True is not 1."""
    if a is b:
        return True
    if type(a) is not type(b):
        return type(b) is datetime and eq(*times.aligned(a, b, strict=False))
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
        total = 0
        for name, member in value.items():  # most are plain text, which needs no call
            total += len(name) if type(name) is str and name.isascii() else size(name)
            total += len(member) if type(member) is str and member.isascii() else size(member)
        return total
    if isinstance(value, list | set | tuple):
        return sum(map(size, value))
    return 1
