"""The calls that a message has made without committing, and an operator's decisions about them.

No consumer imports this. The `dlq` commands and the test kit do.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onceward._data.plans import Change
from onceward._data.values import Attributes
from onceward._dynamodb import call_records, receipts, wire, writes
from onceward._dynamodb.call_records import CallState
from onceward._dynamodb.layout import Store

DECISIONS = (CallState.KEPT, CallState.UNDONE)
EVERY_CALL = ""  # stands for a name in a decision about all the calls that are not named

Items = Mapping[str, Attributes]  # by id


class Unsettled(Exception):
    """The message must stay in the dead-letter queue. The text says why."""


@dataclass(frozen=True)
class MadeCall:
    name: str
    provider_key: str
    state: str  # made, undoing, undone or kept
    has_result: bool  # without one, the call may or may not have reached the provider
    receipt: str
    digest: str = field(repr=False)
    time: float = field(repr=False)
    running: bool = field(repr=False)
    expired: bool = field(repr=False)

    @property
    def stands(self) -> bool:
        return self.state != CallState.UNDONE


def is_listing(stored: Attributes | None) -> bool:
    """Whether the item under a receipt's id is only the list of a message's calls."""
    return stored is not None and "calls" in stored and not receipts.is_completed(stored)


def read(stored: Items, get: Callable[[list[str]], Items]) -> dict[str, list[MadeCall]]:
    """The calls listed under each of these receipt ids, oldest first. `get` reads items by id."""
    listings = {key: item["calls"] for key, item in stored.items() if is_listing(item)}
    places = {(key, digest): _ids(key, digest) for key in listings for digest in listings[key]}
    records = get([one for pair in places.values() for one in pair]) if places else {}
    calls: dict[str, list[MadeCall]] = {key: [] for key in listings}
    for (key, digest), (own, undo) in places.items():
        if record := records.get(own):  # a call that raised has no record, and was not made
            state = listings[key][digest]
            if receipts.is_completed(records.get(undo)):
                state = CallState.UNDONE.value  # the list only says so after the next claim
            call = MadeCall(
                record["name"],
                record["key"],
                state,
                receipts.is_completed(record),
                key,
                digest,
                time=float(record["claimed_at"]) / 1e6,
                running=_is_running(record) or _is_running(records.get(undo)),
                expired=receipts.is_expired(record),
            )
            calls[key].append(call)
    return {key: sorted(each, key=lambda call: call.time) for key, each in calls.items()}


def _ids(receipt: str, digest: str) -> tuple[str, str]:
    """The ids of a call's record and of its undo's."""
    prefix = call_records.prefix_of(receipt)
    return f"{prefix}#{digest}", receipts.receipt_id(prefix, ["undo", digest])


def _is_running(record: Attributes | None) -> bool:
    return receipts.is_live(record) and not receipts.is_completed(record)


def keyed_on(message_id: str, records: int, ids: Iterable[str]) -> set[str]:
    """Those of the receipt ids whose key is `message_id()`, for a message with so many records."""
    ids = set(ids)
    keys = [message_id, *(f"{message_id}#{n}" for n in range(1, records))]
    prefixes = {one.rpartition("#")[0] for one in ids}
    return ids & {receipts.receipt_id(prefix, key) for prefix in prefixes for key in keys}


def prefixes_by_message_id(readers: Iterable[Mapping[str, Any]]) -> set[str]:
    """The prefixes of receipts whose key holds the SQS id, given a consumer's stored entries."""
    latest = (schemes[-1] for reader in readers for schemes in reader["schemes"].values())
    return {one["prefix"] for one in latest if re.search(r"\bmessage_id\s*\(", one["key"])}


def decide(
    calls: Sequence[MadeCall], decisions: Mapping[str, str], *, failed_at: float, new_key: bool
) -> dict[MadeCall, str]:
    """The new state of each call that changes. `decisions` go by a name or a provider key.

    `new_key` says that the redriven message will have another key, and so will not find its calls.
    """
    known = {EVERY_CALL, *(call.name for call in calls), *(call.provider_key for call in calls)}
    if unknown := sorted(decisions.keys() - known):
        raise Unsettled(f"it has made no call named {unknown[0]!r}")
    reversed_once = {(call.receipt, call.name) for call in calls if not call.stands}
    changes = {}
    for call in (call for call in calls if call.stands):
        names = (call.provider_key, call.name, EVERY_CALL)
        state = next((decisions[name] for name in names if name in decisions), call.state)
        if state != CallState.UNDONE and (new_key or call.expired):
            cause = "a redrive changes its key" if new_key else "their records have expired"
            raise Unsettled(
                f"it has made calls and {cause}, so they would be made again; "
                "reverse them, and then declare them undone"
            )
        if state == call.state:
            continue
        if call.running:
            raise Unsettled("one of its calls is in progress in an invocation")
        # After a call is declared undone, a copy of the message may make it again. A command that
        # is then repeated speaks of the first call, and must not settle the second.
        again = (call.receipt, call.name) in reversed_once and int(call.time) > failed_at
        if again and call.provider_key not in decisions:
            raise Unsettled(
                "a copy of it has made the call again since; name that call by its provider key"
            )
        changes[call] = str(state)
    return changes


def changes_to(stored: Items, states: Mapping[MadeCall, str]) -> dict[str, Change]:
    """For each receipt id, the write that stores these states if the list is still as it was read.

    It has a new revision, so a run that read the old list can neither call nor commit.
    """
    lists: dict[str, dict[str, str]] = {}
    for call, state in states.items():
        lists.setdefault(call.receipt, dict(stored[call.receipt]["calls"]))[call.digest] = state
    return {
        key: call_records.replacing(stored[key], stored[key] | {"calls": calls})
        for key, calls in lists.items()
    }


def store(table: Store, changes: Mapping[str, Change]) -> None:
    for key, change in changes.items():
        if not writes.conditional(wire.records(table)[key], change):
            raise Unsettled("its calls changed while this command ran; look at them again")
