"""Finding and settling calls in the local tables. Use it with the cloud's lock held."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from onceward._core.stored import registry
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward.local import made_calls
from onceward.local.made_calls import EVERY_CALL, Items, MadeCall, Unsettled
from onceward.local.names import StackError
from onceward.local.services.records import Records


class Failure(NamedTuple):
    """A message's failure record, and what is stored under the receipt ids that it names."""

    records: Records
    record: Attributes
    stored: Items
    calls: list[MadeCall]


def read(records: Records, receipt_ids: Iterable[str]) -> tuple[Items, list[MadeCall]]:
    """The items under these receipt ids, and the calls that they list."""

    def get(ids: Iterable[str]) -> Items:
        return {key: item for key in ids if (item := records.get(key))}

    stored = get(receipt_ids)
    return stored, [call for each in made_calls.read(stored, get).values() for call in each]


def unsettled(tables: Iterable[Records]) -> list[MadeCall]:
    found = []
    for records in tables:
        listings = filter(made_calls.is_listing, records.all())
        found += read(records, [item["id"] for item in listings])[1]
    return sorted((one for one in found if not one.is_settled), key=lambda one: one.first_tried)


def settle(tables: Iterable[Records], receipt: str, calls: str | Mapping[str, str]) -> None:
    for records in tables:
        stored, made = read(records, [receipt])
        if made:
            try:
                decided = made_calls.decide(made, _decisions(calls))
            except Unsettled as error:
                raise StackError(f"{receipt} cannot be settled: {error}") from None
            return records.apply(made_calls.changes_to(stored, decided))
    raise StackError(f"no call is stored under the receipt id {receipt!r}")


def settle_letters(failures: Iterable[Failure], calls: str | Mapping[str, str]) -> None:
    """Store the decisions about these dead letters' calls, or raise without storing any."""
    decisions = _decisions(calls)
    unused, writes = decisions.keys() - {EVERY_CALL}, []
    for records, record, stored, made in (each for each in failures if each.calls):
        names = {EVERY_CALL, *made_calls.names_of(made)}
        own = {name: decision for name, decision in decisions.items() if name in names}
        unused -= names
        consumer = records.get(registry.CONSUMER_PREFIX + record["consumer"]) or {}
        by_id = made_calls.prefixes_by_message_id(json.loads(consumer.get("entries", "[]")))
        new_key = any(call.receipt.rpartition("#")[0] in by_id for call in made)
        try:
            decided = made_calls.decide(made, own, seen_at=float(record["time"]))
            made_calls.check_redrive(made, decided, new_key=new_key)
            if own and record.get("receipts_cut"):
                raise Unsettled("it lists only some of its calls, so use settle_calls()")
        except Unsettled as error:
            raise StackError(f"{record['message_id']} cannot be redriven: {error}") from None
        writes.append((records, made_calls.changes_to(stored, decided)))
    if unused:
        raise StackError(f"no dead letter has made a call named {min(unused)!r}")
    for records, changes in writes:
        records.apply(changes)


def _decisions(calls: str | Mapping[str, str]) -> Mapping[str, str]:
    decisions = {EVERY_CALL: calls} if isinstance(calls, str) else calls
    if not isinstance(decisions, Mapping) or not set(decisions.values()) <= {*made_calls.DECISIONS}:
        raise StackError("calls= takes 'kept', 'undone', 'repeat', or a dict of those by name")
    return decisions
