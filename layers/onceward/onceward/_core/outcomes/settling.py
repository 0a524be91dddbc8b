"""Gives each task its outcome, and decides whether its FIFO group goes on."""

from __future__ import annotations

import inspect
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto

from onceward._concurrency import jobs
from onceward._core import reasons
from onceward._core.deliveries import Delivery
from onceward._core.endings import Planned
from onceward._core.outcomes.history import History
from onceward._core.settings import Settings
from onceward._core.stored import receipts
from onceward._core.tasks import COMMITTING, DONE, FAILING, Task
from onceward._outbox import outgoing
from onceward._sources.sqs import backoff
from onceward._sources.sqs.queue import Policies
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward.errors import (
    GivenUp,
    HandlerTimeout,
    InvalidMessage,
    NotMade,
    Poison,
    Retry,
    SetupError,
    StoreError,
    UsageError,
)
from onceward.outcomes import Outcome, Result

# None of these says anything against the message, so a broad `poison=` does not cover them.
_NEVER_POISON = (Retry, StoreError, SetupError, UsageError, HandlerTimeout, GivenUp, NotMade)


class _Head(Enum):
    """What has become of a failing FIFO message."""

    STAYS = auto()  # it may yet commit, so its followers wait
    GIVEN_UP = auto()  # it can never commit, so they go on
    HAS_RECEIPT = auto()  # which has yet to be judged


def is_unrecognised(error: BaseException | None) -> bool:
    return isinstance(error, InvalidMessage) and error.unrecognised


def _release_locals(error: BaseException) -> None:
    """A traceback would keep the whole run in memory until the end of the batch."""
    resumable = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # Clearing a coroutine's frame would close it, and other messages may be relying on it.
        if not frame.f_code.co_flags & resumable:
            with suppress(RuntimeError):  # it is still running
                frame.clear()


