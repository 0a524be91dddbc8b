"""Values to and from the typed JSON that DynamoDB's API speaks, such as {"N": "5"}."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from boto3.dynamodb.types import TypeDeserializer, TypeSerializer

from onceward._data.values import Attributes, number
from onceward.tables import Item

_serializer = TypeSerializer()
_deserializer = TypeDeserializer()


def to_wire(value: Any) -> Any:
    if type(value) is str:
        return {"S": value}
    if type(value) is Decimal:
        text = str(value)
        if len(text) > 38 or "E" in text:  # a sum may be out of range, or end in too many zeros
            text = str(number(value, "counter"))
        return {"N": text}
    return _serializer.serialize(value)


def from_wire(item: Mapping[str, Any]) -> Attributes:
    return {
        name: Decimal(value["N"]) if "N" in value else _deserializer.deserialize(value)
        for name, value in item.items()
    }


def key_of(item: Item) -> dict[str, Any]:
    return {name: to_wire(value) for name, value in item.key.items()}
