"""Values to and from the typed JSON that DynamoDB's API speaks, such as {"N": "5"}."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from decimal import Context, Decimal
from typing import Any

from boto3.dynamodb.types import Binary, TypeSerializer

from onceward._data.values import Attributes, number
from onceward.tables import Item

_serializer = TypeSerializer()
_DIGITS = Context(prec=38)


def to_wire(value: Any) -> Any:
    if type(value) is str:
        return {"S": value}
    if type(value) is Decimal:
        text = str(value)
        if len(text) > 38 or "E" in text:  # a sum may be out of range, or end in too many zeros
            text = str(number(value, "counter"))
        return {"N": text}
    # boto3 refuses some numbers that DynamoDB holds, so it is given none at any depth.
    if type(value) is dict:
        return {"M": {name: to_wire(member) for name, member in value.items()}}
    if type(value) is list:
        return {"L": list(map(to_wire, value))}
    if type(value) is set and type(next(iter(value), None)) is Decimal:
        return {"NS": [to_wire(member)["N"] for member in value]}
    return _serializer.serialize(value)


def from_wire(item: Mapping[str, Any]) -> Attributes:
    return {name: _value(typed) for name, typed in item.items()}


def _value(typed: Mapping[str, Any]) -> Any:
    ((kind, content),) = typed.items()
    return _READERS[kind](content)


def _number(text: str) -> Decimal:
    """1e45 comes back written out in full, with more digits than boto3 would accept again."""
    exact = Decimal(text)
    return short if len(text) > 38 and (short := _DIGITS.plus(exact)) == exact else exact


_READERS: dict[str, Callable[[Any], Any]] = {
    "S": str,
    "N": _number,
    "B": Binary,
    "BOOL": bool,
    "NULL": lambda _: None,
    "M": from_wire,
    "L": lambda members: list(map(_value, members)),
    "SS": set,
    "NS": lambda members: set(map(_number, members)),
    "BS": lambda members: set(map(Binary, members)),
}


def key_of(item: Item) -> dict[str, Any]:
    return {name: to_wire(value) for name, value in item.key.items()}
