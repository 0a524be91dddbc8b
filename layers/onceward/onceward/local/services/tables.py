"""Puts items into the local tables and reads them back, without making a request."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from moto.dynamodb.exceptions import DynamodbException
from moto.dynamodb.responses import validate_put_has_empty_keys

from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward._stores.dynamodb.api import wire
from onceward.errors import InvalidEffect
from onceward.local.names import StackError
from onceward.local.protocol import Request
from onceward.local.services.moto_patches.dynamodb import backend, image, key_of
from onceward.local.template.blueprint import last_name

Snapshot = dict[str, dict[tuple[Any, ...], Attributes]]


@dataclass(frozen=True)
class Change:
    table: str
    key: tuple[Any, ...]
    before: Attributes | None
    after: Attributes | None


def named_items(request: Request) -> Iterator[tuple[str, Attributes]]:
    """The table and the key, or whole item, of each write in a DynamoDB request."""
    params = request.params
    if request.operation == "BatchWriteItem":
        actions = [
            {"TableName": table, **action}
            for table, writes in params.get("RequestItems", {}).items()
            for write in writes
            for action in write.values()
        ]
    elif request.operation == "TransactWriteItems":
        actions = [each for entry in params.get("TransactItems", ()) for each in entry.values()]
    else:
        actions = [params]
    for action in actions:
        if item := action.get("Key") or action.get("Item"):
            yield last_name(action.get("TableName", "")), item


def named_keys(request: Request) -> Iterator[str]:
    for name, item in named_items(request) if request.service == "dynamodb" else ():
        if table := backend().tables.get(name):
            parts = (value for key in table.table_key_attrs for value in item.get(key, {}).values())
            yield f"{name}[{', '.join(map(str, parts))}]"


def _to_wire(item: Attributes) -> Attributes:
    return {name: _raw(wire.to_wire(values.stored(value, name))) for name, value in item.items()}


def _raw(typed: dict[str, Any]) -> dict[str, Any]:
    """moto stores bytes as they are, and not as the Base64 text that travels."""
    ((kind, content),) = typed.items()
    if kind == "M":
        return {kind: {name: _raw(member) for name, member in content.items()}}
    if kind in ("L", "BS"):
        return {kind: list(map(_raw if kind == "L" else b64decode, content))}
    return {kind: b64decode(content)} if kind == "B" else typed


def attributes_of(item: object) -> Attributes:
    if (attributes := values.fields(item)) is None:
        raise StackError(f"an item is a mapping or a model, not a {type(item).__name__}")
    return dict(attributes)


def put(name: str, item: object) -> None:
    attributes = attributes_of(item)
    try:
        typed = _to_wire(attributes)
        validate_put_has_empty_keys(typed, backend().get_table(name))
        backend().put_item(name, typed)
    except (DynamodbException, InvalidEffect) as error:
        raise StackError(f"cannot seed {name}: {getattr(error, 'message', error)}") from error


def delete(name: str, key: Attributes) -> None:
    backend().delete_item(name, _to_wire(key))


def get(name: str, key: tuple[Any, ...]) -> Attributes | None:
    table = backend().get_table(name)
    if len(key) != len(table.table_key_attrs):
        raise StackError(f"an item of {name} is named by {' and '.join(table.table_key_attrs)}")
    item = table.get_item(
        *key_of(table, _to_wire(dict(zip(table.table_key_attrs, key, strict=True))))
    )
    return None if item is None else wire.from_wire(image(item))


def scan(name: str, prefix: str = "") -> dict[tuple[Any, ...], Attributes]:
    """Every item whose key begins with `prefix`, in the order of the keys."""
    table = backend().get_table(name)
    stored = (item for item in table.all_items() if str(item.hash_key.value).startswith(prefix))
    items = map(wire.from_wire, map(image, stored))
    found = {tuple(item[key] for key in table.table_key_attrs): item for item in items}
    return {key: found[key] for key in sorted(found, key=_sortable)}


def _sortable(key: tuple[Any, ...]) -> list[Any]:
    return [getattr(part, "value", part) for part in key]  # boto3's Binary has no order


def difference(
    before: Snapshot, after: Snapshot, same: Callable[[Any, Any], bool] = values.same
) -> list[Change]:
    return [
        Change(table, key, old, new)
        for table, items in after.items()
        for key in before[table] | items
        if not same(old := before[table].get(key), new := items.get(key))
    ]