class Settler:
    def __init__(
        self, settings: Settings, messages: list[Delivery], history: History, policies: Policies
    ) -> None:
        self._settings = settings
        self._history = history
        self._policies = policies
        self._last_of_group = {message.group: message for message in messages}
        self._halted: dict[str | None, Task] = {}  # where each stopped group has stopped
        self._failed: set[Delivery] = set()  # FIFO messages with a failed task
        self._unfinished: dict[Delivery, dict[str, str]] = {}  # the receipts that they lack
        self.publishing = 0  # how many commits have left messages for the relay

    def acknowledge(self, task: Task, receipt: Attributes | None) -> None:
        """The only way to an outcome that deletes a message from its queue.

        `receipt` is the task's receipt, which the caller has read from the table or has just
        committed. Only a service's own test event, which has no subject, needs none.
        """
        if task.subject is None:
            return self._finish(task, Outcome.IGNORED)
        if receipt is None or not receipts.is_completed(receipt):
            raise AssertionError("a message cannot be acknowledged without its receipt")
        reply_lost = task.tries.unanswered and receipt.get("message_id") == task.message.id
        if task.state is not COMMITTING and not reply_lost:
            return self._finish(task, Outcome.DUPLICATE)
        if "discarded" not in receipt:
            self.publishing += outgoing.ATTRIBUTE in receipt
            return self._finish(task, Outcome.COMMITTED)
        reason = task.held.discarded if isinstance(task.held, Planned) else None
        return self._finish(task, Outcome.DISCARDED, reason)

    def is_held(self, task: Task) -> bool:
        """Whether something before it in its FIFO group has failed, so that it must not run."""
        return task.message.group in self._halted or task.message in self._failed

    def hold(self, task: Task) -> None:
        head = self._halted.get(task.message.group)
        if head and head.message is not task.message:
            task.message.behind = head.message
        # A follower that the model rejects starts its wait for a deploy now, not when it is first.
        rejected = task.state is FAILING and is_unrecognised(task.failure.error)
        self._finish(task, Outcome.HELD, task.failure.error if rejected else None)

    def fail(self, task: Task, *, confirmed: bool) -> None:
        """Every earlier task of its FIFO group must be done."""
        message, error = task.message, task.failure.error
        if task.tries.unanswered:
            outcome = Outcome.UNKNOWN
        elif confirmed and self._is_poison(error) and not self._awaits_deploy(message, error):
            outcome = Outcome.POISON
        else:
            outcome = Outcome.FAILED
        if message.group is not None:
            head = self._try_to_give_up(task, self._result(task, outcome, error))
            if head is _Head.HAS_RECEIPT:
                return  # the failure is confirmed once more, and that finds the receipt
            self._failed.add(message)
            if head is _Head.STAYS:
                self._halted[message.group] = task
        self._finish(task, outcome, error)

    def abandon(self, task: Task) -> None:
        """Time is up for this task. Tasks must come here in their order."""
        error = task.failure.error if task.state is FAILING else task.tries.error
        if self.is_held(task):
            self.hold(task)
            return
        if task.tries.unanswered:
            self._finish(task, Outcome.UNKNOWN, task.tries.error)
        else:
            self._finish(task, Outcome.FAILED if error else Outcome.DEFERRED, error)
        if task.message.group is not None:
            self._halted.setdefault(task.message.group, task)

    def abandon_unopened(
        self, messages: Iterable[Delivery], error: BaseException | None = None
    ) -> None:
        for message in messages:
            message.tasks = [task := Task(message)]
            task.tries.error = error
            self.abandon(task)

    def prepare_dead_letters(self) -> None:
        """Store what the messages that have failed so far need before they are dead-lettered."""
        unfinished, self._unfinished = self._unfinished, {}
        ids: dict[tuple[str, str], Delivery] = {}
        for message, lacking in unfinished.items():
            # The last receive may end with no report, so this begins on the one before it.
            if self._policies.is_last(message.queue, message.receive_count + 1):
                ids |= dict.fromkeys((lacking or message.receipts).items(), message)
        with jobs.deadline(time.monotonic() + jobs.time_left() / 3):
            for head in self._halted.values():
                # If waiting for its commit took all the time, the next receive lets followers pass.
                if head.message in unfinished and head.message.result.outcome is Outcome.UNKNOWN:
                    self._try_to_give_up(head, head.message.result)
            self._history.fence(ids, lambda m: self._policies.is_last(m.queue, m.receive_count))

    def is_last_chance(self, message: Delivery) -> bool:
        """Whether the message will never run again if it fails now."""
        limit = self._policies.max_receives(message.queue)
        if limit is None or message.receive_count >= limit:
            return limit is not None
        if not (self.has_followers(message) and message.history and message.history.first_failure):
            return False
        first, since = message.first_failure
        waited = message.at - since >= backoff.promised(limit)
        return waited and message.receive_count >= backoff.last_chance(limit, first)

    def has_followers(self, message: Delivery) -> bool:
        return message.group is not None and self._last_of_group[message.group] is not message

    def _try_to_give_up(self, task: Task, result: Result) -> _Head:
        """The only way to a verdict."""
        message = task.message
        if not (self.has_followers(message) and self._is_hopeless(message, result)):
            return _Head.STAYS
        # A commit of this receive or an earlier one may still be on its way, and must not land
        # after those of the followers. Records commit in order, so it includes this receipt.
        # If the message did not parse this time, its failure record names the receipts.
        earlier = message.history.receipts.items() if message.history else ()
        ids = dict.fromkeys([task.identity] if task.identity else earlier, message)
        found = self._history.fence(ids, lambda _: True)
        if len(found) < len(ids):
            return _Head.STAYS
        judged = task.state is FAILING and task.failure.certain  # as when its key is reused
        if result.key and receipts.is_live(found[result.key]) and not judged:
            return _Head.HAS_RECEIPT
        # The verdict comes last, because a message that has one may never be parsed again.
        bound = self._never_runs_again(message) or self._history.bind(message, result)
        return _Head.GIVEN_UP if bound else _Head.STAYS

    def _is_hopeless(self, message: Delivery, result: Result) -> bool:
        # A fence can bar a message whose verdict was never stored, and it is no use waiting then.
        if isinstance(result.error, GivenUp) or self._never_runs_again(message):
            return True
        can_leave = self._policies.max_receives(message.queue) is not None
        return can_leave and (result.outcome is Outcome.POISON or self.is_last_chance(message))

    def _never_runs_again(self, message: Delivery) -> bool:
        return message.verdict or self._policies.is_last(message.queue, message.receive_count)

    def _is_poison(self, error: BaseException) -> bool:
        listed = isinstance(error, self._settings.poison) and not isinstance(error, _NEVER_POISON)
        return listed or isinstance(error, Poison)

    def _awaits_deploy(self, message: Delivery, error: BaseException) -> bool:
        """On a FIFO queue a redrive cannot restore the order, so give a deploy time to arrive."""
        if message.group is None or not is_unrecognised(error):
            return False
        return message.at - message.first_failure[1] < backoff.DEPLOY_GRACE

    def _finish(self, task: Task, outcome: Outcome, error: BaseException | None = None) -> None:
        task.move(DONE, self._result(task, outcome, error))
        if error is not None:
            _release_locals(error)
        if not outcome.acknowledged:
            self._unfinished.setdefault(task.message, {}).update(filter(None, [task.identity]))

    def _result(self, task: Task, outcome: Outcome, error: BaseException | None) -> Result:
        error_type = reason = where = None
        if outcome is Outcome.HELD:
            head = task.message.behind or task.message  # or behind another task of its own
            reason = f"it waits behind message {head.id} of its group"
        elif outcome is Outcome.DEFERRED:
            reason = "the invocation ran out of time before this message was done"
        elif error is not None:
            error_type = type(error).__name__
            handler = task.subject.parsed.handler if task.subject else None
            words = handler.schema_words if handler else set()
            reason = reasons.of_error(error, words, self._settings.log_content)
            function = handler.function if handler else self._settings.decode
            where = reasons.where(error, function) if function else None
        key = task.identity and task.identity[0]
        return Result(task.message.id, outcome, key, error_type, reason, where, error)
