"""What a failing message leaves under the id of a receipt that it has not got.

A commit needs that item to be as its run saw it. So once we have written there, no transaction
that is still on its way can land. The item is a list of calls, most often an empty one. As such it
also keeps `tx.time`, which a redrive would otherwise change, and the fingerprint it is for.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from onceward._concurrency import jobs, resending
from onceward._core.stored import call_records, receipts
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward._stores.dynamodb.api import writes
from onceward._stores.dynamodb.api.cache import MAX_BATCH_GET, ItemCache

GIVEN_UP = "given_up"  # names the FIFO message that must not run again, with its queue


def put_up(fences: Mapping[Item, Attributes]) -> dict[str, Attributes]:
    """Returns what then stands under each id, which may be a receipt. Failed ids are left out."""
    standing: dict[str, Attributes] = {}

    def write(items: list[Item]) -> list[Item]:
        cache, puts = ItemCache(), {}
        cache.load(items)
        for item, stored in cache.known.items():
            standing[item.key["id"]] = wanted = _fenced(stored, fences[item])
            if wanted != stored:
                change = call_records.replacing(stored, wanted)
                puts[item] = partial(writes.conditional_job, item, change)
        ends = dict(zip(puts, jobs.parallel(list(puts.values())), strict=True))
        for item in (item for item in ends if ends[item] is not True):
            del standing[item.key["id"]]
        return [item for item in ends if ends[item] is False]  # another writer was first

    left = list(fences)
    while left and jobs.time_left() > 0:
        resending.until_done(write, left[:MAX_BATCH_GET])
        del left[:MAX_BATCH_GET]
    return standing


def _fenced(stored: Attributes | None, fence: Attributes) -> Attributes:
    # A receipt, another function's claim and an item that is not ours are all in the way already.
    if stored and (receipts.is_live(stored) or "status" not in stored):
        return stored
    if stored and "calls" in stored and not receipts.is_expired(stored):
        if not stored["calls"] and stored.get("fingerprint") != fence["fingerprint"]:
            return stored | fence  # the time that it keeps is that of another message
        return fence | stored | {name: fence[name] for name in fence.keys() & {GIVEN_UP}}
    return fence | {"calls": {}} | call_records.LAPSED
