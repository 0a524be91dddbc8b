"""After the outcomes: logs, metrics, failure records, and when each failed message comes back.

Nothing here can change an outcome.
"""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from onceward._aws import sdk, source_queue, telemetry
from onceward._data.reasons import error_code
from onceward._dynamodb.commit import Trouble
from onceward._engine import backoff
from onceward._engine.deadlines import Deadlines
from onceward._engine.history import History
from onceward._engine.pace import Pace
from onceward._engine.received import Received
from onceward._engine.settings import Settings
from onceward._engine.settling import is_unrecognised
from onceward.errors import Retry
from onceward.outcomes import Outcome


class Report:
    def __init__(
        self,
        settings: Settings,
        history: History,
        policies: source_queue.Policies,
        deadlines: Deadlines,
        pace: Pace,
    ) -> None:
        self._settings = settings
        self._history = history
        self._policies = policies
        self._deadlines = deadlines
        self._pace = pace
        self._logger = telemetry.logger(settings.name)
        self._committed = self._deferred = 0

    def tell_sqs(self, messages: Sequence[Received], *, delete: bool) -> None:
        """Set when each failed message comes back, and record why it failed.

        With `delete`, also delete the acknowledged ones now, as Lambda would on our return.
        """
        failed = [each for each in messages if not each.result.outcome.acknowledged]
        done = [each for each in messages if each.result.outcome.acknowledged]
        self._committed += sum(each.result.outcome is Outcome.COMMITTED for each in done)
        heads = {each.behind for each in failed}
        delays: dict[Received, int] = {}
        for message in failed:  # a head comes before its followers
            if message.behind in delays and message.result.outcome is Outcome.HELD:
                delays[message] = delays[message.behind]
            else:
                delays[message] = self._delay(message, holds_others=message in heads)
        changes = [_entry(each, VisibilityTimeout=delay) for each, delay in delays.items()]
        jobs: list[Callable[[], object]] = [
            *source_queue.requests("delete_message_batch", [_entry(m) for m in done if delete]),
            *self._history.jobs(failed),
            *source_queue.requests("change_message_visibility_batch", changes),
        ]
        errors = {error_code(end) for end in sdk.parallel(jobs) if isinstance(end, Exception)}
        for message in messages:
            if message in delays or message.result.outcome is Outcome.DISCARDED:
                self._log(message, delays.get(message))
        if errors:
            self._logger.warning(
                "Some failure records or visibility changes were not made",
                extra={"consumer": self._settings.name, "errors": sorted(errors)},
            )

    def _delay(self, message: Received, *, holds_others: bool) -> int:
        result, receive, chance = message.result, message.receive_count, random.random()
        wanted = self._wanted(message, chance)
        limit = self._policies.max_receives(message.queue)
        if limit is None:  # it will never be dead-lettered, so there are no receives to save
            return backoff.bounded(wanted)
        # Hurrying a message that still holds its followers would use up their receives too.
        doomed = message.verdict or (result.outcome is Outcome.POISON and not holds_others)
        if doomed or receive >= limit:
            return backoff.SOON
        first, since, last, promise = 1, message.first_received, limit, backoff.promised(limit)
        if message.group is not None and result.outcome is not Outcome.DEFERRED:
            first, since = message.first_failure
            last = backoff.last_chance(limit, first)
            if is_unrecognised(result.error) and result.outcome is Outcome.FAILED:
                promise = backoff.DEPLOY_GRACE
                wanted = min(wanted, since + promise - time.time())
        chances = backoff.Chances(first, receive, last, time.time() - since, promise)
        return backoff.paced(wanted, chances, chance)

    def _wanted(self, message: Received, chance: float) -> float:
        """The wait that suits the way it failed, if it had receives without end."""
        result, now = message.result, time.monotonic()
        after = result.error.after if isinstance(result.error, Retry) else None
        if isinstance(after, timedelta):
            return after.total_seconds()
        if result.outcome is Outcome.DEFERRED and self._pace.halted:
            return self._pace.resumes_at - now
        if result.outcome is Outcome.DEFERRED and self._committed:
            self._deferred += 1
            return backoff.turn(self._deferred - 1, self._committed, now - self._deadlines.start)
        return backoff.usual(message.receive_count, chance)

    def _log(self, message: Received, delay: int | None) -> None:
        result = message.result
        details = {
            "consumer": self._settings.name,
            "message_id": message.id,
            "outcome": result.outcome.value,
            "error_type": result.error_type,
            "reason": result.reason,
            "where": result.where,
            "key": result.key,
            "attempt": message.receive_count,
            "returns_in": delay,
        }
        if result.outcome is Outcome.DISCARDED:
            self._logger.info("Message discarded", extra=details)
        else:
            error = result.error if self._settings.log_content else None
            self._logger.warning("Message failed", extra=details, exc_info=error)

    def summarise(self, messages: Sequence[Received], troubles: Counter[Trouble]) -> None:
        outcomes = Counter(message.result.outcome for message in messages)
        details = {
            "consumer": self._settings.name,
            "messages": len(messages),
            "outcomes": {outcome.value: count for outcome, count in outcomes.items()},
            "milliseconds": round((time.monotonic() - self._deadlines.start) * 1000),
        }
        if self._pace.halted:
            self._logger.warning("Batch paused by a handler", extra=details)
        elif outcomes[Outcome.DEFERRED]:
            self._logger.warning(
                "Batch too large for the timeout: lower BatchSize or raise Timeout", extra=details
            )
        else:
            self._logger.info("Batch done", extra=details)
        counts: dict[str, float] = {outcome.title(): count for outcome, count in outcomes.items()}
        counts["Conflicts"] = troubles[Trouble.CONFLICT]
        counts["Throttles"] = troubles[Trouble.THROTTLE]
        oldest = min(message.milliseconds("SentTimestamp") for message in messages)
        counts["MessageAge"] = max(round(time.time() - oldest / 1000, 3), 0)
        telemetry.emit(self._settings.name, counts)


def _entry(message: Received, **fields: Any) -> tuple[str, dict[str, Any]]:
    return message.queue, {"ReceiptHandle": message.record.get("receiptHandle"), **fields}
