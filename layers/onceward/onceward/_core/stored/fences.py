"""What a failing message leaves under the id of a receipt that it has not got.

A commit needs that record to be as its run saw it. So once we have written there, no transaction
that is still on its way can land. The record is a list of calls, most often an empty one. As such
it also keeps `tx.time`, which a redrive would otherwise change, and the fingerprint it is for.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onceward._concurrency import jobs, resending
from onceward._core.stored import call_records, receipts
from onceward._core.stored.records import Record, Records

# Names each message that must not run again, with its queue, one to a line. Messages with one key
# share a fence. A name matters only until the invocations that were running when it was written
# have ended, so the latest ones are enough.
GIVEN_UP, _MAX_NAMES = "given_up", 100
_AT_ONCE = 100  # so that some are written even if there is no time to read them all


def put_up(records: Records, fences: Mapping[str, Record]) -> dict[str, Record]:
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


def names_in(record: Record | None) -> list[str]:
    return str(record[GIVEN_UP]).split("\n") if record and GIVEN_UP in record else []


def naming(earlier: Record | None, names: Iterable[str]) -> Record:
    """The attribute that holds these names as well as those of the earlier record, if any."""
    kept = list(dict.fromkeys([*names_in(earlier), *names]))[-_MAX_NAMES:]
    return {GIVEN_UP: "\n".join(kept)} if kept else {}


def _fenced(stored: Record | None, fence: Record) -> Record:
    # A receipt, another function's claim and an item that is not ours are all in the way already.
    if stored and (receipts.is_live(stored) or "status" not in stored):
        return stored
    names = naming(stored, names_in(fence))
    if stored and "calls" in stored and not receipts.is_expired(stored):
        if not stored["calls"] and stored.get("fingerprint") != fence["fingerprint"]:
            return stored | fence | names  # the time that it keeps is that of another message
        return fence | stored | names
    return fence | {"calls": {}} | call_records.LAPSED
