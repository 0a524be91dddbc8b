"""Turns a message into its tasks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial

from onceward._aws import telemetry
from onceward._core.boundary.endings import Ending, Failed, Paused
from onceward._core.calls.ledger import Memory
from onceward._core.decoding import envelopes, records
from onceward._core.decoding.envelopes import Payload
from onceward._core.decoding.handlers import Handler, Parsed
from onceward._core.decoding.records import Unpacked
from onceward._core.decoding.routing import ServiceTest
from onceward._core.deliveries import MAX_RECEIPTS, ROOM, Delivery, Progress
from onceward._core.history import History
from onceward._core.intake.fetching import Fetcher
from onceward._core.order import why_barred
from onceward._core.outcomes import observing
from onceward._core.running.timer import Timer
from onceward._core.settings import Settings
from onceward._core.source import Source
from onceward._core.stored.receipts import Idempotency
from onceward._core.tasks import Subject, Task
from onceward.errors import Discard, OncewardError, is_unrecognised


class Intake:
    def __init__(
        self,
        settings: Settings,
        source: Source,
        idempotency: Idempotency,
        history: History,
        timer: Timer,
        new_task: Callable[[Delivery], Task],
    ) -> None:
        self._settings, self._source, self._idempotency = settings, source, idempotency
        self._history, self._timer, self._new_task = history, timer, new_task
        self._fetcher = Fetcher(settings, source, timer.deadlines.run_by)
        self._warned: set[Handler] = set()
        self._parsed: list[tuple[Task, Parsed]] = []  # until `identify` is called

    def expect(self, messages: Iterable[Delivery]) -> None:
        """These will be opened next, so their payloads can be fetched together."""
        self._fetcher.expect(each for each in messages if not why_barred(each))

    def open(self, message: Delivery) -> list[Task]:
        """Its tasks. A message of many records gets its `progress` instead: see `go_on`."""
        barred = why_barred(message)
        # A barred message is parsed in case it is a duplicate, unless that may be what kills.
        if barred and (not message.receipts or self._settings.decode or message.moved):
            return [self._failing(message, barred)]
        if message.replayed:
            self._mark(message)
        try:
            payload = self._source.open(message)
            message.attributes = payload.attributes
            observing.begin(self._settings, self._source, message)
            if message.bare:
                return self._tasks(message, records.whole(payload))
            if pointer := payload.pointer(self._settings.payload_buckets):
                if barred:
                    return [self._failing(message, barred)]
                data = self._fetcher.take(message, pointer)
                message.size = len(data)
                payload = envelopes.fetched(payload, data)
                message.attributes = payload.attributes
                del data
            if self._settings.decode:
                return self._decode(self._new_task(message), payload, self._settings.decode)
            return self._tasks(message, records.undecoded(payload))
        except OncewardError as error:
            return [self._failing(message, error)]

    def _mark(self, message: Delivery) -> None:
        # Validators are the user's code too, and can end the process. So write a mark before
        # parsing, as we do before running a handler, for the next receive to tell which message
        # did it. One death is far more likely a handler's doing, so this waits for a second.
        if (message.deaths or message.unreported > 1) and not why_barred(message):
            self._history.mark(message)

    def _decode(self, task: Task, payload: Payload, decode: records.Decode) -> list[Task]:
        handlers, limit = self._settings.handlers, self._settings.max_payload_bytes
        found: list[Unpacked] = []

        def run() -> None:
            found.append(records.decoded(payload, decode, limit, handlers.take_lists))

        ending = self._timer.watch(task).call(run)
        message = task.message
        if ending is None:
            message.size = max(message.size, found[0].size)
            return self._tasks(message, found.pop())
        if isinstance(ending, Failed) and isinstance(ending.error, Discard):
            return [self._parse(task, partial(handlers.nothing, message.id, ending.error))]
        message.size = max(message.size, ROOM // 4)  # nobody knows how much it had unpacked
        return [_ended(task, ending)]

    def _tasks(self, message: Delivery, found: Unpacked) -> list[Task]:
        if not (count := len(found)):
            ignore = partial(self._settings.handlers.nothing, message.id, ServiceTest())
            return [self._parse(self._new_task(message), ignore)]
        if count > (1 if self._settings.decode else MAX_RECEIPTS):
            message.progress = Progress(found, message.history)
            return []
        return [self._record(message, found, at, alone=count == 1) for at in range(count)]

    def _record(self, message: Delivery, found: Unpacked, at: int, *, alone: bool = False) -> Task:
        parse = self._settings.handlers.parse
        return self._parse(self._new_task(message), lambda: parse(found[at]), alone=alone)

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
        parsed = self._timer.watch(task, alone=alone).call(parse)
        if not isinstance(parsed, Parsed):
            return _ended(task, parsed)
        self._parsed.append((task, parsed))
        return task

    def identify(self) -> None:
        """Give its subject to each task that has been parsed. None is of any use before then."""
        for task, parsed in self._parsed:
            try:
                self._identify(task, parsed)
            except Exception as error:
                _ended(task, Failed(error))
        self._parsed.clear()

    def _identify(self, task: Task, parsed: Parsed) -> None:
        identity = self._idempotency.identify(parsed.handler.prefix, parsed.key, parsed.fingerprint)
        calls = Memory(
            identity.id, identity.fingerprint, Decimal(task.message.time), task.message.trace
        )
        task.subject = Subject(parsed, identity, calls)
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

    def _failing(self, message: Delivery, error: OncewardError) -> Task:
        task = self._new_task(message)
        task.on(Failed(error, certain=True))
        return task


def _ended(task: Task, ending: Ending) -> Task:
    """The user's code gave the task no subject. If time ran out, it is left to be deferred."""
    task.subject = None
    if isinstance(ending, Failed | Paused):
        task.on(Failed(ending.error, certain=True))
        task.message.unrecognised |= is_unrecognised(ending.error)
    return task
