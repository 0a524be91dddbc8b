"""Writes outside a transaction, for our own records. Call these from a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from botocore.exceptions import ClientError

from onceward._aws import sdk
from onceward._aws.error_codes import error_code
from onceward._concurrency import resending
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.plans import Change
from onceward._stores.dynamodb.algebra.values import Attributes, same
from onceward._stores.dynamodb.api import actions, wire

MAX_BATCH = 25


def conditional(item: Item, change: Change) -> bool:
    """Put or delete one item if the guard holds. False if another writer got there first."""
    ((kind, parameters),) = actions.action(item, change).items()
    try:
        sdk.request("dynamodb", f"{kind.lower()}_item", **parameters)
    except ClientError as error:
        if error_code(error) == "ConditionalCheckFailedException":
            return is_done(item, change, wire.found(item, error.response.get("Item")))
        if error_code(error) == "TransactionConflictException":
            return False
        raise
    return True


def is_done(item: Item, change: Change, found: Attributes | None) -> bool:
    """When a reply is lost, the repeated request fails its guard on our own first write."""
    assert change.write is not None
    return same(found, change.write.apply(None, item.key))


def batch(records: Sequence[tuple[Item, Attributes | None]]) -> bool:
    """Put these items of one table, and delete those that have None. False if any was left out."""
    table = records[0][0].table.name

    def send(entries: list[Any]) -> list[Any]:
        response = sdk.request("dynamodb", "batch_write_item", RequestItems={table: entries})
        return list(response.get("UnprocessedItems", {}).get(table, ()))

    return not resending.until_done(send, (_entry(*record) for record in records))


def _entry(item: Item, attributes: Attributes | None) -> dict[str, Any]:
    if attributes is None:
        return {"DeleteRequest": {"Key": wire.key_of(item)}}
    return {"PutRequest": {"Item": wire.whole(item, attributes)}}
