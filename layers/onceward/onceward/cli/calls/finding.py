"""Finds the lists of calls in a deployment's idempotency tables."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from onceward._stores.dynamodb.algebra.values import Attributes
from onceward._stores.dynamodb.api.layout import RecordTable, looks_like_id
from onceward.cli.common.output import CliError
from onceward.cli.deployed.deployment import Deployment
from onceward.cli.deployed.items import get_items, scan
from onceward.local import made_calls
from onceward.local.made_calls import MadeCall


class Found(NamedTuple):
    table: RecordTable
    stored: dict[str, Attributes]  # the items under the receipt ids
    calls: list[MadeCall]


def find(deployment: Deployment, receipt_ids: Sequence[str]) -> list[Found]:
    """The calls under these receipt ids. With none given, scan for all."""
    for key in receipt_ids:
        if not looks_like_id(key):
            raise CliError(
                f"{key!r} is not a receipt id, which ends in # and 32 hex digits. "
                "The log and `onceward calls list` give it"
            )
    found = []
    for table in deployment.stores():
        get = partial(get_items, deployment.dynamodb, table)
        stored = get(receipt_ids or _listing_ids(deployment.dynamodb, table))
        calls = [call for each in made_calls.read(stored, get).values() for call in each]
        found.append(Found(table, stored, calls))
    return found


def _listing_ids(dynamodb: Any, table: RecordTable) -> list[str]:
    ids = []

    def visit(item: Attributes) -> None:
        if made_calls.is_listing(item) and item["calls"] and looks_like_id(item["id"]):
            ids.append(item["id"])

    scan(dynamodb, table, ["calls"], visit, having="calls")
    return ids


def without_calls(found: Sequence[Found], receipt_ids: Sequence[str]) -> dict[str, str]:
    """Those of the receipt ids that have no calls, each with why."""
    called = {call.receipt for each in found for call in each.calls}
    committed = {
        key for each in found for key, item in each.stored.items() if "committed_at" in item
    }
    return {
        key: "it has committed, and nothing is left to settle"
        if key in committed
        else "no call is stored under it"
        for key in receipt_ids
        if key not in called
    }
