"""Small JSON records that say how consumers are deployed and use tables. They never expire.

Only BatchGetItem and PutItem are used, as every consumer's role allows those.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar

from onceward._aws.error_codes import error_code
from onceward._concurrency import jobs
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.plans import Change, Guard, Write
from onceward._stores.dynamodb.api import layout, wire, writes
from onceward._stores.dynamodb.api.cache import Found, batch_get
from onceward._stores.dynamodb.api.faults import request_error
from onceward.errors import SetupError, StoreError

T = TypeVar("T")

CONSUMER_PREFIX = "onceward:consumer#"
QUEUE_PREFIX = "onceward:queue#"
_TRIES = 8


def function_of(context: Any) -> str:
    """The name of the Lambda function that is running. `process` may have been given no context."""
    return str(getattr(context, "function_name", os.environ.get("AWS_LAMBDA_FUNCTION_NAME", "")))


def update(table: Table, ids: Sequence[str], change: Callable[..., T]) -> T:
    """Call `change` with each record's list of entries, and store the lists that it altered.

    If another process stores one first, this starts again from what that process stored.
    """
    items, setting = [table[one] for one in ids], wire.layout_of(table)
    for _ in range(_TRIES):
        found = _read(items)
        pin = {layout.PINNED: setting.text} if setting.text else {}
        stored = [found[item] or item.key | pin for item in items]
        for one in stored:
            _check_layout(one.get(layout.PINNED, ""), setting.text)
        entries = [json.loads(one.get("entries", "[]")) for one in stored]
        result = change(*entries)
        if all(map(partial(_replace, table), stored, entries)):
            return result
    raise _unavailable("other processes keep changing it")


def _read(items: list[Item]) -> Found:
    try:
        found = jobs.run(partial(batch_get, items))
    except Exception as error:
        if error_code(error) != "ValidationException":
            raise _unavailable(error_code(error)) from error
        # A read holds nothing but keys, so only they or the table's encryption can make it
        # invalid. These are a process's first requests, so this is where a wrong key shows.
        expected = " and ".join(map(repr, wire.layout_of(items[0].table).key_names))
        raise _unavailable(
            f"{request_error(error)}. Unless the table's KMS key is at fault, its key is not "
            f"{expected}, of type string. Name its key in the variable {layout.VARIABLE}, with "
            "key_attr and sort_key_attr. See docs/migrating.md."
        ) from error
    if len(found) < len(items):
        raise _unavailable("Throttling")
    return found


def _unavailable(reason: str) -> StoreError:
    return StoreError(f"a record in the idempotency table is needed first: {reason}")


def _check_layout(before: str, now: str) -> None:
    """Every layout gives these records the same key, so they are found after any change."""
    if before != now:
        old, new = (repr(text) if text else "unset" for text in (before, now))
        raise SetupError(
            f"{layout.VARIABLE} was {old} and is now {new}, so a message that was handled before "
            "could be handled again. Set it back. See docs/migrating.md."
        )


def _replace(table: Table, stored: dict[str, Any], entries: list[Any]) -> bool:
    """False if the record is no longer as it was read."""
    if entries == json.loads(stored.get("entries", "[]")):
        return True
    read = stored.get("revision", Decimal(0))
    item = {**stored, "version": Decimal(3), "revision": read + 1, "entries": json.dumps(entries)}
    unchanged = Guard(equal={"revision": read}) if read else Guard(exists=False)
    change = Change(unchanged, Write(item, replaces=True))
    try:
        return writes.conditional(table[stored["id"]], change)
    except StoreError as error:
        raise _unavailable(str(error)) from error
