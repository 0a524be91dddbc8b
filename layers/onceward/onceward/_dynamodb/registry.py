"""Small JSON records that say how a consumer has been deployed. They never expire.

Only BatchGetItem and PutItem are used, as every consumer's role allows those.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from onceward._aws import sdk
from onceward._data.reasons import error_code
from onceward._dynamodb import wire
from onceward._dynamodb.cache import ItemCache
from onceward.errors import StoreError
from onceward.tables import Table

T = TypeVar("T")

CONSUMER_PREFIX = "onceward:consumer#"
QUEUE_PREFIX = "onceward:queue#"
_TRIES = 8


def update(table: Table, ids: Sequence[str], change: Callable[..., T]) -> T:
    """Call `change` with each record's list of entries, and store the lists that it altered.

    If another process stores one first, this starts again from what that process stored.
    """
    items = [table[one] for one in ids]
    for _ in range(_TRIES):
        cache = ItemCache()
        for error in cache.load(items).values():
            raise error
        stored = [cache.known[item] or {"id": item.key["id"]} for item in items]
        entries = [json.loads(one.get("entries", "[]")) for one in stored]
        result = change(*entries)
        if all(map(partial(_replace, table), stored, entries)):
            return result
    raise StoreError("other processes keep changing the consumer's record")


def _replace(table: Table, stored: dict[str, Any], entries: list[Any]) -> bool:
    """False if the record is no longer as it was read."""
    if entries == json.loads(stored.get("entries", "[]")):
        return True
    revision = stored.get("revision", 0)
    item = {"version": 2, **stored, "revision": revision + 1, "entries": json.dumps(entries)}
    put = partial(
        sdk.request,
        "dynamodb",
        "put_item",
        TableName=table.name,
        Item={name: wire.to_wire(value) for name, value in item.items()},
        ConditionExpression="attribute_not_exists(id) OR revision = :read",
        ExpressionAttributeValues={":read": wire.to_wire(revision)},
    )
    try:
        sdk.run(put)
    except Exception as error:
        if error_code(error) == "ConditionalCheckFailedException":
            return False
        raise StoreError(f"DynamoDB did not store it: {error_code(error)}") from error
    return True
