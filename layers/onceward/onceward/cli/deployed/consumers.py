"""What consumers have stored about themselves. One that has not run yet has stored nothing."""

from __future__ import annotations

from typing import Any

from onceward._core.stored import registry
from onceward._core.stored.records import Records
from onceward.cli.deployed.deployment import SourceQueue
from onceward.local.records import existing


def entries_of(records: Records, ids: list[str]) -> list[Any]:
    found = existing(records, ids)
    return [entry for id in ids for entry in registry.entries_in(found.get(id))]


def consumer_names(source: SourceQueue) -> list[str]:
    """The names under which this queue's messages have had receipts, the latest last."""
    return entries_of(source.records, [registry.QUEUE_PREFIX + source.queue.arn])
