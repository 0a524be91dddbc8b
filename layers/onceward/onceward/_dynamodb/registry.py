"""Small JSON records that say how a consumer has been deployed. They never expire.

Only BatchGetItem and PutItem are used, as every consumer's role allows those.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from onceward._aws import sdk
from onceward._data.error_codes import error_code
from onceward._data.items import Table
from onceward._dynamodb import layout, wire
from onceward._dynamodb.cache import ItemCache
from onceward.errors import SetupError, StoreError

T = TypeVar("T")

CONSUMER_PREFIX = "onceward:consumer#"
QUEUE_PREFIX = "onceward:queue#"
_TRIES = 8
# A read holds nothing but keys, so only they or the table's encryption can make it invalid.
_ABOUT_THE_KEY = re.compile(r"DynamoDB refused it(?!.*KMS)")


def update(table: Table, ids: Sequence[str], change: Callable[..., T]) -> T:
    """Call `change` with each record's list of entries, and store the lists that it altered.

    If another process stores one first, this starts again from what that process stored.
    """
    items, setting = [table[one] for one in ids], wire.layout_of(table)
    for _ in range(_TRIES):
        cache = ItemCache()
        for error in cache.load(items).values():
            # These are a process's first requests, so this is where a wrong key shows.
            raise _wrong_key(table) if _ABOUT_THE_KEY.match(str(error)) else error
        pin = {layout.PINNED: setting.text} if setting.text else {}
        stored = [cache.known[item] or item.key | pin for item in items]
        for one in stored:
            _check_layout(one.get(layout.PINNED, ""), setting.text)
        entries = [json.loads(one.get("entries", "[]")) for one in stored]
        result = change(*entries)
        if all(map(partial(_replace, table), stored, entries)):
            return result
    raise StoreError("other processes keep changing the consumer's record")


def _wrong_key(table: Table) -> SetupError:
    expected = " and ".join(map(repr, wire.layout_of(table).key_names))
    return SetupError(
        f"the key of table {table.name} is not {expected}, of type string. Name its key in the "
        f"variable {layout.VARIABLE}, with key_attr and sort_key_attr. See docs/migrating.md."
    )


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
    revision = stored.get("revision", 0)
    item = {"version": 2, **stored, "revision": revision + 1, "entries": json.dumps(entries)}
    setting = wire.layout_of(table)
    put = partial(
        sdk.request,
        "dynamodb",
        "put_item",
        TableName=table.name,
        Item=wire.whole(table[stored["id"]], item),
        ConditionExpression="attribute_not_exists(#id) OR #revision = :read",
        ExpressionAttributeNames={f"#{name}": setting.name(name) for name in ("id", "revision")},
        ExpressionAttributeValues={":read": wire.to_wire(revision)},
    )
    try:
        sdk.run(put)
    except Exception as error:
        if error_code(error) == "ConditionalCheckFailedException":
            return False
        raise StoreError(f"DynamoDB did not store it: {error_code(error)}") from error
    return True
