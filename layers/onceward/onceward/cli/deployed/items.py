"""Reading many of our records in an idempotency table, whatever its layout."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any

from onceward._concurrency.resending import until_done
from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.api import wire
from onceward._stores.dynamodb.api.layout import RecordTable
from onceward.cli.common.output import CliError, progress

_SEGMENTS = 4
_MOST_KEYS = 100


def get_items(
    dynamodb: Any, table: RecordTable, ids: Iterable[str]
) -> dict[str, values.Attributes]:
    """The items that exist, by id. One that could not be read is an error, never "absent"."""
    layout = table.layout
    by_key = {tuple(layout.key(item_id).values()): item_id for item_id in ids}
    keys = [key_of(table, item_id) for item_id in by_key.values()]
    found: list[values.Attributes] = []

    def read(wanted: list[Any]) -> list[Any]:
        request = {table.name: {"Keys": wanted, "ConsistentRead": True}}
        reply = dynamodb.batch_get_item(RequestItems=request)
        found.extend(wire.from_wire(item) for each in reply["Responses"].values() for item in each)
        return [key for left in reply.get("UnprocessedKeys", {}).values() for key in left["Keys"]]

    for start in range(0, len(keys), _MOST_KEYS):
        # A throttled table may answer as little as one key each time.
        if until_done(read, keys[start : start + _MOST_KEYS], tries=_MOST_KEYS):
            raise CliError(f"table {table.name} keeps throttling reads")
    named = ((by_key[tuple(item[name] for name in layout.key_names)], item) for item in found)
    return {item_id: layout.record(item_id, item) for item_id, item in named}


def key_of(table: RecordTable, item_id: str) -> dict[str, Any]:
    return {name: wire.to_wire(part) for name, part in table.layout.key(item_id).items()}


def scan(
    dynamodb: Any,
    table: RecordTable,
    names: Sequence[str],
    visit: Callable[[values.Attributes], None],
    prefix: str = "",
    most_pages: int | None = None,
    having: str | None = None,
) -> bool:
    """Call `visit`, from several threads, with the named attributes of each of our records.

    `prefix` picks one kind by its id, and begins with "onceward:". Or `having` picks the records
    that have this one of the attributes.
    Returns False if it stopped because a segment has more than `most_pages` pages.
    """
    layout = table.layout
    wanted = dict.fromkeys([*layout.telling_names, *map(layout.name, names)])
    aliases = {f"#{index}": name for index, name in enumerate(wanted)}
    request: dict[str, Any] = {"ProjectionExpression": ",".join(aliases)}
    if prefix:
        request["FilterExpression"] = "begins_with(#0, :prefix)"  # the partition key
        request["ExpressionAttributeValues"] = {":prefix": wire.to_wire(prefix)}
    elif having:
        request["FilterExpression"] = f"attribute_exists(#{[*wanted].index(layout.name(having))})"
    stopped = Event()

    def segment(advance: Callable[[int], None], number: int) -> bool:
        pages = dynamodb.get_paginator("scan").paginate(
            TableName=table.name,
            ExpressionAttributeNames=aliases,
            ConsistentRead=True,
            Segment=number,
            TotalSegments=_SEGMENTS,
            **request,
        )
        for read, page in enumerate(pages, 1):
            for item in map(wire.from_wire, page["Items"]):
                if item_id := layout.id_of(item):
                    visit(layout.record(item_id, item))
            advance(page["ScannedCount"])
            if stopped.is_set() or (read == most_pages and "LastEvaluatedKey" in page):
                return False
        return True

    with progress(f"Scanning {table.name}") as advance, ThreadPoolExecutor(_SEGMENTS) as pool:
        try:
            return all(list(pool.map(partial(segment, advance), range(_SEGMENTS))))
        finally:
            stopped.set()
