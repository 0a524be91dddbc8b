"""What is stored about `tx.call`: a record for each call, and a list of a message's calls.

A call's record is Powertools' ordinary claim-and-complete record. But a run that never reaches the
call would never look for that record. So a claim also lists the call in an item under the id of
the message's receipt. The commit cannot store the receipt without meeting that list, and a message
that makes no call pays nothing for it. The list is written with every claim, so its older entries
move to pages that are written only once.

To Powertools, and to releases that know no such list, the item looks like a claim that has lapsed.
"""

from __future__ import annotations

import json
import random
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from enum import StrEnum

from onceward._aws import sdk
from onceward._concurrency import jobs, pauses
from onceward._concurrency.sharing import Shared
from onceward._core.stored import receipts
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.plans import DELETE, Change, Plan, Write
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward._stores.dynamodb.api import commit, packing, writes
from onceward._stores.dynamodb.api.commit import Trouble
from onceward.errors import OncewardError

MAX_CALLS = 1000
PAGE = 16  # entries, which keeps the list within one write unit
# Providers commonly keep an idempotency key for 24 hours. After that, a repeat is a new call.
KEY_SECONDS = 23 * 3600
_TOKEN = 8  # characters in a page's id
LAPSED = {"status": "INPROGRESS", "in_progress_expiration": Decimal(1)}


class CallState(StrEnum):
    MADE = "made"  # or may have been. If the call has no record, it was not made.
    UNDOING = "undoing"  # its undo has been claimed, so its result must not be used again
    UNDONE = "undone"  # by an undo or by an operator. The next call of its name gets a new key.
    KEPT = "kept"  # an operator has said that it stands, whatever later runs do


def prefix_of(receipt_id: str) -> str:
    return f"{receipt_id}#call"


def record_item(receipt: Item, digest: str) -> Item:
    """A call's digest is the hash that ends its record's id."""
    return receipt.table[f"{prefix_of(receipt.key['id'])}#{digest}"]


def calls_in(stored: Attributes | None) -> dict[str, str]:
    """Each listed call's digest and state, given the item under a receipt's id."""
    if stored is None or "calls" not in stored or receipts.is_expired(stored):
        return {}
    return dict(stored["calls"])


def time_in(stored: Attributes | None, fingerprint: str) -> Decimal | None:
    """`tx.time` in milliseconds, if the item under a receipt's id has it for this message.

    Another message with the same key gets it only along with calls, whose arguments may hold it.
    """
    if stored is None or receipts.is_expired(stored):
        return None
    is_its_own = stored.get("calls") or stored.get("fingerprint") == fingerprint
    return stored.get("time") if is_its_own else None


def listing(
    stored: Attributes | None,
    calls: Mapping[str, str],
    at: Decimal,
    latest: Attributes,
    pages: str = "",
) -> Change:
    """Replaces the list that was read as `stored`. It lasts as long as the `latest` record.

    `at` is `tx.time`, in milliseconds.
    """
    expiration = max(latest["expiration"], (stored or {}).get("expiration", 0))
    item = {"calls": {digest: str(state) for digest, state in calls.items()}, "time": at}
    item |= {"pages": pages} if pages else {}
    return replacing(stored, item | LAPSED | {"expiration": expiration})


