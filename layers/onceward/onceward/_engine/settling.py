"""Gives each unit its outcome, and decides whether its FIFO group goes on."""

from __future__ import annotations

import traceback

from onceward._aws.source_queue import Policies
from onceward._data import reasons
from onceward._engine.history import History
from onceward._engine.settings import Settings
from onceward._engine.work import Delivery, Unit
from onceward.errors import Poison, Retry
from onceward.outcomes import Outcome, Result


class Settler:
    def __init__(
        self, settings: Settings, deliveries: list[Delivery], history: History, policies: Policies
    ) -> None:
        self._settings = settings
        self._history = history
        self._policies = policies
        self._last = {delivery.lane: delivery for delivery in deliveries}
        # For each FIFO group that has stopped, the message that it stopped at.
        self.halted: dict[str | None, Delivery] = {}

    def settle(self, unit: Unit, outcome: Outcome, error: BaseException | None = None) -> None:
        error_type = reason = where = None
        if error is not None:
            error_type = type(error).__name__
            handler = unit.subject.parsed.handler if unit.subject else None
            words = handler.schema_words if handler else set()
            reason = reasons.of_error(error, words, self._settings.log_content)
            where = reasons.where(error, handler.function) if handler else None
            traceback.clear_frames(error.__traceback__)  # their locals hold the whole run
        elif outcome is Outcome.DEFERRED:
            reason = "the invocation ran out of time before this message was done"
        elif outcome is Outcome.HELD:
            head = unit.delivery.behind or unit.delivery  # or behind a record of its own
            reason = f"it waits behind message {head.id} of its group"
        key = unit.identity and unit.identity[0]
        unit.result = Result(unit.delivery.id, outcome, key, error_type, reason, where, error)
        unit.subject = unit.plan = unit.failure = None  # a large batch need not keep them

    def committed(self, unit: Unit) -> None:
        self.settle(
            unit, Outcome.DISCARDED if unit.discarded else Outcome.COMMITTED, unit.discarded
        )

    def hold(self, unit: Unit) -> None:
        unit.delivery.behind = self.halted[unit.delivery.lane]
        self.settle(unit, Outcome.HELD)

    def fail(self, unit: Unit, error: BaseException, *, confirmed: bool) -> None:
        """Every earlier unit of its FIFO group must have been settled."""
        if unit.unanswered:
            outcome = Outcome.UNKNOWN
        elif confirmed and self._is_poison(error):
            outcome = Outcome.POISON
        else:
            outcome = Outcome.FAILED
        self.settle(unit, outcome, error)
        delivery = unit.delivery
        if delivery.lane is None:
            return
        for sibling in delivery.units:
            if sibling.result is None:
                self.settle(sibling, Outcome.HELD)
        certain = not any(sibling.unanswered for sibling in delivery.units)
        if not (certain and self._is_doomed(delivery, outcome)):
            self.halted[delivery.lane] = delivery

    def abandon(self, unit: Unit) -> None:
        """Time is up. Units must come in their order."""
        delivery = unit.delivery
        error = unit.failure.error if unit.failure else unit.setback
        if unit.unanswered:
            self.settle(unit, Outcome.UNKNOWN, unit.setback)
        elif delivery.lane in self.halted:
            self.hold(unit)
        else:
            self.settle(unit, Outcome.FAILED if error else Outcome.DEFERRED, error)
        if delivery.lane is not None:
            self.halted.setdefault(delivery.lane, delivery)

    def _is_poison(self, error: BaseException) -> bool:
        listed = isinstance(error, self._settings.poison) and not isinstance(error, Retry)
        return listed or isinstance(error, Poison)

    def _is_doomed(self, delivery: Delivery, outcome: Outcome) -> bool:
        """Whether it is certain to be dead-lettered, so that its followers need not wait."""
        if delivery.verdict:
            return True
        if self._last[delivery.lane] is delivery:  # no follower is here to ask for
            return False
        limit = self._policies.max_receives(delivery.queue)
        if limit is None:
            return False
        return delivery.receive_count >= limit or (
            outcome is Outcome.POISON and self._history.bind(delivery)
        )
