"""Reading many items of an idempotency table."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any

from onceward._aws import pauses, sdk
from onceward._data import values
from onceward._dynamodb import wire
from onceward.cli.common.output import CliError, progress

_SEGMENTS = 4
_MOST_KEYS = 100


def get_items(dynamodb: Any, table: str, ids: Iterable[str]) -> dict[str, values.Attributes]:
    """The items that exist, by id. One that could not be read is an error, never "absent"."""
    keys = [{"id": {"S": item_id}} for item_id in dict.fromkeys(ids)]
    found: dict[str, values.Attributes] = {}
    for start in range(0, len(keys), _MOST_KEYS):
        wanted = {table: {"Keys": keys[start : start + _MOST_KEYS], "ConsistentRead": True}}
        stalls = 0
        while wanted:
            reply = dynamodb.batch_get_item(RequestItems=wanted)
            items = [item for items in reply["Responses"].values() for item in items]
            found |= {item["id"]["S"]: wire.from_wire(item) for item in items}
            if wanted := reply.get("UnprocessedKeys"):
                stalls = 1 if items else stalls + 1
                if stalls > _MOST_KEYS:
                    raise CliError(f"table {table} keeps throttling reads")
                sdk.pause(pauses.retry_pause(stalls, random.random()))
    return found


def scan(
    dynamodb: Any, table: str, names: Sequence[str], visit: Callable[[values.Attributes], None]
) -> None:
    """Call `visit`, from several threads, with the named attributes of every item."""
    aliases = {f"#{index}": name for index, name in enumerate(names)}
    stopped = Event()

    def segment(advance: Callable[[int], None], number: int) -> None:
        for page in dynamodb.get_paginator("scan").paginate(
            TableName=table,
            ProjectionExpression=",".join(aliases),
            ExpressionAttributeNames=aliases,
            ConsistentRead=True,
            Segment=number,
            TotalSegments=_SEGMENTS,
        ):
            if stopped.is_set():
                return
            for item in page["Items"]:
                visit(wire.from_wire(item))
            advance(len(page["Items"]))

    with progress(f"Scanning {table}") as advance, ThreadPoolExecutor(_SEGMENTS) as pool:
        try:
            list(pool.map(partial(segment, advance), range(_SEGMENTS)))
        finally:
            stopped.set()
