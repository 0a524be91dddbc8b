"""Reads and writes failure records, which carry what we know of a message to its next receive."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from onceward._core.deliveries import Delivery
from onceward._core.settings import Settings
from onceward._core.source import Budget
from onceward._core.stored import fences
from onceward._core.stored.failure_records import (
    PREFIX,
    VERDICT_PREFIX,
    FailureRecord,
    fitting,
    record_id,
)
from onceward._core.stored.records import Record, Records
from onceward.errors import Pause, ProcessDied, StoreError
from onceward.outcomes import Outcome, Result

DIED = "the process ended while this message was running"

Writes = dict[str, Record | None]


class History:
    def __init__(self, settings: Settings, records: Records, budget: Budget) -> None:
        self._consumer = settings.handlers.original_name  # a declared rename keeps its records
        self._records, self._budget = records, budget
        self._keep_seconds = settings.keep_seconds
        self._marked: tuple[Delivery, bool] | None = None

    def read(self, messages: Sequence[Delivery]) -> None:
        places = {}
        for message in messages:
            prefixes = [PREFIX, VERDICT_PREFIX] if message.group else [PREFIX]
            places[message] = [record_id(message.name, each) for each in prefixes]
        known = self._records.get(id for ids in places.values() for id in ids).records
        for message, ids in places.items():
            message.replayed, message.history_lost = True, any(id not in known for id in ids)
            for found in map(known.get, ids):
                # A message keeps its id in the dead-letter queue, which may have a consumer too.
                if found and found["consumer"] == self._consumer:
                    # A verdict is written once, so the other record knows the latest receive.
                    latest = max(found["time"], message.history.time if message.history else 0)
                    message.remember(FailureRecord.from_item(found | {"time": latest}))

    def mark(self, message: Delivery | None) -> None:
        """Store which suspected message runs next, if any, and clear the previous mark.

        If the process then dies, the mark that is left behind says which message was running.
        """
        marked = (message, bool(message.receipts)) if message else None
        if marked == self._marked:
            return
        writes = {} if self._marked is None else self._unmarked(self._marked[0])
        if message is not None:
            key = next(iter(message.receipts), None)
            died = Result(message.id, Outcome.FAILED, key, ProcessDied.__name__, DIED)
            writes |= _writing(replace(self._record(message, died), running=True))
        self._marked = marked
        self._records.put(writes)()

    def bind(self, results: Mapping[Delivery, Result]) -> None:
        """Store verdicts: a message fails on all its later receives. Sets `verdict` if it did."""
        items = {}
        for message, result in results.items():
            record = replace(self._record(message, result), verdict=True)
            items[message] = item = record.to_item(VERDICT_PREFIX)
            if message.on_stream:  # which may be read again for as long as receipts are kept
                item["expiration"] = max(item["expiration"], record.time + self._keep_seconds)
        errors = self._records.put({item["id"]: item for item in items.values()})()
        for message, item in items.items():
            message.verdict = item["id"] not in errors

    def fence(
        self, ids: Mapping[Delivery, Mapping[str, str]], given_up: Mapping[Delivery, str]
    ) -> dict[str, Record]:
        """Write under each message's receipt ids, which are given with their fingerprints.

        A message that is `given_up` is named there, so that it does not run again. Returns what
        each id then holds, except where that failed.
        """
        wanted: dict[str, fences.Fence] = {}
        for message, its_ids in ids.items():
            names = [given_up[message]] if message in given_up else []
            for id, fingerprint in its_ids.items():
                attributes = {
                    "time": Decimal(message.time),
                    "fingerprint": fingerprint,
                    "expiration": Decimal(int(message.at) + self._keep_seconds),
                }
                others = wanted[id].given_up if id in wanted else []
                wanted[id] = fences.Fence(attributes, [*others, *names])
        return fences.put_up(self._records, wanted)

    def record_failures(self, failed: Sequence[Delivery]) -> Callable[[], dict[Delivery, str]]:
        """Start to store why these failed. The function waits, and gives any error codes."""
        records = {record_id(m.name): self._record(m, m.result).to_item() for m in failed}
        errors = self._records.put(records)

        def wait() -> dict[Delivery, str]:
            codes = errors()
            return {each: code for each in failed if (code := codes.get(record_id(each.name)))}

        return wait

    def _record(self, message: Delivery, result: Result) -> FailureRecord:
        now, past = int(time.time()), message.history
        message.fold()
        if past is not None and past.verdict:
            return replace(past, attempt=message.receive_count, time=now)
        # A message that got as far as failing by itself did not kill the process.
        survived = result.error is not None and not isinstance(
            result.error, ProcessDied | StoreError
        )
        first_failure, failing_since = self._budget.first_failure(message, result)
        named = message.all_receipts()
        record = FailureRecord(
            message.name,
            self._consumer,
            result.outcome.value,
            message.receive_count,
            now,
            result.error_type,
            result.reason,
            result.where,
            result.key,
            kept := fitting(named),
            receipts_cut=len(kept) < len(named) or bool(past and past.receipts_cut),
            deaths=0 if survived else message.deaths,
            overruns=message.overruns + message.overran,
            paused=isinstance(result.error, Pause),
            verdict=message.verdict,
            first_failure=first_failure,
            failing_since=int(failing_since),
        )
        if now_at := message.progress:
            return replace(record, records=now_at.count, done=now_at.done, progress=now_at.stored())
        if past and not any(task.identity for task in message.tasks):  # it did not get as far
            return replace(record, records=past.records, done=past.done, progress=past.progress)
        return record

    def _unmarked(self, message: Delivery) -> Writes:
        """The message's record as it was before this invocation marked it."""
        past = message.history
        if past is None:
            return {record_id(message.name): None}
        # If that record was itself a mark, the process died during that receive. The next receive
        # must still treat the message as a suspect, which it does when a receive has left no
        # record. So the record is put back as if it came from the receive before.
        attempt = past.attempt - past.running
        return _writing(replace(past, running=False, deaths=message.deaths, attempt=attempt))


def _writing(record: FailureRecord) -> Writes:
    return {record_id(record.message_id): record.to_item()}
