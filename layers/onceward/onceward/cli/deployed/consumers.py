"""What consumers have stored about themselves. Release 1 stored nothing, so it may be empty."""

from __future__ import annotations

import json
from typing import Any

from onceward._core.stored import registry
from onceward._stores.dynamodb.api.layout import RecordTable
from onceward.cli.deployed.deployment import Source
from onceward.cli.deployed.items import get_items


def entries_of(dynamodb: Any, table: RecordTable, ids: list[str]) -> list[Any]:
    items = get_items(dynamodb, table, ids)
    return [entry for key in ids if key in items for entry in json.loads(items[key]["entries"])]


def consumer_names(dynamodb: Any, source: Source) -> list[str]:
    """The names under which this queue's messages have had receipts, the latest last."""
    return entries_of(dynamodb, source.store, [registry.QUEUE_PREFIX + source.queue.arn])
