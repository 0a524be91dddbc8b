"""After the outcomes: logs, metrics, failure records, and when each message comes back.

Nothing here can change an outcome.
"""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from onceward._aws import sdk, source_queue, telemetry
from onceward._data.reasons import error_code
from onceward._dynamodb.commit import Trouble
from onceward._engine import timing
from onceward._engine.history import History
from onceward._engine.settings import Settings
from onceward._engine.work import Delivery
from onceward.errors import Retry
from onceward.message import system_attribute
from onceward.outcomes import Outcome, Result


class Aftermath:
    def __init__(
        self, settings: Settings, history: History, policies: source_queue.Policies
    ) -> None:
        self._settings = settings
        self._history = history
        self._policies = policies
        self._logger = telemetry.logger(settings.name)

    def report(self, deliveries: Sequence[Delivery], *, delete: bool) -> None:
        """With `delete`, also acknowledge now what Lambda would on our return."""
        failed = [d for d in deliveries if not d.result.outcome.acknowledged]
        done = [d for d in deliveries if d.result.outcome.acknowledged]
        progress = any(d.result.outcome is Outcome.COMMITTED for d in done)
        for delivery in failed:  # a head comes before its followers
            delivery.delay = self._delay(delivery, progress)
        delays = [_entry(d, VisibilityTimeout=d.delay) for d in failed]
        jobs: list[Callable[[], object]] = [
            *source_queue.requests("delete_message_batch", [_entry(d) for d in done if delete]),
            *self._history.requests(failed),
            *source_queue.requests("change_message_visibility_batch", delays),
        ]
        errors = {error_code(end) for end in sdk.parallel(jobs) if isinstance(end, Exception)}
        for delivery in deliveries:
            if delivery.delay is not None or delivery.result.outcome is Outcome.DISCARDED:
                self._log(delivery, delivery.result)
        if errors:
            self._logger.warning(
                "Some failure records or visibility changes were not made",
                extra={"consumer": self._settings.name, "errors": sorted(errors)},
            )

    def _delay(self, delivery: Delivery, progress: bool) -> int:
        result, head = delivery.result, delivery.behind
        if result.outcome is Outcome.HELD and head is not None and head.delay is not None:
            return head.delay
        limit = self._policies.max_receives(delivery.queue)
        if limit is not None:  # with no dead-letter queue to reach, haste would be a busy loop
            left = limit - delivery.receive_count
            if left <= 0 or result.outcome is Outcome.POISON:
                return timing.SOON
            # Back at once, a backlog drains oldest first. Near the end of its receives, a
            # message is safer coming back later, in a smaller batch.
            if result.outcome is Outcome.DEFERRED and progress and left > 1:
                return 0
        if isinstance(result.error, Retry) and result.error.after is not None:
            return timing.chosen_delay(result.error.after)
        return timing.redelivery_delay(delivery.receive_count, random.random())

    def _log(self, delivery: Delivery, result: Result) -> None:
        details = {
            "consumer": self._settings.name,
            "message_id": delivery.id,
            "outcome": result.outcome.value,
            "error_type": result.error_type,
            "reason": result.reason,
            "where": result.where,
            "key": result.key,
            "attempt": delivery.receive_count,
            "returns_in": delivery.delay,
        }
        if result.outcome is Outcome.DISCARDED:
            self._logger.info("Message discarded", extra=details)
        else:
            error = result.error if self._settings.log_content else None
            self._logger.warning("Message failed", extra=details, exc_info=error)

    def summarise(
        self, deliveries: Sequence[Delivery], troubles: Counter[Trouble], seconds: float
    ) -> None:
        outcomes = Counter(delivery.result.outcome for delivery in deliveries)
        details = {
            "consumer": self._settings.name,
            "messages": len(deliveries),
            "outcomes": {outcome.value: count for outcome, count in outcomes.items()},
            "milliseconds": round(seconds * 1000),
        }
        if outcomes[Outcome.DEFERRED]:
            self._logger.warning(
                "Batch too large for the timeout: lower BatchSize or raise Timeout", extra=details
            )
        else:
            self._logger.info("Batch done", extra=details)
        counts: dict[str, float] = {outcome.title(): count for outcome, count in outcomes.items()}
        counts["Conflicts"] = troubles[Trouble.CONFLICT]
        counts["Throttles"] = troubles[Trouble.THROTTLE]
        sent = (system_attribute(delivery.record, "SentTimestamp") for delivery in deliveries)
        if oldest := min((int(ms) for ms in sent if ms and ms.isdecimal()), default=0):
            counts["MessageAge"] = max(round(time.time() - oldest / 1000, 3), 0)
        telemetry.emit(self._settings.name, counts)


def _entry(delivery: Delivery, **fields: Any) -> tuple[str, dict[str, Any]]:
    return delivery.queue, {"ReceiptHandle": delivery.record.get("receiptHandle"), **fields}
