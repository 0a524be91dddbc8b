"""What a failing message leaves under the id of a receipt that it has not got.

A commit needs that record to be as its run saw it. So once we have written there, no transaction
that is still on its way can land. The record is a list of calls, most often an empty one. As such
it also keeps `tx.time`, which a redrive would otherwise change, and the fingerprint it is for.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from onceward._concurrency import jobs, resending
from onceward._core.stored import call_records, receipts
from onceward._core.stored.call_records import GIVEN_UP, GIVEN_UP_EARLIER
from onceward._core.stored.records import Record, Records

# A name matters only to the invocations that were running when it was written, as later ones read
# the message's verdict. So a fence keeps only the latest names.
_MAX_EARLIER = 100
_CLOCKS_DIFFER = 5  # seconds, at most
_AT_ONCE = 100  # so that some are written even if there is no time to read them all


class Fence(NamedTuple):
    attributes: Record
    # The messages that must not run again, by their names. Those with one key share a fence.
    given_up: Sequence[str]


def put_up(records: Records, fences: Mapping[str, Fence]) -> dict[str, Record]:
    """Returns what then stands under each id, which may be a receipt. Failed ids are left out."""
    standing: dict[str, Record] = {}

    def write(ids: list[str]) -> list[str]:
        swaps = []
        for id, stored in records.get(ids).records.items():
            standing[id] = wanted = _fenced(stored, fences[id])
            if wanted != stored:
                swaps.append(call_records.replacing(id, stored, wanted))
        ends = list(zip(swaps, records.swap([[swap] for swap in swaps]), strict=True))
        for swap, end in ends:
            if end is not True:
                del standing[swap.id]
        return [swap.id for swap, end in ends if end is False]  # another writer was first

    left = list(fences)
    while left and jobs.time_left() > 0:
        resending.until_done(write, left[:_AT_ONCE])
        del left[:_AT_ONCE]
    return standing


def bars(stored: Record, name: str) -> bool:
    return name == stored.get(GIVEN_UP) or _digest(name) in stored.get(GIVEN_UP_EARLIER, ())


def may_have_dropped(stored: Record, *, since: float) -> bool:
    """Whether it may lack the name of a message that was given up since then."""
    times = stored.get(GIVEN_UP_EARLIER, {}).values()
    return len(times) >= _MAX_EARLIER and min(times) >= since - _CLOCKS_DIFFER


def _fenced(stored: Record | None, fence: Fence) -> Record:
    # A receipt, another function's claim and an item that is not ours are all in the way already.
    if stored and (receipts.is_live(stored) or "status" not in stored):
        return stored
    if not stored or "calls" not in stored or receipts.is_expired(stored):
        record: Record = fence.attributes | {"calls": {}} | call_records.LAPSED
    elif not stored["calls"] and stored.get("fingerprint") != fence.attributes["fingerprint"]:
        record = stored | fence.attributes  # the time that it keeps is that of another message
    else:
        record = fence.attributes | stored
    return record | _naming(record, [n for n in fence.given_up if n != record.get(GIVEN_UP)])


def _naming(record: Record, names: Sequence[str]) -> Record:
    """The attributes that add these names to the record's own."""
    if not names:
        return {}
    *earlier, latest = [record[GIVEN_UP], *names] if GIVEN_UP in record else names
    if not earlier:
        return {GIVEN_UP: latest}
    now = Decimal(int(time.time()))
    times = record.get(GIVEN_UP_EARLIER, {}) | dict.fromkeys(map(_digest, earlier), now)
    kept = sorted(times.items(), key=lambda entry: entry[1])[-_MAX_EARLIER:]
    return {GIVEN_UP: latest, GIVEN_UP_EARLIER: dict(kept)}


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]
