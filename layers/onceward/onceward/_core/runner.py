"""One run of a handler, under Powertools' idempotency, from its message to its ending."""

from __future__ import annotations

import inspect
import random
import threading
import time
import weakref
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from onceward._aws import telemetry
from onceward._concurrency import pauses
from onceward._core import replies, wrappers
from onceward._core.boundary import leftovers, reentry
from onceward._core.boundary.endings import Again, Ending, Failed, Paused, Staged
from onceward._core.calls.calls import Calls
from onceward._core.calls.ledger import Tools
from onceward._core.decoding.handlers import Returns
from onceward._core.order import Groups
from onceward._core.running.timer import Timer, Watch
from onceward._core.settings import Settings
from onceward._core.source import Source
from onceward._core.store import Attempt
from onceward._core.stored import receipts
from onceward._core.stored.receipts import Idempotency
from onceward._core.stored.records import Record
from onceward._core.tasks import Subject, Task
from onceward._core.transaction import Makings
from onceward._outbox import outgoing, publishing
from onceward.errors import Discard, HandlerTimeout, Pause, Poison, UsageError
from onceward.message import Message


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What all the runs of one invocation share."""

    settings: Settings
    source: Source
    groups: Groups
    timer: Timer
    tools: Tools


class Run:
    def __init__(self, around: Surroundings, watch: Watch, attempt: Attempt) -> None:
        assert watch.task.subject is not None
        self._around, self._attempt = around, attempt
        self._task, self._subject = watch.task, watch.task.subject
        self._handler = self._subject.parsed.handler.function
        self._calls = Calls(
            self._subject.calls, watch.gate, attempt.scopes, attempt, around.tools, self._handler
        )
        self._discarded: Discard | None = None
        self.watch = watch
        self.is_async = self._handler in around.settings.async_handlers
        self.thread: int | None = None

    def execute(self) -> Ending:
        """Call it in a context of its own, so that what it sets does not reach the next run."""
        self.thread = threading.get_ident()
        telemetry.tag_logs(message_id=self._task.message.id, receipt_id=self._calls.receipt_id)
        if trace := self._task.message.trace:
            trace.make_current()
        if self._task.refusal:
            return self._attempt.run(partial(self._take_back, self._task.refusal))
        ending = self._attempt.run(partial(self.watch.call, self._stage))
        if isinstance(ending, Staged):
            return ending
        if isinstance(ending, Failed | Paused):
            self._calls.after_failure()
        # A run that hung is not tried again in this invocation, whatever it read.
        if isinstance(ending, Failed) and not isinstance(ending.error, HandlerTimeout):
            relied_on = self._attempt.relied_on()
            return replace(ending, relied_on=relied_on, in_doubt=bool(self._calls.doubts))
        return ending

    def conclude(self, ending: Ending) -> None:
        """Called once, on the core's own thread. The handler may still be running on another."""
        if self.watch.needs_a_thread:
            self._around.settings.threading_handlers.add(self._handler)
        self._task.on(self._pause(ending.error) if isinstance(ending, Paused) else ending)
        self._attempt.ended(ending)

    def _pause(self, error: Pause) -> Failed | Again:
        around, task = self._around, self._task
        task.pauses, task.setback = task.pauses + 1, error
        # On its last chance, pausing would leave its followers to be dead-lettered without a run.
        # And the caller of `process` decides for itself whether to wait.
        if around.groups.is_last_with_followers(task.message) or not around.source.redelivers:
            return Failed(error)
        asked = 2 ** min(task.pauses - 1, 5) if error.seconds is None else error.seconds
        # Even with after=0 it waits a little longer each time, so that it cannot spin.
        seconds = max(asked, pauses.retry_pause(task.pauses, random.random()))
        around.tools.pace.pause(seconds, around.timer.fair_time)
        return Again()

    def _take_back(self, refusal: Failed) -> Ending:
        """This run does not call the handler. It undoes the calls of the run that was refused."""
        undone = self.watch.call(self._calls.take_back)
        return undone if isinstance(undone, Again) else replace(refusal, certain=True)

    def _stage(self) -> Ending:
        subject, idempotency = self._subject, self._around.tools.idempotency
        stored = subject.calls.stored
        if stored and idempotency.is_duplicate(subject.identity, stored, None):
            return Again()  # as the store will find when it next looks
        receipt = _receipt(idempotency, self._task, subject, self._handle())
        if self._discarded:
            receipt["discarded"] = True
        elif outbox := self._attempt.scopes.outbox:
            receipt[outgoing.ATTRIBUTE] = publishing.seal(outbox, beside=len(receipt["data"]))
        return Staged(self._attempt.stage(receipt), self._discarded)

    def _handle(self) -> object:
        """Returns the response, for Powertools to put in the receipt."""
        gate, settings, scopes = self.watch.gate, self._around.settings, self._attempt.scopes
        limit = settings.max_age if self._subject.parsed.handler.is_users else None
        sent = self._task.message.sent  # which a redrive renews, also for a stream's record
        if limit and sent and time.time() - sent / 1000 > limit.total_seconds():
            raise Poison(f"the message is older than max_age ({limit})")
        if settings.responding:
            replies.require_declared(self._subject.parsed.handler)
        makings = Makings(gate, scopes, self._message, self._calls)
        receipt = partial(_receipt, self._around.tools.idempotency, self._task, self._subject)
        tx = self._attempt.transaction(makings, receipt, is_async=self.is_async)
        held = weakref.ref(tx)
        if wrappers.is_decorated(self._handler):
            reentry.watch(self._handler, gate, scopes)
        try:
            # The handler has a context of its own, so that `tx` is let go if it was kept in there.
            if self.is_async:
                returned = gate.wait_for(self._await_handler(tx), is_handler=True)
            else:
                returned = copy_context().run(self._call_handler, tx)
        except BaseException as raised:
            if not isinstance(_alone(raised), Discard):
                raise _alone(raised)  # noqa: B904
            self._discarded, returned = cast(Discard, _alone(raised)), None
        finally:
            scopes.end()
        with gate.staging:
            gate.check()
            gate.returned, gate.on_use = True, None
        if returned is not None and (
            inspect.isawaitable(returned) or inspect.isgenerator(returned)
        ):
            raise UsageError(
                "the handler returned a coroutine or a generator, so its work was not done: "
                "a handler that awaits must be an `async def`, and so must its decorators' wrappers"
            )
        response = None if self._discarded else self._response(returned)
        del tx, returned
        if not self._discarded:
            leftovers.require_awaited(gate)
            scopes.require_clear()
        self._attempt.returned(discarding=bool(self._discarded))
        if not self._discarded:
            leftovers.require_let_go(gate, scopes, held, settings.older_threads)
        self._calls.finish(discarding=bool(self._discarded))
        return response

    def _response(self, returned: Any) -> object:
        settings, handler = self._around.settings, self._subject.parsed.handler
        try:
            return replies.dump(returned, handler, self._attempt.scopes.outbox)
        except ValueError as problem:
            if settings.responding:
                raise UsageError(f"what the handler returned {problem}") from None
            # Nobody is waiting for it, so it is no reason to hold the message's effects back.
            if handler.returns is Returns.A_VALUE:
                facts = {"consumer": settings.name, "reason": f"it {problem}"}
                telemetry.logger(settings.name).warning("Response not stored", extra=facts)
            return None

    def _call_handler(self, tx: Any) -> Any:
        self._attempt.scopes.begin()
        return self._handler(self._subject.parsed.message(), tx)

    async def _await_handler(self, tx: Any) -> Any:
        return await self._call_handler(tx)

    def _message(self) -> Message:
        attributes, budget = self._subject.parsed.payload.attributes, self._around.source.budget
        return self._task.message.as_seen(
            attributes, partial(budget.is_last_chance, part=self._task)
        )


def _alone(error: BaseException) -> BaseException:
    """asyncio's TaskGroup wraps whatever its tasks raise, even a single Retry or Discard.

    Keep the result in no variable: with its traceback, that would make a cycle of the whole run.
    """
    while isinstance(error, BaseExceptionGroup) and len(set(map(type, error.exceptions))) == 1:
        error = error.exceptions[0]
    return error


def _receipt(
    idempotency: Idempotency, task: Task, subject: Subject, response: Any = None
) -> Record:
    completed = idempotency.completed(subject.identity, response)
    return receipts.made_of(completed, subject.parsed.event_type, task.message.id)