def adding(
    receipt: Item,
    stored: Attributes | None,
    calls: Mapping[str, str],
    at: Decimal,
    latest: Attributes,
) -> dict[Item, Change]:
    """The writes, in order, that add these states to the list that was read as `stored`."""
    earlier, changes = calls_in(stored), {}
    pages = stored.get("pages", "") if stored and earlier else ""
    if len(earlier) >= PAGE:
        # Its id is random, so an invocation that loses the race for the list overwrites nothing.
        pages += (token := secrets.token_hex(_TOKEN // 2))
        page = {"entries": earlier, "expiration": latest["expiration"]}
        changes[record_item(receipt, f"page#{token}")], earlier = replacing(None, page), {}
    return changes | {receipt: listing(stored, earlier | dict(calls), at, latest, pages)}


def pages_of(receipt: Item, stored: Attributes | None) -> list[Item]:
    pages = stored.get("pages", "") if stored and calls_in(stored) else ""
    starts = range(0, len(pages), _TOKEN)
    return [record_item(receipt, f"page#{pages[at : at + _TOKEN]}") for at in starts]


def merged(pages: Iterable[Attributes | None], latest: Mapping[str, str]) -> dict[str, str]:
    """The whole list. A page can have expired, but only along with its calls' records."""
    older = {digest: state for page in pages if page for digest, state in page["entries"].items()}
    return older | dict(latest)


def has_result(record: Attributes | None) -> bool:
    """Format version 2 also completed the record of a call whose result could not be stored."""
    return bool(
        record and receipts.is_completed(record) and "lost" not in json.loads(record["data"])
    )


def is_running(record: Attributes | None) -> bool:
    return receipts.is_live(record) and not receipts.is_completed(record)


def in_doubt_since(record: Attributes | None, sent: Decimal) -> Decimal:
    """When the call was first tried, in seconds, or now if it has no record.

    Format versions 1 and 2 did not store that, but it was after the message was `sent`.
    """
    if record is None:
        return Decimal(int(time.time()))
    earliest = min(sent / 1000, record.get("claimed_at", sent * 1000) / 1_000_000)
    return Decimal(int(record.get("since", earliest)))


def is_too_old(since: Decimal) -> bool:
    return time.time() - int(since) > KEY_SECONDS


def replacing(stored: Attributes | None, attributes: Attributes) -> Change:
    """The random revision lets us tell our own write from another invocation's."""
    revised = attributes | {"revision": secrets.token_hex(8)}
    return Change(receipts.unchanged(stored), Write(revised, replaces=True))


def spoilt(record: Attributes) -> Attributes:
    """The record of a call that is undone.

    After a rollback, code that knows of no undo would reuse its result. This makes it fail instead.
    """
    return record | {"validation": "undone"}


def release(item: Item, claim: Attributes, *, in_doubt: bool) -> Attributes | None:
    """Let a call that has no result be tried again. Returns what its record then holds."""
    write = Write(claim | LAPSED, replaces=True) if in_doubt else DELETE
    with suppress(OncewardError):  # the claim then lapses when its invocation ends
        if writes.conditional(item, Change(receipts.unchanged(claim), write)):
            return write.apply(None, item.key)
    return claim


class CallRecords:
    """Writes one invocation's claims and results. With `shared`, threads share the requests."""

    def __init__(self, *, shared: bool) -> None:
        self._claims = Shared(_claim_all) if shared else None
        self._results = Shared(_store_all) if shared else None

    def claim(self, plan: Plan) -> bool:
        """Write a call's record and then its list. False if another writer changed either."""
        end = self._claims.submit(plan) if self._claims else _claim_all([plan])[0]
        if isinstance(end, OncewardError):
            raise end
        return end

    def store(self, item: Item, completed: Attributes) -> None:
        """If this fails the run goes on. A later receive would repeat the call under its key."""
        if self._results:
            self._results.submit((item, completed))
        else:
            _store_all([(item, completed)])


def _store_all(records: list[writes.Record]) -> list[bool]:
    return [writes.write_all(records)] * len(records)


def _claim_all(plans: list[Plan]) -> list[bool | OncewardError]:
    if len(plans) == 1:
        # Single writes are quicker than a transaction. The call is made only after the last, so a
        # crash between them is safe.
        return [all(writes.conditional(*pair) for pair in plans[0].changes.items())]
    ends: dict[int, bool | OncewardError] = {}
    for tries in range(1, 2 * sdk.TRIES + 1):
        left = [packing.Member(n, plan) for n, plan in enumerate(plans) if n not in ends]
        troubled = False
        for pack, answer in commit.commit(packing.lanes(packing.related_sets(left))):
            last = tries == 2 * sdk.TRIES or jobs.time_left() <= 0
            troubled |= bool(answer.setbacks)
            for member in pack.members:
                if (end := _end_of(member.plan, answer, last)) is not None:
                    ends[member.owner] = end
        if len(ends) == len(plans):
            break
        if troubled:
            jobs.pause(pauses.retry_pause(tries, random.random()))
    return [ends.get(index, False) for index in range(len(plans))]


def _end_of(plan: Plan, answer: commit.Answer, last: bool) -> bool | OncewardError | None:
    """None if the claim should be sent again."""
    if answer.committed:
        return True
    for item, change in plan.changes.items():
        if item in answer.found:
            return writes.is_done(item, change, answer.found[item])
    for setback in answer.setbacks:
        ours = setback.item is None or setback.item in plan.changes
        if ours and (last or setback.trouble is Trouble.REFUSAL):
            return setback.error
    return None
