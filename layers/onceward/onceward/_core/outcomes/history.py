"""Reads and writes failure records, which carry what we know of a message to its next receive."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from onceward._core.deliveries import NOT_ITS_FAULT, Delivery
from onceward._core.settings import Settings
from onceward._core.stored import fences
from onceward._core.stored.failure_records import (
    PREFIX,
    VERDICT_PREFIX,
    FailureRecord,
    fitting,
    record_id,
)
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward._stores.dynamodb.api import writes
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward.errors import GivenUp, OncewardError, Pause, Poison, ProcessDied, StoreError
from onceward.outcomes import Outcome, Result

# A process can die for other reasons, so one death convicts nobody. A FIFO message gets fewer
# chances, because each death costs its followers a receive.
CONVICTING_DEATHS, CONVICTING_DEATHS_FIFO = 3, 2
_DIED = "the process ended while this message was running"


def why_barred(message: Delivery, stored: Attributes | None = None) -> OncewardError | None:
    """Why the message must not run, by its history or by the item `stored` under a receipt's id."""
    if message.history is not None and message.history.verdict:
        kind = Poison if message.history.outcome == Outcome.POISON else GivenUp
        return kind(str(message.history.reason))
    if stored and stored.get(fences.GIVEN_UP) == f"{message.queue} {message.id}":
        return GivenUp("another invocation has given it up, so that its followers could go on")
    if message.history_lost and message.group:
        return StoreError("its failure record, which may bar it from running, could not be read")
    if message.deaths >= (CONVICTING_DEATHS_FIFO if message.group else CONVICTING_DEATHS):
        return ProcessDied(f"{_DIED}, {message.deaths} times")
    return None


class History:
    def __init__(self, settings: Settings) -> None:
        self._consumer = settings.handlers.original_name  # a declared rename keeps its records
        self._table = settings.table
        self._keep_seconds = settings.keep_seconds
        self._marked: tuple[Delivery, bool] | None = None

    def read(self, messages: Sequence[Delivery]) -> None:
        """A first receive has no history, so a healthy batch reads nothing."""
        places = {}
        for message in messages:
            if message.receive_count > 1:
                prefixes = [PREFIX, VERDICT_PREFIX] if message.group else [PREFIX]
                places[message] = [self._table[record_id(message.id, each)] for each in prefixes]
        cache = ItemCache()
        cache.load(item for items in places.values() for item in items)
        for message, items in places.items():
            message.history_lost = any(item not in cache.known for item in items)
            for found in map(cache.known.get, items):
                # A message keeps its id in the dead-letter queue, which may have a consumer too.
                if found and found["consumer"] == self._consumer:
                    message.history = FailureRecord.from_item(found)
                    message.verdict = message.history.verdict

    def mark(self, message: Delivery | None) -> None:
        """Store which suspected message runs next, if any, and clear the previous mark.

        If the process then dies, the mark that is left behind says which message was running.
        """
        marked = (message, bool(message.receipts)) if message else None
        if marked == self._marked:
            return
        records = [] if self._marked is None else [self._unmarked(self._marked[0])]
        if message is not None:
            key = next(iter(message.receipts), None)
            died = Result(message.id, Outcome.FAILED, key, ProcessDied.__name__, _DIED)
            records.append(self._stored(replace(self._record(message, died), running=True)))
        self._marked = marked
        writes.write_all(records)

    def bind(self, message: Delivery, result: Result) -> bool:
        """Store a verdict: the message fails on all its later receives. False if that failed."""
        record = replace(self._record(message, result), verdict=True)
        message.verdict = writes.write_all([self._stored(record, VERDICT_PREFIX)])
        return message.verdict

    def fence(
        self, ids: Mapping[tuple[str, str], Delivery], is_given_up: Callable[[Delivery], bool]
    ) -> dict[str, Attributes]:
        """Write under these receipt ids, each given with its fingerprint.

        Returns what each id then holds, except where that failed.
        """
        wanted = {}
        for (id, fingerprint), message in ids.items():
            fence: Attributes = {
                "time": Decimal(message.milliseconds("SentTimestamp")),
                "fingerprint": fingerprint,
                "expiration": Decimal(int(message.at) + self._keep_seconds),
            }
            if message.group is not None and is_given_up(message):
                fence[fences.GIVEN_UP] = f"{message.queue} {message.id}"
            wanted[self._table[id]] = fence
        return fences.put_up(wanted)

    def jobs(self, failed: Sequence[Delivery]) -> list[Callable[[], bool]]:
        """Jobs that store why each of these failed."""
        return writes.batches([self._stored(self._record(each, each.result)) for each in failed])

    def _record(self, message: Delivery, result: Result) -> FailureRecord:
        now, past = int(time.time()), message.history
        message.fold()
        if past is not None and past.verdict:
            return replace(past, attempt=message.receive_count, time=now)
        # A message that got as far as failing by itself did not kill the process.
        survived = result.error is not None and not isinstance(
            result.error, ProcessDied | StoreError
        )
        own = result.error is not None or result.outcome not in NOT_ITS_FAULT
        failing = message.group and own
        first_failure, failing_since = message.first_failure if failing else (0, 0)
        named = message.all_receipts()
        record = FailureRecord(
            message.id,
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

    def _unmarked(self, message: Delivery) -> writes.Record:
        """The message's record as it was before this invocation marked it."""
        past = message.history
        if past is None:
            return self._table[record_id(message.id)], None
        # If that record was itself a mark, its receive ended with no report. Without the mark,
        # only a lower `attempt` can still show this to the next receive.
        attempt = past.attempt - past.running
        return self._stored(replace(past, running=False, deaths=message.deaths, attempt=attempt))

    def _stored(self, record: FailureRecord, prefix: str = PREFIX) -> writes.Record:
        return self._table[record_id(record.message_id, prefix)], record.to_item(prefix)
