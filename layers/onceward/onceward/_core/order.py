"""Order within a group, as on a FIFO queue or under a stream's key. Every rule about it is here.

A group's messages take effect in the order in which they were sent, and so do the records of one
of them. The *head* is the first that is unfinished, and those behind it are its *followers*.

1. A follower may run as soon as everything before it is certain to commit first, or not at all.
   It makes no call, and is not judged to have failed, until it is the head.
2. When the head fails, its followers are held, and come back with it.
3. They go on without it only once it is given up: when it is stored that it can never commit. The
   source's `Budget` says when that is due, in a `budget.py` under `_sources`.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import islice
from typing import Any, TypeVar

from onceward._concurrency import jobs
from onceward._core.deliveries import Delivery
from onceward._core.history import DIED, History
from onceward._core.source import Budget
from onceward._core.stored import fences, receipts
from onceward._core.stored.records import Record
from onceward._core.tasks import DONE, FAILING, Task
from onceward.errors import GivenUp, OncewardError, Poison, ProcessDied, StoreError
from onceward.outcomes import Outcome, Result

T = TypeVar("T", bound=Task)
P = TypeVar("P", bound=tuple[Any, ...])

_LOOK_AHEAD = 64  # messages. A stream's batch can have thousands in one group.


def without_passing(places: Mapping[Delivery, P]) -> dict[Delivery, P]:
    """Move each message back, if need be, so that sorting by place keeps every group's order."""
    kept, ahead = dict(places), dict[str, P]()
    for message, place in places.items():
        if (group := message.group) is not None:
            kept[message] = ahead[group] = max(place, ahead.get(group, place))
    return kept


def next_to_open(unopened: Iterable[Delivery], partly_open: Iterable[Delivery]) -> Delivery | None:
    """All the records of one message go before any of the next in its group."""
    groups = {each.group for each in partly_open} - {None}
    return next((each for each in islice(unopened, _LOOK_AHEAD) if each.group not in groups), None)


def turns(tasks: Iterable[T], in_line: Container[T]) -> Iterator[tuple[T, bool]]:
    """Each unfinished task, and whether it may run or get in line to commit.

    `in_line` has the tasks that the store is sure to commit in their order. If the caller adds a
    task to it before taking the next, that task's follower gets its turn in the same pass.
    """
    stopped: set[str | None] = set()  # groups with a task that is not in line
    keys: set[str] = set()
    for task in tasks:
        if task.state is DONE:
            continue
        key, group = task.subject.identity.id if task.subject else None, task.message.group
        # A second message with the same key waits to see whether the first one commits.
        yield task, key is not None and group not in stopped and key not in keys
        if task.result is None:
            if group is not None and task not in in_line:
                stopped.add(group)
            if key is not None:
                keys.add(key)


def may_run_beside(task: Task, running: Iterable[Task]) -> bool:
    group = task.message.group
    return group is None or all(other.message.group != group for other in running)


def heads(tasks: Iterable[T]) -> set[T]:
    """The unfinished tasks that have no unfinished task before them in a group."""
    first: dict[object, T] = {}
    for task in tasks:
        if task.state is not DONE:
            first.setdefault(task.message.group or task, task)
    return set(first.values())


def ahead_of(task: T, heads: Collection[T]) -> list[T]:
    """The head that has to commit before this task may make a call, if there is one."""
    return [] if task in heads else [t for t in heads if t.message.group == task.message.group]


def with_followers(late: Container[T], tasks: Iterable[T]) -> set[T]:
    """The `late` tasks, and every task that must stay behind one of them."""
    moved, links = set[T](), set[tuple[str, str]]()
    for task in tasks:
        own = {("key", task.subject.identity.id)} if task.subject else set()
        if task.message.group is not None:
            own.add(("group", task.message.group))
        if task in late or not links.isdisjoint(own):
            moved.add(task)
            links |= own
    return moved


def could_pass_each_other(messages: Iterable[Delivery]) -> bool:
    """Whether a message has two unfinished records that may commit in either order.

    `messages` names a message once for each of its unfinished records.
    """
    unordered = [message for message in messages if message.group is None]
    return len(set(unordered)) < len(unordered)


def keeps_followers_waiting(message: Delivery) -> bool:
    """Whether it has hung twice. It then gets less time, to leave some for its followers."""
    return message.overruns > 1 and message.group is not None and not message.on_stream


def why_barred(message: Delivery, stored: Record | None = None) -> OncewardError | None:
    """Why the message must not run, by its history or by what is `stored` under a receipt's id."""
    if message.history is not None and message.history.verdict:
        kind = Poison if message.history.outcome == Outcome.POISON else GivenUp
        return kind(str(message.history.reason))
    if stored and fences.bars(stored, _name(message)):
        return GivenUp("another invocation has given it up, so that its followers could go on")
    if stored and message.group and fences.may_have_dropped(stored, since=message.at):
        return StoreError(
            "so many messages with its key have just been given up that it may be one"
        )
    if message.history_lost and message.group:
        return StoreError("its failure record, which may bar it from running, could not be read")
    if message.deaths >= message.convicting_deaths:
        return ProcessDied(f"{DIED}, {message.deaths} times")
    return None


