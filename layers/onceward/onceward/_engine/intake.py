"""Turns a message into its tasks, and judges a task against a receipt that is already stored."""

from __future__ import annotations

from decimal import Decimal
from functools import partial

from onceward._decode import envelopes
from onceward._dynamodb import receipts
from onceward._dynamodb.cache import ItemCache
from onceward._dynamodb.receipts import Idempotency
from onceward._engine.history import History, why_barred
from onceward._engine.received import Received
from onceward._engine.settings import Settings
from onceward._engine.settling import Settler
from onceward._engine.states import FAILING, Subject, Task
from onceward._engine.timer import Timer
from onceward._staging.calls import Memory
from onceward._staging.endings import Failed
from onceward.errors import InvalidMessage, OncewardError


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

    def open(self, message: Received) -> list[Task]:
        barred = why_barred(message)
        if barred and not message.receipts:  # it has never parsed, so parsing may be what kills
            return [_failing(message, barred)]
        # Validators are the user's code too, and can end the process. But a single death is far
        # more likely the handler's doing, so this mark is made only after a second.
        if not barred and (message.deaths or message.unreported > 1):
            self._history.mark(message)
        try:
            payloads = envelopes.unwrap(message.record)
        except InvalidMessage as error:
            return [_failing(message, error)]
        except (AttributeError, LookupError, TypeError, ValueError):
            return [_failing(message, InvalidMessage("its envelope or attributes are malformed"))]
        if not payloads:  # a service's own test event
            self._settler.acknowledge(task := Task(message), None)
            return [task]
        return [self._parse(Task(message), payload) for payload in payloads]

    def _parse(self, task: Task, payload: envelopes.Payload) -> Task:
        ending = self._timer.watch(task).call(partial(self._identify, task, payload))
        if ending is not None:  # if time ran out, the task is left to be deferred
            task.subject = None
        if isinstance(ending, Failed):
            task.move(FAILING, Failed(ending.error, certain=True))
        return task

    def _identify(self, task: Task, payload: envelopes.Payload) -> None:
        parsed = self._settings.handlers.parse(payload)
        identity = self._idempotency.identify(parsed.handler.prefix, parsed.key, parsed.fingerprint)
        receipt = self._settings.table[identity.id]
        calls = Memory(receipt, Decimal(task.message.milliseconds("SentTimestamp")))
        task.subject = Subject(parsed, identity, receipt, calls)
        task.identity = identity.id, identity.fingerprint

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
                task.move(FAILING, Failed(error, certain=True))
            return False
        return True


def _failing(message: Received, error: OncewardError) -> Task:
    task = Task(message)
    task.move(FAILING, Failed(error, certain=True))
    return task
