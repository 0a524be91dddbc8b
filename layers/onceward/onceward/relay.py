"""The Lambda handler for the idempotency table's stream. It sends what was published."""

from __future__ import annotations

import os
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

from onceward._aws import sdk, telemetry
from onceward._data.reasons import error_code
from onceward._outbox import outgoing, sending
from onceward._outbox.parking import Parked
from onceward.errors import SetupError


@dataclass(frozen=True, slots=True)
class _Record:
    sequence: str
    receipt: str
    stored: str


@dataclass(frozen=True, slots=True)
class _Leftover:
    """Messages that were not sent. Their record is finished only once they are parked."""

    record: _Record
    target: str | None
    count: int
    parked: Parked | None  # None: not worth parking, since the next invocation will send them


class Relay:
    """Sends each published message at least once, or parks it for `onceward outbox replay`."""

    def __init__(self) -> None:
        self._table = os.environ.get("IDEMPOTENCY_TABLE", "")
        if not self._table:
            raise SetupError("set IDEMPOTENCY_TABLE to the name of the idempotency table")
        telemetry.start("dynamodb")

    def __call__(self, event: Any, context: Any) -> dict[str, list[dict[str, str]]]:
        start, remaining = time.monotonic(), context.get_remaining_time_in_millis() / 1000
        records = _records(event)
        with sdk.deadline(start + remaining * 0.6):
            sent, leftovers = _send(records)
        with sdk.deadline(start + remaining - min(remaining / 10, 1)):
            errors = self._park(leftovers)
        _report(sent, leftovers, errors)
        unfinished = {left.record for left, error in zip(leftovers, errors, strict=True) if error}
        failures = [record.sequence for record in records if record in unfinished]
        return {"batchItemFailures": [{"itemIdentifier": sequence} for sequence in failures]}

    def _park(self, leftovers: list[_Leftover]) -> list[str | None]:
        """For each, why it is not parked, or None if it is."""

        def park(parked: Parked | None) -> None:
            if parked is None:
                raise sdk.OutOfTime
            parked.store(self._table)

        results = sdk.parallel([partial(park, left.parked) for left in leftovers])
        return [None if result is None else error_code(result) for result in results]


def _records(event: Any) -> list[_Record]:
    """The records that published something. Returning for a wrong event would acknowledge it."""
    found: dict[tuple[str, str], _Record] = {}
    try:
        if not isinstance(event["Records"], list):
            raise TypeError
        for record in event["Records"]:
            change = record["dynamodb"]
            if record["eventName"] == "REMOVE":
                continue
            if "NewImage" not in change:
                raise SetupError("the relay's stream needs the StreamViewType NEW_IMAGE")
            stored = change["NewImage"].get(outgoing.ATTRIBUTE, {}).get("S")
            if stored is not None:
                receipt = change["NewImage"]["id"]["S"]
                first = _Record(change["SequenceNumber"], receipt, stored)
                found.setdefault((receipt, stored), first)
    except (AttributeError, KeyError, TypeError):
        raise SetupError("the relay takes events from the idempotency table's stream") from None
    return list(found.values())


def _send(records: list[_Record]) -> tuple[int, list[_Leftover]]:
    leftovers, work = [], []
    for record in records:
        try:
            work += [(record, run, chain) for run, chain in sending.unpack(record.stored)]
        except ValueError:
            leftovers.append(
                _Leftover(record, None, 1, Parked.unreadable(record.stored, record.receipt))
            )
    sending.deliver([chain for _, _, chain in work])
    sent = 0
    for record, run, chain in work:
        accepted = len(chain.accepted)  # read once: a stalled request may still come back
        sent += accepted
        if rest := run[accepted:]:
            # A first record that is not finished in time never would be, and blocks its shard.
            reason = chain.error or ("OutOfTime" if record is records[0] else None)
            parked = Parked.of(rest, record.receipt, reason) if reason else None
            leftovers.append(_Leftover(record, chain.target, len(rest), parked))
    return sent, leftovers


def _report(sent: int, leftovers: list[_Leftover], errors: list[str | None]) -> None:
    groups: Counter[tuple[str | None, str | None, str | None]] = Counter()
    for left, error in zip(leftovers, errors, strict=True):
        groups[left.target, left.parked.reason if left.parked else None, error] += left.count
    totals = {"Sent": sent, "Parked": 0, "Unsent": 0}
    for (target, reason, error), count in groups.items():
        totals["Unsent" if error else "Parked"] += count
        facts = {"destination": target, "count": count, "reason": reason or error}
        if error is None:
            telemetry.logger("relay").error("Messages parked", extra=facts)
        else:
            facts["parking_error"] = error if reason else None
            telemetry.logger("relay").warning("Messages left on the stream", extra=facts)
    telemetry.emit(None, totals)
