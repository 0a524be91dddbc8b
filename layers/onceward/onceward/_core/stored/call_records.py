"""What is stored about `tx.call`: a record for each call, and a list of a message's calls.

A call's record is Powertools' ordinary claim-and-complete record. But a run that never reaches the
call would never look for that record. So a claim also lists the call in a record under the id of
the message's receipt. The commit cannot store the receipt without meeting that list, and a message
that makes no call pays nothing for it. The list is written with every claim, so its older entries
move to pages that are written only once.

Where each write is paid for, a message's first claim is stored as part of the list instead, and the
call gets its own record when its function ends. That record then overrides the claim.

To Powertools, and to releases that know no such list, the list looks like a lapsed claim. But while
it holds a claim it looks like one in progress, as earlier releases would take the call as not made.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from decimal import Decimal
from enum import StrEnum
from functools import partial

from onceward._concurrency import pauses
from onceward._concurrency.sharing import Shared
from onceward._core.stored import receipts
from onceward._core.stored.records import VERSION, Record, Records, Swap, version_of
from onceward.errors import OncewardError

MAX_CALLS = 1000
PAGE = 16  # entries, which keeps the list within one write unit
# Providers commonly keep an idempotency key for 24 hours. After that, a repeat is a new call.
KEY_SECONDS = 23 * 3600
# A claim on the list is written again with each call that overlaps it, so it must be small.
_MAX_LISTED_CLAIM = 1024  # characters
_TOKEN = 8  # characters in a page's id
LAPSED: Record = {"status": "INPROGRESS", "in_progress_expiration": Decimal(1)}
# A list can also be a fence. It then has the name of the latest message that was given up, and for
# each earlier one a hash of its name and a time. See fences.py.
GIVEN_UP, GIVEN_UP_EARLIER = "given_up", "given_up_earlier"


class CallState(StrEnum):
    MADE = "made"  # or may have been. If the call has no record, it was not made.
    UNDOING = "undoing"  # its undo has been claimed, so its result must not be used again
    UNDONE = "undone"  # by an undo or by an operator. The next call of its name gets a new key.
    KEPT = "kept"  # an operator has said that it stands, whatever later runs do


def prefix_of(receipt_id: str) -> str:
    return f"{receipt_id}#call"


def record_id(receipt_id: str, digest: str) -> str:
    """A call's digest is the hash that ends its record's id."""
    return f"{prefix_of(receipt_id)}#{digest}"


def undo_key(digest: str) -> list[str]:
    """An undo has a record like a call's. This is its key, where a call has its name."""
    return ["undo", digest]


def undo_digest(digest: str) -> str:
    """The digest of the record of this call's undo. It is the same under any prefix."""
    return receipts.receipt_id("any", undo_key(digest)).rpartition("#")[2]


def calls_in(stored: Record | None) -> dict[str, str]:
    """Each listed call's digest and state, given the record under a receipt's id."""
    if stored is None or "calls" not in stored or receipts.is_expired(stored):
        return {}
    return dict(stored["calls"])


def claim_in(listing: Record | None, id: str) -> Record | None:
    """The claim that the list holds in place of the record with this id."""
    claim = listing.get("claim") if listing else None
    return claim if claim and claim["id"] == id else None


def overrides(record: Record | None, claim: Record) -> bool:
    """Whether a call's own record says all that its claim on the list does."""
    same_try = record is not None and record.get("claimed_at") == claim["claimed_at"]
    return same_try or has_result(record)


def known_of(
    id: str, record: Record | None, listing: Record | None, ours: Container[str] = ()
) -> Record | None:
    """What is known of a call, given its record and the list. `ours` are our claims' revisions.

    A claim that is written as a record counts only once the list is written too, which takes the
    list's claim off. Until then it has made no call, and must not hide the claim that has.
    """
    claim = claim_in(listing, id)
    if claim is None or overrides(record, claim) or receipts.is_expired(claim):
        return record or claim
    if record is None or (is_running(claim) and claim["revision"] not in ours):
        return claim
    version = {name: record[name] for name in VERSION if name in record}  # for the next swap
    return {name: value for name, value in claim.items() if name not in VERSION} | version


def is_on_list(record: Record | None, listing: Record | None) -> bool:
    """Whether this is the list's own claim, so that nothing was found under its id."""
    return record is not None and version_of(claim_in(listing, record["id"])) == version_of(record)


def fits_on_list(claim: Record) -> bool:
    return len(str(claim)) <= _MAX_LISTED_CLAIM


def time_in(stored: Record | None, fingerprint: str) -> Decimal | None:
    """`tx.time` in milliseconds, if the record under a receipt's id has it for this message.

    Another message with the same key gets it only along with calls, whose arguments may hold it.
    """
    if stored is None or receipts.is_expired(stored):
        return None
    is_its_own = stored.get("calls") or stored.get("fingerprint") == fingerprint
    return stored.get("time") if is_its_own else None


