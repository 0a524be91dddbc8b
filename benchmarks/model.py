"""How long DynamoDB takes, what it charges and when it reports a conflict. No I/O."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Item = tuple[str, ...]  # table, partition key, and any sort key
Keys = dict[str, tuple[str, ...]]  # the names of each table's keys

TRANSACTION, QUERY = "TransactWriteItems", "Query"
SINGLE_WRITES = ("PutItem", "UpdateItem", "DeleteItem")
BATCHES = ("BatchGetItem", "BatchWriteItem")


def seconds(operation: str, items: int, per_item: float = 1.0) -> float:
    """The modelled time of one request. `per_item` scales the part that grows with its size."""
    if operation == TRANSACTION:
        return (23.6 + 0.34 * per_item * items) / 1000
    if operation in BATCHES or operation == QUERY:
        return (7.6 + 0.1 * per_item * items) / 1000
    return 7.55 / 1000


@dataclass(frozen=True)
class Demand:
    """What one request asks of DynamoDB. It pays the same whether or not it succeeds."""

    written: Sequence[Item] = ()
    read: Sequence[Item] = ()
    write_units: int = 0
    read_units: float = 0
    put: Sequence[Item] = ()  # those of the written that are written whole

    @property
    def size(self) -> int:
        return len(self.written) + len(self.read)


def demand(operation: str, request: Json, keys: Keys) -> Demand:
    if operation == TRANSACTION:
        actions = [body for action in request["TransactItems"] for body in action.values()]
        return _writes(actions, keys, units_per_kb=2)
    if operation in SINGLE_WRITES:
        return _writes([request], keys, units_per_kb=1)
    if operation == "BatchWriteItem":
        actions = [
            {"TableName": table, **body}
            for table, entries in request["RequestItems"].items()
            for entry in entries
            for body in entry.values()
        ]
        return _writes(actions, keys, units_per_kb=1)
    if operation == "GetItem":
        return _reads({request["TableName"]: request | {"Keys": [request["Key"]]}}, keys)
    if operation == "BatchGetItem":
        return _reads(request["RequestItems"], keys)
    if operation == QUERY:
        # These workloads' queries name only the partition, and find under 4 KB.
        (partition,) = request["ExpressionAttributeValues"].values()
        return Demand(read=[(request["TableName"], partition["S"])], read_units=1)
    return Demand()


def item_of(table: str, attributes: Json, keys: Keys) -> Item:
    return table, *(attributes[key]["S"] for key in keys[table])


def _writes(actions: list[Json], keys: Keys, units_per_kb: int) -> Demand:
    written, put, kilobytes = [], [], 0
    for action in actions:
        table, attributes = action["TableName"], action.get("Item") or action["Key"]
        written.append(item_of(table, attributes, keys))
        if "Item" in action:
            put.append(written[-1])
        # An update counts as 1 KB, which holds for every item that these workloads update.
        size = sum(len(name) + len(str(*value.values())) for name, value in attributes.items())
        kilobytes += math.ceil(size / 1024)
    return Demand(written, write_units=kilobytes * units_per_kb, put=put)


def _reads(tables: Json, keys: Keys) -> Demand:
    read = [item_of(name, key, keys) for name, table in tables.items() for key in table["Keys"]]
    units = sum(1 if tables[name].get("ConsistentRead") else 0.5 for name, *_ in read)
    return Demand(read=read, read_units=units)


class Holds:
    """The items that transactions in flight keep from other writers."""

    def __init__(self) -> None:
        self._until: dict[Item, float] = {}

    def contend(self, operation: str, items: Sequence[Item], now: float, due: float) -> list[bool]:
        """Say which of a request's items are held. A transaction takes the rest until it is due.

        It takes them even when it is about to be cancelled, as a two-phase commit prepares every
        item before it learns that one refused.
        """
        held = [self._until.get(item, 0) > now for item in items]
        if operation == TRANSACTION:
            free = (item for item, taken in zip(items, held, strict=True) if not taken)
            self._until.update(dict.fromkeys(free, due))
        return held


def conflict(operation: str, held: Sequence[bool]) -> Json:
    """DynamoDB's error for a write that met held items."""
    prefix, text = "com.amazonaws.dynamodb.v20120810#", "Transaction is ongoing for the item"
    if operation != TRANSACTION:
        return {"__type": prefix + "TransactionConflictException", "message": text}
    return {
        "__type": prefix + "TransactionCanceledException",
        "Message": "Transaction cancelled",
        "CancellationReasons": [
            {"Code": "TransactionConflict", "Message": text} if taken else {"Code": "None"}
            for taken in held
        ],
    }
