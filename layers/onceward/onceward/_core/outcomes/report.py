"""After the outcomes: logs, metrics, failure records, and when each failed message comes back.

Nothing here can change an outcome.
"""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from onceward._aws import telemetry
from onceward._aws.error_codes import error_code
from onceward._concurrency import jobs
from onceward._core.deadlines import Deadlines
from onceward._core.deliveries import Delivery
from onceward._core.outcomes.history import History
from onceward._core.outcomes.settling import is_unrecognised
from onceward._core.pace import Pace
from onceward._core.reasons import frames
from onceward._core.settings import Settings
from onceward._sources.sqs import backoff, queue
from onceward._stores.dynamodb.api.commit import Trouble
from onceward._stores.dynamodb.api.writes import MAX_BATCH_WRITE
from onceward.errors import GivenUp, Retry
from onceward.outcomes import Outcome

STUCK_SECONDS = 180
STUCK_PERIOD = 600  # that of the templates' alarms on the metric Stuck


class Report:
    def __init__(
        self,
        settings: Settings,
        history: History,
        policies: queue.Policies,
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

    def tell_sqs(self, messages: Sequence[Delivery], *, delete: bool) -> None:
        """Set when each failed message comes back, and record why it failed.

        With `delete`, also delete the acknowledged ones now, as Lambda would on our return.
        """
        outcomes = {each: each.result.outcome for each in messages}
        committed = list(outcomes.values()).count(Outcome.COMMITTED)
        self._committed += committed
        if committed == len(messages) and not delete:
            return
        failed = [each for each in messages if not outcomes[each].acknowledged]
        done = [each for each in messages if outcomes[each].acknowledged]
        heads = {each.behind for each in failed}
        delays: dict[Delivery, int] = {}
        for message in failed:  # a head comes before its followers
            if message.behind in delays and message.result.outcome is Outcome.HELD:
                delays[message] = delays[message.behind]
            else:
                delays[message] = self._delay(message, holds_others=message in heads)
        unset, undeleted, unrecorded = self._write(delays, done if delete else [])
        for message in messages:
            if message in delays or outcomes[message] is Outcome.DISCARDED:
                self._log(message, None if message in unset else delays.get(message))
        self._warn("Visibility not set: these come back after the queue's own timeout", unset)
        self._warn("Messages not deleted: these may come back as duplicates", undeleted)
        self._warn("Failure records not stored: `dlq list` may lack these reasons", unrecorded)
        counts = {
            "Stuck": sum(_counts_as_stuck(*pair) for pair in delays.items()),
            "VisibilityNotSet": len(unset),
            "FailuresNotRecorded": len(unrecorded),
        }
        if any(counts.values()):
            telemetry.emit(self._settings.name, {name: n for name, n in counts.items() if n})

    def _write(
        self, delays: dict[Delivery, int], done: Sequence[Delivery]
    ) -> tuple[dict[Delivery, str], ...]:
        """Returns the error codes of the visibility changes, deletes and records that failed.

        If DynamoDB takes only part of a request, all of that request's records count as not stored.
        """
        failed = list(delays)
        lots = [failed[at : at + MAX_BATCH_WRITE] for at in range(0, len(failed), MAX_BATCH_WRITE)]
        records = [(lot, job) for lot in lots for job in self._history.jobs(lot)]
        entries = [_entry(each, VisibilityTimeout=delay) for each, delay in delays.items()]
        changes = queue.requests("change_message_visibility_batch", entries)
        # A message whose delete fails comes back at worst as a duplicate, so the deletes go last.
        deletes = queue.requests("delete_message_batch", [_entry(each) for each in done])
        work: list[Any] = [*(job for _, job in records), *changes, *deletes]
        ends = dict(zip(work, jobs.parallel(work), strict=True))

        def why(job: object) -> str:
            return error_code(end) if isinstance(end := ends[job], Exception) else "Unprocessed"

        return (
            {failed[int(id)]: code or why(job) for job in changes for id, code in job.left.items()},
            {done[int(id)]: code or why(job) for job in deletes for id, code in job.left.items()},
            {each: why(job) for lot, job in records if ends[job] is not True for each in lot},
        )

    def _warn(self, text: str, errors: dict[Delivery, str]) -> None:
        if errors:
            details = {
                "consumer": self._settings.name,
                "count": len(errors),
                "errors": sorted(set(errors.values())),
                "message_ids": [message.id for message in errors][:100],
            }
            self._logger.warning(text, extra=details)

    def _delay(self, message: Delivery, *, holds_others: bool) -> int:
        result, receive, chance = message.result, message.receive_count, random.random()
        wanted = self._wanted(message, chance)
        limit = self._policies.max_receives(message.queue)
        if limit is None:  # it will never be dead-lettered, so there are no receives to save
            return backoff.bounded(wanted)
        # Hurrying a message that still holds its followers would use up their receives too.
        barred = message.verdict or isinstance(result.error, GivenUp)
        doomed = (barred or result.outcome is Outcome.POISON) and not holds_others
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

    def _wanted(self, message: Delivery, chance: float) -> float:
        """The wait that suits the way it failed, if it had receives without end."""
        result, now = message.result, time.monotonic()
        if isinstance(result.error, Retry) and (asked := result.error.seconds) is not None:
            return asked
        if result.outcome is Outcome.DEFERRED and self._pace.halted:
            return self._pace.resumes_at - now
        message.fold()
        if result.outcome is Outcome.DEFERRED and message.progress and message.progress.advanced:
            return 0
        if result.outcome is Outcome.DEFERRED and self._committed:
            self._deferred += 1
            return backoff.turn(self._deferred - 1, self._committed, now - self._deadlines.start)
        return backoff.usual(message.receive_count, chance)

    def _log(self, message: Delivery, delay: int | None) -> None:
        result = message.result
        details: dict[str, Any] = {
            "consumer": self._settings.name,
            "message_id": message.id,
            "outcome": result.outcome.value,
            "error_type": result.error_type,
            "reason": result.reason,
            "where": result.where,
            "key": result.key,
            "receipt_id": result.key,  # as on the handler's own lines
            "attempt": message.receive_count,
            "returns_in": delay,
        }
        if result.outcome is Outcome.DISCARDED:
            self._logger.info("Message discarded", extra=details)
        else:
            details["frames"] = frames(result.error) or None
            error = result.error if self._settings.log_content else None
            self._logger.warning("Message failed", extra=details, exc_info=error)

    def summarise(
        self, messages: Sequence[Delivery], troubles: Counter[Trouble], publishing: int
    ) -> None:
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
        if publishing:
            counts["Publishing"] = publishing
        # An alarm expects the relay to run after each Publishing. It may have run already, so the
        # metrics are dated at the start of the invocation, as Lambda's own are.
        telemetry.emit(self._settings.name, counts, at=messages[0].at)


def _counts_as_stuck(message: Delivery, delay: int) -> bool:
    """Whether it has been failing for minutes, or is now put off for long.

    A message counts at most once in an alarm's period. Its retries can then never add up to look
    like many failing messages.
    """
    due = message.first_received + STUCK_SECONDS
    last_failure = message.history.time if message.history else 0
    counted = last_failure + 1 > due and message.at - last_failure <= STUCK_PERIOD
    return (message.at >= due or delay > STUCK_PERIOD) and not counted


def _entry(message: Delivery, **fields: Any) -> tuple[str, dict[str, Any]]:
    return message.queue, {"ReceiptHandle": message.record.get("receiptHandle"), **fields}
