"""Reads and writes failure records. Among them are the marks that single out a killer."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onceward._aws import pauses, sdk
from onceward._dynamodb import wire
from onceward._dynamodb.failure_records import PREFIX, VERDICT_PREFIX, FailureRecord, record_id
from onceward._dynamodb.store import Store
from onceward._engine.settings import Settings
from onceward._engine.work import Delivery
from onceward.errors import ProcessDied, StoreError
from onceward.outcomes import Outcome, Result

MAX_BATCH_WRITE = 25
DIED = "the process ended while this message was running"


class History:
    def __init__(self, settings: Settings) -> None:
        self._consumer = settings.name
        self._table = settings.table
        self._marked: tuple[Delivery, int] | None = None

    def read(self, deliveries: Sequence[Delivery]) -> None:
        """A first receive has no history, so the healthy path reads nothing."""
        places = {}
        for delivery in deliveries:
            if delivery.receive_count > 1:
                prefixes = [PREFIX, VERDICT_PREFIX] if delivery.lane else [PREFIX]
                places[delivery] = [self._table[record_id(delivery.id, each)] for each in prefixes]
        store = Store()
        store.load(item for items in places.values() for item in items)
        for delivery, items in places.items():
            delivery.history_lost = any(item not in store.known for item in items)
            for found in map(store.known.get, items):
                # A message keeps its id in the dead-letter queue, which may have a consumer too.
                if found and found["consumer"] == self._consumer:
                    delivery.history = FailureRecord.from_item(found)
                    delivery.verdict = delivery.history.verdict

    def record(self, delivery: Delivery, result: Result) -> FailureRecord:
        now = int(time.time())
        if delivery.history is not None and delivery.history.verdict:
            return replace(delivery.history, attempt=delivery.receive_count, time=now)
        # A message that got as far as failing by itself is no killer.
        survived = result.error is not None and not isinstance(
            result.error, ProcessDied | StoreError
        )
        return FailureRecord(
            delivery.id,
            self._consumer,
            result.outcome.value,
            delivery.receive_count,
            now,
            result.error_type,
            result.reason,
            result.where,
            result.key,
            delivery.receipts,
            deaths=0 if survived else delivery.deaths,
            overruns=delivery.overruns + delivery.overran,
            verdict=delivery.verdict,
        )

    def mark(self, delivery: Delivery | None) -> None:
        """Say durably which message runs next, if any, and take back the last such mark."""
        marked = (delivery, len(delivery.receipts)) if delivery else None
        if marked == self._marked:
            return
        writes = {}
        if self._marked is not None:
            last = self._marked[0]
            writes[last.id] = self._unmarked(last)
        if delivery is not None:
            key = next(iter(delivery.receipts), None)
            died = Result(delivery.id, Outcome.FAILED, key, ProcessDied.__name__, DIED)
            writes[delivery.id] = _put(replace(self.record(delivery, died), running=True))
        self._marked = marked
        sdk.parallel([partial(self._write, list(writes.values()))])

    def _unmarked(self, delivery: Delivery) -> dict[str, Any]:
        if delivery.history is None:
            return {"DeleteRequest": {"Key": wire.key_of(self._table[record_id(delivery.id)])}}
        # One receive older if it was a mark, so that it explains no receive that it did not before.
        past = delivery.history
        attempt = past.attempt - past.running
        return _put(replace(past, running=False, deaths=delivery.deaths, attempt=attempt))

    def bind(self, delivery: Delivery) -> bool:
        """Store that the message fails on all its later receives. False if that is not certain."""
        record = replace(self.record(delivery, delivery.result), verdict=True)
        (stored,) = sdk.parallel([partial(self._write, [_put(record, VERDICT_PREFIX)])])
        delivery.verdict = stored is True
        return delivery.verdict

    def requests(self, failed: Sequence[Delivery]) -> list[partial[bool]]:
        """Jobs that store why each failed."""
        puts = list({d.id: _put(self.record(d, d.result)) for d in failed}.values())
        return [
            partial(self._write, puts[start : start + MAX_BATCH_WRITE])
            for start in range(0, len(puts), MAX_BATCH_WRITE)
        ]

    def _write(self, writes: list[dict[str, Any]]) -> bool:
        left = {self._table.name: writes}
        for tries in range(sdk.TRIES):
            if tries:
                sdk.pause(pauses.retry_pause(tries - 1, random.random()))
            response = sdk.request("dynamodb", "batch_write_item", RequestItems=left)
            if not (left := response.get("UnprocessedItems")):
                return True
        return False


def _put(record: FailureRecord, prefix: str = PREFIX) -> dict[str, Any]:
    return {"PutRequest": {"Item": record.to_wire(prefix)}}