def adding(
    receipt_id: str,
    stored: Record | None,
    calls: Mapping[str, str],
    at: Decimal,
    latest: Record,
    claim: Record | None,
) -> list[Swap]:
    """The writes, in order, that add these states to the list that was read as `stored`.

    The list comes last. It lasts as long as the `latest` record. `at` is `tx.time`, and `claim`
    is the one that the list is to hold.
    """
    earlier, swaps = calls_in(stored), []
    pages = stored.get("pages", "") if stored and earlier else ""
    if len(earlier) >= PAGE:
        # Its id is random, so an invocation that loses the race for the list overwrites nothing.
        pages += (token := secrets.token_hex(_TOKEN // 2))
        page = {"entries": earlier, "expiration": latest["expiration"]}
        swaps.append(replacing(record_id(receipt_id, f"page#{token}"), None, page))
        earlier = {}
    listing: Record = LAPSED | {
        "calls": earlier | {digest: str(state) for digest, state in calls.items()},
        "time": at,
        "expiration": max(latest["expiration"], (stored or {}).get("expiration", 0)),
    }
    if stored and not receipts.is_expired(stored):
        listing |= {name: stored[name] for name in (GIVEN_UP, GIVEN_UP_EARLIER) if name in stored}
    if claim:
        listing |= {"claim": claim, "in_progress_expiration": listing["expiration"] * 1000}
    return [*swaps, replacing(receipt_id, stored, listing | ({"pages": pages} if pages else {}))]


def pages_of(stored: Record | None) -> list[str]:
    """The ids of the list's older pages."""
    if stored is None or not calls_in(stored):
        return []
    pages = stored.get("pages", "")
    starts = range(0, len(pages), _TOKEN)
    return [record_id(stored["id"], f"page#{pages[at : at + _TOKEN]}") for at in starts]


def merged(pages: Iterable[Record | None], latest: Mapping[str, str]) -> dict[str, str]:
    """The whole list. A page can have expired, but only along with its calls' records."""
    older = {digest: state for page in pages if page for digest, state in page["entries"].items()}
    return older | dict(latest)


def has_result(record: Record | None) -> bool:
    """Format version 2 completed a record with `{"lost": why}` if it could not store the result."""
    return bool(
        record and receipts.is_completed(record) and not record["data"].startswith('{"lost"')
    )


def is_running(record: Record | None) -> bool:
    return receipts.is_live(record) and not receipts.is_completed(record)


def in_doubt_since(record: Record | None, sent: Decimal) -> Decimal:
    """When the call was first tried, in seconds, or now if it has no record.

    Format versions 1 and 2 did not store that, but it was after the message was `sent`.
    """
    if record is None:
        return Decimal(int(time.time()))
    earliest = min(sent / 1000, record.get("claimed_at", sent * 1000) / 1_000_000)
    return Decimal(int(record.get("since", earliest)))


def is_too_old(since: Decimal) -> bool:
    return time.time() - int(since) > KEY_SECONDS


def replacing(id: str, stored: Record | None, attributes: Record) -> Swap:
    """The random revision lets us tell our own write from another invocation's."""
    return Swap(id, stored, attributes | {"id": id, "revision": secrets.token_hex(8)})


def completed(claim: Record, attributes: Record) -> Record:
    """The record of a call that has its result, given Powertools' attributes for that."""
    gone = ("in_progress_expiration", "revision", "arguments")
    return {name: value for name, value in claim.items() if name not in gone} | attributes


def spoilt(record: Record) -> Record:
    """The record of a call that is undone.

    If a deployment is rolled back to a release that has no undos, that release would reuse the
    result. With this hash of its arguments, it fails instead.
    """
    return record | {"validation": "undone"}


class CallRecords:
    """Writes one invocation's claims and results. With `shared`, threads share the requests."""

    def __init__(self, records: Records, *, shared: bool) -> None:
        self._records = records
        self._claims = Shared(records.swap) if shared else None
        self._results = Shared(partial(_store_all, records)) if shared else None

    def claim(self, swaps: Sequence[Swap]) -> bool | OncewardError:
        """Write a call's record and then its list. False if another writer changed either.

        The call is made only after the last write, so a crash between them is safe.
        """
        return self._claims.submit(swaps) if self._claims else self._records.swap([swaps])[0]

    def store(self, completed: Record) -> bool:
        """If this fails the run goes on. A later receive would repeat the call under its key."""
        if self._results:
            return self._results.submit(completed)
        return _store_all(self._records, [completed])[0]

    def release(self, claim: Record, *, in_doubt: bool, on_list: bool = False) -> Record | None:
        """Let a call that has no result be tried again. Returns what its record then holds.

        If this fails, the claim lapses when its invocation ends.
        """
        swap = Swap(claim["id"], None if on_list else claim, claim | LAPSED if in_doubt else None)
        return swap.after if self._records.swap([[swap]])[0] is True else claim

    def withdraw(self, receipt_id: str, claim: Record) -> Swap | None:
        """Take off the list a claim that is overridden or made no call. Returns any write made.

        The list is read first, since a twin that finds the call running puts its fence there.
        """
        for _ in range(pauses.TRIES):
            stored = self._records.get([receipt_id]).records.get(receipt_id)
            if stored is None or not is_on_list(claim, stored):
                break
            rest = {name: value for name, value in stored.items() if name != "claim"}
            swap = replacing(receipt_id, stored, rest | LAPSED)
            if (end := self._records.swap([[swap]])[0]) is not False:
                return swap if end is True else None
        return None


def _store_all(records: Records, completed: list[Record]) -> list[bool]:
    errors = records.put({record["id"]: record for record in completed})()
    return [record["id"] not in errors for record in completed]