def _name(message: Delivery) -> str:
    return f"{message.origin} {message.id}"


def _to_fence(task: Task) -> Mapping[str, str]:
    """If the message did not parse this time, its failure record names its receipts."""
    if task.identity:
        return dict([task.identity])
    return task.message.history.receipts if task.message.history else {}


class _Head(Enum):
    """What has become of a head that has failed."""

    STAYS = auto()  # it may yet commit, so its followers wait
    GIVEN_UP = auto()  # it can never commit, so they go on
    HAS_RECEIPT = auto()  # which has yet to be judged


class Groups:
    """Where each group of one invocation has stopped."""

    def __init__(self, messages: Sequence[Delivery], budget: Budget, history: History) -> None:
        self._budget, self._history = budget, history
        self._stopped: dict[str | None, Task] = {}
        self._failed: set[Delivery] = set()  # their later records are held even if followers go on
        queued = [each for each in messages if each.group is not None and not each.on_stream]
        last = {message.group: message for message in queued}
        for message in queued:
            message.has_followers = last[message.group] is not message

    def is_held(self, message: Delivery) -> bool:
        """Whether something before its unfinished tasks has failed, so that they must not run."""
        return message.group in self._stopped or message in self._failed

    def holder_of(self, message: Delivery) -> Delivery | None:
        """The other message that it is held behind, if any."""
        head = self._stopped.get(message.group)
        return head.message if head and head.message is not message else None

    def is_last_with_followers(self, message: Delivery) -> bool:
        """If it fails now it is given up, and its followers should then have time to run."""
        return message.has_followers and self._budget.is_last_chance(message)

    def stop_at(self, task: Task) -> None:
        if task.message.group is not None:
            self._stopped.setdefault(task.message.group, task)

    def take_failures(self, failed: Mapping[Task, Result]) -> list[Task]:
        """Hold each head's followers, or give it up. Leaves out any whose receipt turns up."""
        heads = self._try_to_give_up(
            {task: result for task, result in failed.items() if task.message.group is not None}
        )
        for task, head in heads.items():
            if head is not _Head.HAS_RECEIPT:
                self._failed.add(task.message)
            if head is _Head.STAYS:
                self.stop_at(task)
        return [task for task in failed if heads.get(task) is not _Head.HAS_RECEIPT]

    def prepare_dead_letters(self, unfinished: Mapping[Delivery, Mapping[str, str]]) -> None:
        """Fence the messages that are about to leave. Each comes with the receipts it lacks."""
        ids, given_up = {}, {}
        for message, lacking in unfinished.items():
            # The last receive may end with no report, so this begins on the one before it.
            if self._budget.is_last(message, after=1):
                ids[message] = lacking or message.receipts
                if message.group is not None and self._budget.is_last(message):
                    given_up[message] = _name(message)
        with jobs.deadline(time.monotonic() + jobs.time_left() / 3):  # the report needs time too
            # Waiting for a reply to its commit may have left no time to give a head up. If that is
            # due, store the verdict now, so that its followers can go on in the next receive.
            left = {t: t.message.result for t in self._stopped.values() if t.message in unfinished}
            self._try_to_give_up({t: r for t, r in left.items() if r.outcome is Outcome.UNKNOWN})
            self._history.fence(ids, given_up)

    def _try_to_give_up(self, failed: Mapping[Task, Result]) -> dict[Task, _Head]:
        """The only way to a verdict. The heads, each of its own group, share their requests."""
        heads = {task: _Head.GIVEN_UP if task.message.moved else _Head.STAYS for task in failed}
        due = {task: its for task, its in failed.items() if self._is_due(task.message, its)}
        return heads | self._give_up(due) if due else heads

    def _give_up(self, failed: Mapping[Task, Result]) -> dict[Task, _Head]:
        """Leaves out those that stay."""
        # A commit of this receive or an earlier one may still be on its way, and must not land
        # after those of the followers. A fence on the task's receipt stops it. That stops the
        # message's later records too, as they cannot commit without this one.
        ids = {task.message: _to_fence(task) for task in failed}
        found = self._history.fence(ids, {task.message: _name(task.message) for task in failed})
        heads, fenced = {}, {}
        for task, result in failed.items():
            if _to_fence(task).keys() <= found.keys():
                judged = task.state is FAILING and task.failure.certain  # as when its key is reused
                if result.key and receipts.is_live(found[result.key]) and not judged:
                    heads[task] = _Head.HAS_RECEIPT
                else:
                    fenced[task] = result
        # The verdict comes last, because a message that has one may never be parsed again.
        self._history.bind(
            {t.message: its for t, its in fenced.items() if not self._never_runs_again(t.message)}
        )
        return heads | {t: _Head.GIVEN_UP for t in fenced if self._never_runs_again(t.message)}

    def _is_due(self, message: Delivery, result: Result) -> bool:
        if message.moved or not (message.has_followers or message.on_stream):
            return False
        # A fence can bar a message whose verdict was never stored, and it is no use waiting then.
        barred = isinstance(result.error, GivenUp) or self._never_runs_again(message)
        return barred or self._budget.gives_up(message, result)

    def _never_runs_again(self, message: Delivery) -> bool:
        return message.verdict or self._budget.is_last(message)
