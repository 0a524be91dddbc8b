"""Small JSON records that say how consumers are deployed. They never expire."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from onceward._core.stored.records import Record, Records, Swap
from onceward.errors import StoreError

T = TypeVar("T")

CONSUMER_PREFIX = "onceward:consumer#"
QUEUE_PREFIX = "onceward:queue#"
_TRIES = 8


def function_of(context: Any) -> str:
    """The name of the Lambda function that is running. `process` may have been given no context."""
    return str(getattr(context, "function_name", os.environ.get("AWS_LAMBDA_FUNCTION_NAME", "")))


def entries_in(stored: Record | None) -> list[Any]:
    return list(json.loads((stored or {}).get("entries", "[]")))


def update(records: Records, ids: Sequence[str], change: Callable[..., T]) -> T:
    """Call `change` with each record's list of entries, and store the lists that it altered.

    If another process stores one first, this starts again from what that process stored.
    """
    try:
        for _ in range(_TRIES):
            found, error = records.get(ids)
            if error is not None:
                raise error
            entries = {id: entries_in(found[id]) for id in ids}
            result = change(*entries.values())
            if all(_replace(records, id, found[id], entries[id]) for id in ids):
                return result
        raise StoreError("other processes keep changing it")
    except StoreError as error:
        raise StoreError(f"the record of what is deployed is needed first: {error}") from error


def _replace(records: Records, id: str, stored: Record | None, entries: list[Any]) -> bool:
    """False if the record is no longer as it was read."""
    if entries == entries_in(stored):
        return True
    before = stored or {"id": id}
    revision = before.get("revision", Decimal(0)) + 1
    after = before | {"version": Decimal(3), "revision": revision, "entries": json.dumps(entries)}
    (end,) = records.swap([[Swap(id, stored, after)]])
    if isinstance(end, Exception):
        raise end
    return end
