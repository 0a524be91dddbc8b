"""Writes outside a transaction, for our own records in the idempotency table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from botocore.exceptions import ClientError

from onceward._aws import sdk
from onceward._aws.error_codes import error_code
from onceward._concurrency import jobs, resending
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.plans import Change
from onceward._stores.dynamodb.algebra.values import Attributes, same
from onceward._stores.dynamodb.api import actions, wire
from onceward._stores.dynamodb.api.faults import request_error

MAX_BATCH_WRITE = 25

# An item with all that it should hold, its key included, or with None to delete it.
Record = tuple[Item, Attributes | None]


def conditional(item: Item, change: Change) -> bool:
    """Put or delete one item if the guard holds. False if another writer got there first."""
    try:
        return jobs.run(partial(conditional_job, item, change))
    except Exception as error:
        raise request_error(error) from error


def conditional_job(item: Item, change: Change) -> bool:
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


def batches(records: Sequence[Record]) -> list[Callable[[], bool]]:
    """Jobs for `jobs.parallel` that write records of one table. Each says if all were written."""
    latest = list(dict(records).items())  # DynamoDB refuses a batch that names an item twice
    starts = range(0, len(latest), MAX_BATCH_WRITE)
    return [partial(_batch_write, latest[start : start + MAX_BATCH_WRITE]) for start in starts]


def write_all(records: Sequence[Record]) -> bool:
    return all(end is True for end in jobs.parallel(batches(records)))


def _batch_write(records: Sequence[Record]) -> bool:
    table = records[0][0].table.name

    def send(entries: list[Any]) -> list[Any]:
        response = sdk.request("dynamodb", "batch_write_item", RequestItems={table: entries})
        return list(response.get("UnprocessedItems", {}).get(table, ()))

    return not resending.until_done(send, (_entry(*record) for record in records))


def _entry(item: Item, attributes: Attributes | None) -> dict[str, Any]:
    if attributes is None:
        return {"DeleteRequest": {"Key": wire.key_of(item)}}
    return {"PutRequest": {"Item": wire.whole(item, attributes)}}
