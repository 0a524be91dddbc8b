"""Reading many items of an idempotency table."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any

from onceward._aws.resending import until_done
from onceward._data import values
from onceward._dynamodb import wire
from onceward.cli.common.output import CliError, progress

_SEGMENTS = 4
_MOST_KEYS = 100


def get_items(dynamodb: Any, table: str, ids: Iterable[str]) -> dict[str, values.Attributes]:
    """The items that exist, by id. One that could not be read is an error, never "absent"."""
    keys = [{"id": wire.to_wire(item_id)} for item_id in dict.fromkeys(ids)]
    found: list[values.Attributes] = []

    def read(wanted: list[Any]) -> list[Any]:
        request = {table: {"Keys": wanted, "ConsistentRead": True}}
        reply = dynamodb.batch_get_item(RequestItems=request)
        found.extend(wire.from_wire(item) for each in reply["Responses"].values() for item in each)
        return [key for left in reply.get("UnprocessedKeys", {}).values() for key in left["Keys"]]

    for start in range(0, len(keys), _MOST_KEYS):
        # A throttled table may answer as little as one key each time.
        if until_done(read, keys[start : start + _MOST_KEYS], tries=_MOST_KEYS):
            raise CliError(f"table {table} keeps throttling reads")
    return {item["id"]: item for item in found}


def scan(
    dynamodb: Any,
    table: str,
    names: Sequence[str],
    visit: Callable[[values.Attributes], None],
    prefix: str = "",
    most_pages: int | None = None,
) -> bool:
    """Call `visit`, from several threads, with the named attributes of items with this id prefix.

    Returns False if it stopped because a segment has more than `most_pages` pages.
    """
    aliases = {f"#{index}": name for index, name in enumerate(names)}
    request: dict[str, Any] = {"ProjectionExpression": ",".join(aliases)}
    if prefix:
        request["FilterExpression"] = "begins_with(id, :prefix)"
        request["ExpressionAttributeValues"] = {":prefix": wire.to_wire(prefix)}
    stopped = Event()

    def segment(advance: Callable[[int], None], number: int) -> bool:
        pages = dynamodb.get_paginator("scan").paginate(
            TableName=table,
            ExpressionAttributeNames=aliases,
            ConsistentRead=True,
            Segment=number,
            TotalSegments=_SEGMENTS,
            **request,
        )
        for read, page in enumerate(pages, 1):
            for item in page["Items"]:
                visit(wire.from_wire(item))
            advance(page["ScannedCount"])
            if stopped.is_set() or (read == most_pages and "LastEvaluatedKey" in page):
                return False
        return True

    with progress(f"Scanning {table}") as advance, ThreadPoolExecutor(_SEGMENTS) as pool:
        try:
            return all(list(pool.map(partial(segment, advance), range(_SEGMENTS))))
        finally:
            stopped.set()
