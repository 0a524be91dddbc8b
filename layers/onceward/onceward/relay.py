"""The Lambda handler for the idempotency table's stream. It sends what was published."""

from __future__ import annotations

import os
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

from onceward._aws import responses, telemetry
from onceward._aws.error_codes import error_code
from onceward._concurrency import jobs
from onceward._outbox import delays, hops, outgoing, sending
from onceward._outbox.parking import Parked
from onceward._stores.dynamodb.api import layout
from onceward._stores.dynamodb.api.relay_items import StreamRecord, put_back, with_outbox
from onceward.errors import SetupError

_LOOK = "`onceward outbox replay --dry-run` names the destinations of what is parked"
_ADVICE = {
    delays.NO_ROLE: f"this delay needs EventBridge Scheduler: set {delays.ROLE_VARIABLE} on the "
    "relay, then run `onceward outbox replay`",
    hops.TOO_MANY: "handlers seem to be publishing in a loop: end it, or raise the relay's "
    f"{hops.VARIABLE}, then run `onceward outbox replay`",
}


@dataclass(frozen=True, slots=True)
class _Leftover:
    """Messages that were not sent. Their record comes again unless they are parked."""

    record: StreamRecord
    target: str | None
    count: int
    parked: Parked | None  # None if time merely ran out, as the next invocation will send them


class Relay:
    """Sends each published message at least once, or parks it for `onceward outbox replay`."""

    def __init__(self) -> None:
        self._table = os.environ.get("IDEMPOTENCY_TABLE", "")
        if not self._table:
            raise SetupError("set IDEMPOTENCY_TABLE to the name of the idempotency table")
        self._layout = layout.of(os.environ)
        self._scheduler = delays.Scheduler.from_environment(self._table, self._layout)
        self._max_hops = hops.limit()
        telemetry.start("dynamodb")

    def __call__(self, event: Any, context: Any) -> dict[str, list[dict[str, str]]]:
        start, remaining = time.monotonic(), context.get_remaining_time_in_millis() / 1000
        records = with_outbox(event, outgoing.ATTRIBUTE, self._layout)
        # Sending stops early, so that there is time to park what was not sent.
        with jobs.deadline(start + remaining * 0.6):
            accepted, leftovers = _send(records, self._scheduler, self._max_hops)
        with jobs.deadline(start + remaining - min(remaining / 10, 1)):
            errors = self._park(leftovers)
            failed = [left for left, error in zip(leftovers, errors, strict=True) if error]
            unfinished = {left.record for left in failed}
            # Raising would bring back the whole batch, and time would run out at the same place.
            # But if parking has failed, the batch must wait until the table can be written to.
            if not (responses.may_be_partial() or any(left.parked for left in failed)):
                unfinished = self._put_back([each for each in records if each in unfinished])
        _report(accepted, leftovers, errors)
        return responses.failing(record.sequence for record in records if record in unfinished)

    def _put_back(self, records: list[StreamRecord]) -> set[StreamRecord]:
        """Returns the records that could not be put back on the stream."""
        job = partial(put_back, self._table, self._layout, outgoing.ATTRIBUTE)
        errors = jobs.parallel([partial(job, record) for record in records])
        return {record for record, error in zip(records, errors, strict=True) if error is not None}

    def _park(self, leftovers: list[_Leftover]) -> list[str | None]:
        """For each leftover, None if it was parked, or else the reason why it was not."""

        def park(parked: Parked | None) -> None:
            if parked is None:
                raise jobs.OutOfTime
            parked.store(self._table, self._layout)

        results = jobs.parallel([partial(park, left.parked) for left in leftovers])
        return [None if result is None else error_code(result) for result in results]


def _send(
    records: list[StreamRecord], scheduler: delays.Scheduler, max_hops: int
) -> tuple[dict[str, int], list[_Leftover]]:
    """Returns how many messages were sent and scheduled, and those that were neither."""
    leftovers, work = [], []
    for record in records:
        try:
            work += [(record, *pair) for pair in sending.unpack(record.stored, scheduler)]
        except ValueError:
            leftovers.append(
                _Leftover(record, None, 1, Parked.unreadable(record.stored, record.receipt))
            )
    for _, messages, chain in work:
        if hops.count(messages[0].id) > max_hops:
            chain.error = hops.TOO_MANY
    sending.deliver([chain for _, _, chain in work])
    totals = {"Sent": 0, "Scheduled": 0}
    for record, messages, chain in work:
        # A request that outlived the deadline may still add to this list, so count it once.
        accepted = len(chain.accepted)
        totals["Scheduled" if chain.service == delays.SERVICE else "Sent"] += accepted
        if rest := messages[accepted:]:
            # If one invocation is too short even for its first record, every retry would be too,
            # and the shard would be blocked. So the remainder of that record is parked.
            reason = chain.error or ("OutOfTime" if record is records[0] else None)
            parked = Parked.of(rest, record.receipt, reason) if reason else None
            leftovers.append(_Leftover(record, chain.target, len(rest), parked))
    return totals, leftovers


def _report(accepted: dict[str, int], leftovers: list[_Leftover], errors: list[str | None]) -> None:
    groups: Counter[tuple[str | None, str | None, str | None]] = Counter()
    for left, error in zip(leftovers, errors, strict=True):
        groups[left.target, left.parked.reason if left.parked else None, error] += left.count
    totals = accepted | {"Parked": 0, "Unsent": 0, "Looped": 0}
    for (target, reason, error), count in groups.items():
        totals["Unsent" if error else "Parked"] += count
        # A handler may have built the destination from its message, as it does a reply address.
        shown = target if target is None or target in os.environ.values() else "*"
        facts = {"destination": shown, "count": count, "reason": reason or error}
        if error is None:
            totals["Looped"] += count if reason == hops.TOO_MANY else 0
            facts["advice"] = _ADVICE.get(reason or "", _LOOK)
            telemetry.logger("relay").error("Messages parked", extra=facts)
        else:
            facts["parking_error"] = error if reason else None
            telemetry.logger("relay").warning("Messages left on the stream", extra=facts)
    telemetry.emit(None, totals)
