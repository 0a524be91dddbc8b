"""Turns a message into its tasks, and judges a task against a receipt that is already stored."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial

from onceward._aws import telemetry
from onceward._core.calls.ledger import Memory
from onceward._core.decoding import envelopes, records
from onceward._core.decoding.envelopes import Payload
from onceward._core.decoding.handlers import Handler, Parsed
from onceward._core.decoding.records import Records
from onceward._core.deliveries import MAX_RECEIPTS, ROOM, Delivery
from onceward._core.endings import Ending, Failed, Paused
from onceward._core.intake.fetching import Fetcher
from onceward._core.outcomes.history import History, why_barred
from onceward._core.outcomes.settling import Settler, is_unrecognised
from onceward._core.progress import Progress
from onceward._core.running.timer import Timer
from onceward._core.settings import Settings
from onceward._core.stored import receipts
from onceward._core.stored.receipts import Idempotency
from onceward._core.tasks import FAILING, Subject, Task
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward.errors import Discard, KeyReused, OncewardError


class _Lapsed(Exception):
    """The record expired between our look at it and Powertools'."""


class Intake:
    def __init__(
        self,
        settings: Settings,
        cache: ItemCache,
        idempotency: Idempotency,
        history: History,
        settler: Settler,
        timer: Timer,
    ) -> None:
        self._settings = settings
        self._cache = cache
        self._idempotency = idempotency
        self._history = history
        self._settler = settler
        self._timer = timer
        self._fetcher = Fetcher(settings, timer.deadlines.run_by)
        self._warned: set[Handler] = set()

    def expect(self, messages: Iterable[Delivery]) -> None:
        """These will be opened next, so their payloads can be fetched together."""
        self._fetcher.expect(each for each in messages if not why_barred(each))

    def open(self, message: Delivery) -> list[Task]:
        """Its tasks. A message of many records gets its `progress` instead: see `go_on`."""
        barred = why_barred(message)
        # A barred message is parsed in case it is a duplicate, unless that may be what kills.
        if barred and (not message.receipts or self._settings.decode):
            return [_failing(message, barred)]
        self._mark(message)
        if message.given:
            return [
                self._parse(Task(message), partial(self._settings.handlers.parse, message.given))
            ]
        try:
            payload = envelopes.opened(message.record)
            if pointer := payload.pointer(self._settings.payload_buckets):
                if barred:
                    return [_failing(message, barred)]
                data = self._fetcher.take(message, pointer)
                message.size = len(data)
                envelopes.fetched(payload, data)
                del data
            if self._settings.decode:
                return self._decode(Task(message), payload, self._settings.decode)
            return self._tasks(message, records.undecoded(payload))
        except OncewardError as error:
            return [_failing(message, error)]

    def _mark(self, message: Delivery) -> None:
        # Validators are the user's code too, and can end the process. But a single death is far
        # more likely the handler's doing, so this mark is made only after a second.
        if (message.deaths or message.unreported > 1) and not why_barred(message):
            self._history.mark(message)

    def _decode(self, task: Task, payload: Payload, decode: records.Decode) -> list[Task]:
        handlers, limit = self._settings.handlers, self._settings.max_payload_bytes
        found: list[Records] = []

        def run() -> None:
            found.append(records.decoded(payload, decode, limit, handlers.take_lists))

        ending = self._timer.watch(task).call(run)
        message = task.message
        if ending is None:
            message.size = max(message.size, found[0].size)
            return self._tasks(message, found.pop())
        if isinstance(ending, Failed) and isinstance(ending.error, Discard):
            return [self._parse(task, partial(handlers.nothing, payload, ending.error))]
        message.size = max(message.size, ROOM // 4)  # nobody knows how much it had unpacked
        return [_ended(task, ending)]

    def _tasks(self, message: Delivery, found: Records) -> list[Task]:
        if not found:  # a service's own test event
            self._settler.acknowledge(task := Task(message), None)
            return [task]
        if len(found) > (1 if self._settings.decode else MAX_RECEIPTS):
            message.progress = Progress(found, message.history)
            return []
        return [self._record(message, found, at) for at in range(len(found))]

    def _record(self, message: Delivery, found: Records, at: int) -> Task:
        parse = self._settings.handlers.parse
        return self._parse(Task(message), lambda: parse(found[at]), alone=len(found) == 1)

    def go_on(self, message: Delivery, count: int, characters: int, seconds: float) -> list[Task]:
        """Tasks for the message's next records, until any of the measures is used up."""
        progress = message.progress
        assert progress is not None
        message.fold()
        self._mark(message)
        tasks: list[Task] = []
        until = min(time.monotonic() + seconds, self._timer.deadlines.run_by)
        while progress.left and len(tasks) < count and characters > 0 and time.monotonic() < until:
            found, at = progress.next()
            tasks.append(task := self._record(message, found, at))
            progress.places[task] = at
            characters -= found.size_at(at)
        message.tasks += tasks
        return tasks

    def _parse(self, task: Task, parse: Callable[[], Parsed], *, alone: bool = True) -> Task:
        ending = self._timer.watch(task, alone=alone).call(partial(self._identify, task, parse))
        return task if ending is None else _ended(task, ending)

    def _identify(self, task: Task, parse: Callable[[], Parsed]) -> None:
        parsed = parse()
        identity = self._idempotency.identify(parsed.handler.prefix, parsed.key, parsed.fingerprint)
        receipt = self._settings.table[identity.id]
        sent = Decimal(task.message.milliseconds("SentTimestamp"))
        calls = Memory(receipt, identity.fingerprint, sent)
        calls.presumed_new = (
            task.message.receive_count == 1 and not self._settings.recent.duplicates
        )
        habits = self._settings.recent.habits[parsed.handler]
        task.subject = Subject(parsed, identity, receipt, calls, habits)
        task.identity = identity.id, identity.fingerprint
        if parsed.fingerprint_missed and parsed.handler not in self._warned:
            self._warned.add(parsed.handler)
            telemetry.logger(self._settings.name).warning(
                "Fingerprint found nothing, so the whole body counts",
                extra={
                    "consumer": self._settings.name,
                    "message_id": task.message.id,
                    "handler": parsed.handler.name,
                    "expression": parsed.handler.fingerprint and parsed.handler.fingerprint.label,
                },
            )

    def settle_early(self, task: Task) -> bool:
        """Finish a task that need not run: a duplicate, or one whose FIFO group has stopped.

        The receipt is judged first. Only a stored one counts, never one that is merely staged.
        """
        stored = self._cache.known.get(task.subject.receipt) if task.subject else None
        if receipts.is_live(stored) and self._is_duplicate(task):
            if task.message.receive_count == 1 and not task.tries.unanswered:
                self._settings.recent.saw_duplicate()
            self._settler.acknowledge(task, stored)
        elif self._settler.is_held(task):
            self._settler.hold(task)
        return task.result is not None

    def _is_duplicate(self, task: Task) -> bool:
        """Powertools judges the record. If the key is reused or in progress, the task fails."""
        subject = task.subject
        assert subject is not None
        stored = self._cache.known[subject.receipt] or {}

        def lapsed(claim: object) -> None:
            raise _Lapsed

        try:
            self._idempotency.run(subject.identity, stored, lapsed)
            receipts.check_event_type(stored, subject.parsed.event_type)
        except _Lapsed:
            return False
        except Exception as error:
            if not (task.state is FAILING and task.failure.certain):
                receipts.limit_claim(subject.receipt, stored)
                differs = stored.get("validation") != subject.identity.fingerprint
                if differs and isinstance(error, KeyReused):
                    error = _explained(subject.parsed)
                task.move(FAILING, Failed(error, certain=True))
            return False
        return True


def _explained(parsed: Parsed) -> KeyReused:
    handler = parsed.handler
    if handler.fingerprint is None:
        advice = "If a resend may differ so, name the fields that must agree in fingerprint="
    elif parsed.fingerprint_missed:
        advice = f"{handler.fingerprint.label} found nothing, so the whole body counts"
    else:
        advice = f"They are compared by {handler.fingerprint.label}"
    return KeyReused(f"{receipts.KEY_REUSED}. {advice}")


def _ended(task: Task, ending: Ending) -> Task:
    """The user's code gave the task no subject. If time ran out, it is left to be deferred."""
    task.subject = None
    if isinstance(ending, Failed | Paused):
        task.move(FAILING, Failed(ending.error, certain=True))
        task.message.unrecognised |= is_unrecognised(ending.error)
    return task


def _failing(message: Delivery, error: OncewardError) -> Task:
    task = Task(message)
    task.move(FAILING, Failed(error, certain=True))
    return task
