"""One message of the event, with what its earlier receives have left behind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from onceward._core.decoding.envelopes import Payload
from onceward._core.progress import Progress
from onceward._core.stored.failure_records import FailureRecord
from onceward.errors import OncewardError
from onceward.message import system_attribute
from onceward.outcomes import Outcome, Result

if TYPE_CHECKING:
    from onceward._core.tasks import Task

# A message with several tasks takes the outcome that comes first here. So it is acknowledged only
# if every task is.
_PRECEDENCE = (
    Outcome.UNKNOWN,
    Outcome.FAILED,
    Outcome.DEFERRED,
    Outcome.POISON,
    Outcome.HELD,
    Outcome.COMMITTED,
    Outcome.DISCARDED,
    Outcome.DUPLICATE,
    Outcome.IGNORED,
)
NOT_ITS_FAULT = (Outcome.HELD, Outcome.DEFERRED)
# How many characters of large messages may be in each of these at a time: the window, the decoded
# messages that wait for it, and the errors of those that failed. An event has at most 6 MB, so
# only payloads from S3 and decoded bodies can reach it.
ROOM = 8 * 1024 * 1024
MAX_RECEIPTS = 100  # in a failure record, besides those that have calls


@dataclass(slots=True, eq=False)
class Delivery:
    record: Mapping[str, Any]
    id: str
    queue: str
    receive_count: int
    group: str | None  # only on a FIFO queue, where it orders messages
    at: float  # when this invocation began, as `time.time()`
    tasks: list[Task] = field(default_factory=list)
    progress: Progress | None = None  # if it has many records; `tasks` then holds only some
    size: int = 0  # in characters, of what was fetched or decoded for it
    given: Payload | None = None  # if it came by no queue

    history: FailureRecord | None = None
    history_lost: bool = False  # it may have a failure record, which could not be read
    verdict: bool = False  # it is stored that this message will never run again
    unrecognised: bool = False  # the model or the table of types has rejected it this time
    overran: bool = False  # its handler was interrupted in this invocation
    behind: Delivery | None = None  # the message of its group that it is held behind

    @classmethod
    def of(cls, record: Mapping[str, Any], now: float) -> Delivery:
        queue = record["eventSourceARN"]
        count = int(system_attribute(record, "ApproximateReceiveCount") or 1)
        name = system_attribute(record, "MessageGroupId")
        group = f"{queue} {name}" if queue.endswith(".fifo") else None
        return cls(record, record["messageId"], queue, count, group, now)

    def milliseconds(self, attribute: str) -> int:
        """One of SQS's timestamps. An event that was written by hand may lack it."""
        text = system_attribute(self.record, attribute) or ""
        return int(text) if text.isdecimal() else int(self.at * 1000)

    @property
    def first_received(self) -> float:
        return self.milliseconds("ApproximateFirstReceiveTimestamp") / 1000

    @property
    def first_failure(self) -> tuple[int, float]:
        """On which receive and at what time it first failed by itself, if it fails now."""
        past = self.history
        waited = past and self.group and past.outcome in NOT_ITS_FAULT
        # A follower's wait for a deploy runs while it is held. No other wait does.
        if past and past.first_failure and (self.unrecognised or not waited):
            return past.first_failure, past.failing_since
        if waited:
            return self.receive_count, self.at
        return 1, self.first_received

    @property
    def deaths(self) -> int:
        """How often the process is known to have ended while this message ran."""
        return self.history.deaths + self.history.running if self.history else 0

    @property
    def overruns(self) -> int:
        return self.history.overruns if self.history else 0

    @property
    def unreported(self) -> int:
        """How many of its latest receives left no failure record, as when the process dies."""
        if self.history is None:
            return 0 if self.history_lost else self.receive_count - 1
        return max(self.receive_count - 1 - self.history.attempt, 0)

    @property
    def receipts(self) -> dict[str, str]:
        """Its tasks' receipt ids, each with its fingerprint."""
        found = dict(islice((task.identity for task in self.tasks if task.identity), MAX_RECEIPTS))
        return found or (self.history.receipts if self.history else {})

    def all_receipts(self) -> dict[str, str]:
        """Those, and then the others that may have calls, such as one that no longer parses."""
        own, partly = self.receipts, not all(task.identity for task in self.tasks)
        earlier = self.history.receipts if self.history and partly else {}
        return own | (self.progress.called if self.progress else earlier) | own

    def fold(self) -> None:
        """Keep memory and the time for each task from growing with the number of records."""
        if self.progress is not None:
            self.tasks = self.progress.fold(self.tasks)

    def drop_tracebacks(self) -> None:
        """An error keeps its message in memory, through its frames or as `JSONDecodeError.doc`."""
        for task in self.tasks:
            if (result := task.result) and (error := result.error):
                for link in ("__traceback__", "__cause__", "__context__"):
                    object.__setattr__(error, link, None)  # the error may be a frozen dataclass
                if not isinstance(error, OncewardError):
                    task.held = replace(result, error=OncewardError(result.reason))

    @property
    def result(self) -> Result:
        if len(self.tasks) == 1 and self.progress is None:
            return self.tasks[0].result or Result(self.id, Outcome.UNKNOWN)
        results = {task: task.result or Result(self.id, Outcome.UNKNOWN) for task in self.tasks}
        task = min(results, key=lambda task: _PRECEDENCE.index(results[task].outcome))
        result, progress = results[task], self.progress
        if progress is None or result.error is None or task not in progress.places:
            return result
        place = f"record {progress.places[task] + 1} of {progress.count}"
        return replace(result, reason=f"{place}: {result.reason}")
