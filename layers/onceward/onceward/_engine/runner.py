"""Runs the user's code for one message: under Powertools, the alarm and, if need be, a mark."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from onceward._aws.source_queue import Policies
from onceward._decode import envelopes
from onceward._dynamodb import actions, receipts
from onceward._dynamodb.store import Store
from onceward._engine.alarm import Alarm, TimeUp
from onceward._engine.history import DIED, History
from onceward._engine.settings import Settings
from onceward._engine.timing import Budget
from onceward._engine.work import Delivery, Failure, Subject, Unit
from onceward._outbox import outgoing
from onceward._staging.calls import Calls, Uncertain
from onceward._staging.draft import Aborted, Draft, Stale, Wanted
from onceward._staging.view import View
from onceward.errors import (
    Discard,
    HandlerTimeout,
    Interrupt,
    InvalidMessage,
    OncewardError,
    Poison,
    ProcessDied,
    StoreError,
    UsageError,
)
from onceward.message import Message, system_attribute
from onceward.tables import Item
from onceward.transaction import Transaction

T = TypeVar("T")

MAX_GATHERS = 3
GATHER_SECONDS = 0.005  # a run that has taken longer than a read is not worth repeating
# A process can die for other reasons, so one death convicts nobody. A FIFO message gets fewer
# chances, as each costs its followers a receive.
CONVICTING_DEATHS, CONVICTING_DEATHS_FIFO = 3, 2


class Unlucky(Interrupt):
    """Time ran out on a run that had not been slow."""


class Runner:
    def __init__(
        self, settings: Settings, context: Any, budget: Budget, history: History, policies: Policies
    ) -> None:
        self._settings = settings
        self._budget = budget
        self._history = history
        self._policies = policies
        self._receipts = receipts.Receipts(settings.keep_seconds, context)
        self._calls = Calls(settings.table.name, settings.keep_seconds, context)
        self._longest = 0.0
        self.alarm = Alarm()
        self.patient = False  # a handler may take all the time that is left

    def parse(self, delivery: Delivery) -> list[Unit]:
        """A test event has no units."""
        barred = _barred(delivery)
        if barred and not delivery.receipts:  # parsing may be what kills
            return [Unit(delivery, failure=Failure(barred, confirmed=True))]
        # Validators are the user's code too. One death is far more likely the handler's doing.
        if not barred and (delivery.deaths or delivery.unexplained > 1):
            self._history.mark(delivery)
        try:
            payloads = envelopes.unwrap(delivery.record)
        except (InvalidMessage, AttributeError, LookupError, TypeError, ValueError) as error:
            known = isinstance(error, InvalidMessage)
            failure = error if known else InvalidMessage("its envelope or attributes are malformed")
            return [Unit(delivery, failure=Failure(failure, confirmed=True))]
        return [self._parse(Unit(delivery), payload) for payload in payloads]

    def _parse(self, unit: Unit, payload: envelopes.Payload) -> Unit:
        try:
            parse = partial(self._settings.handlers.parse, payload)
            parsed = self._timed(unit, parse, Draft(View(Store())))
            identity = self._receipts.identify(
                parsed.handler.prefix, parsed.key, parsed.fingerprint
            )
            unit.subject = Subject(parsed, identity, self._settings.table[identity.id])
            unit.identity = identity.id, identity.fingerprint
        except Unlucky:
            pass
        except (Exception, SystemExit) as error:
            unit.failure = Failure(error, confirmed=True)
        return unit

    def is_duplicate(self, unit: Unit, subject: Subject, store: Store) -> bool:
        """Has Powertools judge the stored record. It may instead fail the unit, or have lapsed."""

        def lapsed() -> None:
            raise Stale

        try:
            self._receipts.run(subject.identity, store.known[subject.receipt], lapsed)
        except Stale:
            return False
        except Exception as error:
            unit.failure = Failure(error, confirmed=True)
            return False
        return True

    def run(self, unit: Unit, subject: Subject, view: View, gather: bool) -> Item | None:
        """Gives the unit a plan or a failure, or neither if it must run again.

        Returns the item, if that is because it waits for a read.
        """
        delivery, store = unit.delivery, view.store
        if barred := _barred(delivery):
            unit.failure = Failure(barred)
            return None
        careful = bool(delivery.deaths or delivery.unexplained)
        self._history.mark(delivery if careful else None)
        gather = gather and not (careful or unit.calls) and unit.gathers < MAX_GATHERS
        until = time.monotonic() + GATHER_SECONDS if gather else 0
        draft = Draft(view, gather_until=until, certain=unit.calls)
        try:
            if unit.calls:
                store.read(subject.receipt)
            self._plan(unit, subject, draft, store)
        except Wanted as wanted:
            unit.gathers += 1
            return wanted.item
        except Uncertain:
            unit.calls = True
        except (Stale, Unlucky):
            pass
        except HandlerTimeout as error:
            unit.failure = Failure(error)  # never doubted: a second run would take its mates' time
        except (Exception, SystemExit) as error:
            unit.failure = Failure(error, draft.plan(with_writes=False))
        if draft.declined:
            self._settings.declines.seen()
        return None

    def _plan(self, unit: Unit, subject: Subject, draft: Draft, store: Store) -> None:
        unit.discarded = None
        stored = store.known.get(subject.receipt)
        record = self._receipts.run(
            subject.identity, stored, partial(self._handle, unit, subject, draft)
        )
        if record is None:  # a duplicate, as the next pass will find
            return
        extras: dict[str, Any] = {"message_id": unit.delivery.id}
        if unit.discarded:
            extras["discarded"] = True
        elif draft.outbox:
            extras[outgoing.ATTRIBUTE] = outgoing.join(draft.outbox)
        plan = draft.plan(with_writes=not unit.discarded)
        plan.changes[subject.receipt] = receipts.change(record, stored, extras)
        actions.measure(plan)
        unit.plan = plan

    def _handle(self, unit: Unit, subject: Subject, draft: Draft) -> None:
        delivery, parsed = unit.delivery, subject.parsed
        message = Message(
            delivery.id,
            delivery.receive_count,
            system_attribute(delivery.record, "MessageGroupId"),
            delivery.record,
            parsed.payload.attributes,
            partial(self._policies.is_last, delivery.queue, delivery.receive_count),
        )
        limit = self._settings.max_age
        if limit and message.sent_at and datetime.now(UTC) - message.sent_at > limit:
            raise Poison(f"the message is older than max_age ({limit})")
        tx = Transaction(draft, message, subject.identity.id, self._calls)
        try:
            returned = self._timed(
                unit, lambda: parsed.handler.function(parsed.message(), tx), draft
            )
        except Discard as discard:
            unit.discarded = discard
            return
        if inspect.isawaitable(returned) or inspect.isgenerator(returned):
            raise UsageError("the handler returned before doing its work: it must not be async")
        if draft.ambiguous:
            raise UsageError(
                "ConditionFailed was caught while earlier effects were staged, so it is unclear "
                "whether they should commit: put what belongs together in `with tx.savepoint():` "
                "inside the `try`"
            ).with_traceback(draft.ambiguous.__traceback__)

    def _timed(self, unit: Unit, function: Callable[[], T], draft: Draft) -> T:
        """An interrupt decides how a run ends, whatever the user's code made of it."""
        start = time.monotonic()
        # One that keeps hanging has had its chances, and its followers may have only this one.
        hangs = unit.delivery.overruns > 1 and unit.delivery.lane is not None
        part = 1 if self.patient else 1 / 4 if hangs else 2 / 3
        seconds = self._budget.share(start, part, self._longest)
        try:
            returned = self.alarm.call(function, seconds, draft.stop)
        except (Exception, SystemExit, Interrupt):
            if draft.stopped is None:
                raise
        finally:
            draft.closed = True
            took = time.monotonic() - start
            if not isinstance(draft.stopped, TimeUp):
                self._longest = max(self._longest, took)
        if draft.stopped is not None:
            raise self._ending(unit, draft.stopped, took)
        return returned

    def _ending(self, unit: Unit, interrupt: Interrupt, took: float) -> BaseException:
        error: OncewardError
        if isinstance(interrupt, Aborted):
            error = interrupt.error
        elif not isinstance(interrupt, TimeUp):
            return interrupt
        elif took < self._budget.fair_time(self._longest):
            return Unlucky()
        else:
            unit.delivery.overran = True
            error = HandlerTimeout(f"the handler was interrupted after {took:.1f} s")
        return error.with_traceback(interrupt.__traceback__)


def _barred(delivery: Delivery) -> OncewardError | None:
    """Why it must not run, if its history says so."""
    if delivery.history is not None and delivery.history.verdict:
        return Poison(str(delivery.history.reason))
    if delivery.history_lost and delivery.lane:
        return StoreError("its failure record, which may bar it from running, could not be read")
    if delivery.deaths >= (CONVICTING_DEATHS_FIFO if delivery.lane else CONVICTING_DEATHS):
        return ProcessDied(f"{DIED}, {delivery.deaths} times")
    return None
