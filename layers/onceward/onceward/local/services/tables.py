"""moto's tables, with honest streams and writes whose cost does not grow with the table.

moto undoes a transaction from a copy of each table, taken once for each action, and streams every
step of a write, also of one that it then undoes. Here only the items that a request names are
remembered, and the stream gets their net change.
"""

from __future__ import annotations

import base64
import decimal
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from boto3.dynamodb.types import TypeDeserializer
from moto.dynamodb.exceptions import DynamodbException
from moto.dynamodb.models import dynamodb_backends
from moto.dynamodb.models.dynamo_type import DynamoType, Item
from moto.dynamodb.models.table import Table
from moto.dynamodb.models.utilities import dynamo_json_dump
from moto.dynamodb.responses import validate_put_has_empty_keys

from onceward._data import values
from onceward._dynamodb import wire
from onceward.errors import InvalidEffect
from onceward.local import faults
from onceward.local.names import ACCOUNT, REGION, StackError
from onceward.local.protocol import Request, Response
from onceward.local.template.blueprint import last_name

MAX_TRANSACTION_BYTES = 4 * 1024 * 1024

Attributes = dict[str, Any]
Snapshot = dict[str, dict[tuple[Any, ...], Attributes]]


@dataclass(frozen=True)
class Change:
    table: str
    key: tuple[Any, ...]
    before: Attributes | None
    after: Attributes | None


def backend() -> Any:
    return dynamodb_backends[ACCOUNT][REGION]


def without_copies() -> AbstractContextManager[object]:
    return patch.object(Table, "__deepcopy__", lambda table, memo: table, create=True)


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


def write(request: Request, send: Callable[[], Response]) -> Response:
    """Serve a write, all or nothing."""
    touched: dict[tuple[Any, Any, Any], Attributes | None] = {}
    for name, item in named_items(request):
        table = backend().tables.get(name)
        if table is not None and all(item.get(key) for key in table.table_key_attrs):
            address = (table, *_key(table, item))
            touched[address] = _image(table.get_item(*address[1:]))
    shards = {table: table.stream_shard for table, _, _ in touched}
    response = None
    try:
        for table in shards:
            table.stream_shard = None
        with _room():
            response = send()
        if request.operation == "TransactWriteItems" and len(request.body) > MAX_TRANSACTION_BYTES:
            items = (table.get_item(*key) for table, *key in touched)
            if sum(item.size() for item in items if item) > MAX_TRANSACTION_BYTES:
                message = "Transaction request cannot be larger than 4 MB"
                response = faults.error(request, "ValidationException", message=message)
        return response
    finally:
        for (table, *key), before in touched.items():
            old = None if before is None else Item(key[0], key[1], before)
            if response is None or response.status != 200:
                _restore(table, key[0], key[1], old)
            elif shards[table] and (after := _image(table.get_item(*key))) != before:
                shards[table].add(old, None if after is None else Item(key[0], key[1], after))
        for table, shard in shards.items():
            table.stream_shard = shard


@contextmanager
def _room() -> Iterator[None]:
    """moto adds at the thread's precision, and recurses for each clause of an update."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 10_000)
    try:
        with decimal.localcontext(prec=38):
            yield
    finally:
        sys.setrecursionlimit(limit)


def trim_stream(name: str, position: int) -> None:
    """Drop the records before this sequence number."""
    shard = backend().get_table(name).stream_shard
    if shard and position > shard.starting_sequence_number:
        del shard.items[: position - shard.starting_sequence_number]
        shard.starting_sequence_number = position


def _key(table: Any, item: Attributes) -> tuple[Any, Any]:
    sort = DynamoType(item[table.range_key_attr]) if table.range_key_attr else None
    return DynamoType(item[table.hash_key_attr]), sort


def _restore(table: Any, partition: Any, sort: Any, item: Item | None) -> None:
    if item is None:
        table.delete_item(partition, sort)
    elif sort is None:
        table.items[partition] = item
    else:
        table.items[partition][sort] = item


def _image(item: Any) -> Attributes | None:
    return None if item is None else dict(json.loads(dynamo_json_dump(item.attrs)))


class _Deserializer(TypeDeserializer):  # type: ignore[misc]
    def _deserialize_b(self, value: str) -> Any:
        return super()._deserialize_b(base64.b64decode(value))


def _plain(item: Any) -> Attributes:
    return {name: _Deserializer().deserialize(v) for name, v in (_image(item) or {}).items()}


def _to_wire(item: Attributes) -> Attributes:
    typed = {name: wire.to_wire(values.stored(value, name)) for name, value in item.items()}
    return dict(json.loads(json.dumps(typed, default=lambda raw: base64.b64encode(raw).decode())))


def put(name: str, item: Attributes) -> None:
    try:
        typed = _to_wire(item)
        validate_put_has_empty_keys(typed, backend().get_table(name))
        backend().put_item(name, typed)
    except (DynamodbException, InvalidEffect) as error:
        raise StackError(f"cannot seed {name}: {getattr(error, 'message', error)}") from error


def get(name: str, key: tuple[Any, ...]) -> Attributes | None:
    table = backend().get_table(name)
    if len(key) != len(table.table_key_attrs):
        raise StackError(f"an item of {name} is named by {' and '.join(table.table_key_attrs)}")
    item = table.get_item(
        *_key(table, _to_wire(dict(zip(table.table_key_attrs, key, strict=True))))
    )
    return None if item is None else _plain(item)


def scan(name: str, prefix: str = "") -> dict[tuple[Any, ...], Attributes]:
    """Every item whose key begins with `prefix`, in the order of the keys."""
    table = backend().get_table(name)
    items = (item for item in table.all_items() if str(item.hash_key.value).startswith(prefix))
    found = {tuple(item[key] for key in table.table_key_attrs): item for item in map(_plain, items)}
    return {key: found[key] for key in sorted(found, key=_sortable)}


def _sortable(key: tuple[Any, ...]) -> list[Any]:
    return [getattr(part, "value", part) for part in key]  # boto3's Binary has no order


def difference(before: Snapshot, after: Snapshot) -> list[Change]:
    return [
        Change(table, key, old, new)
        for table, items in after.items()
        for key in before[table] | items
        if not values.same(old := before[table].get(key), new := items.get(key))
    ]
