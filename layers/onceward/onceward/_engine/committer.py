"""Sends the plans that are in line, and acts on DynamoDB's answers."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Callable

from onceward._aws import pauses, sdk
from onceward._data.items import Item
from onceward._dynamodb import commit, packing
from onceward._dynamodb.cache import ItemCache
from onceward._dynamodb.commit import Answer, Trouble
from onceward._dynamodb.packing import Member, Pack
from onceward._engine.outcomes.settling import Settler
from onceward._engine.running.workers import Workers
from onceward._engine.states import COMMITTING, FAILING, STAGED, Task
from onceward._engine.window import Window
from onceward._staging.endings import Failed

# Slow handlers' plans are committed this often, in seconds, so that little is at stake at a time.
LONGEST_SLICE = 1.0
# The longer a plan waits, the likelier it is that what it read has changed. When that happens,
# plans wait only about as long as a commit takes, and then longer again with each success.
SHORTEST_SLICE = 0.025
# After this many setbacks a task lets unaffected ones go first, and after this many it may fail.
YIELDING_SETBACKS, STUCK_SETBACKS = 3, 8

Answers = list[tuple[Pack[Task], Answer]]


class Committer:
    """One set of lanes is on its way at a time. Plans that are staged meanwhile share the next."""

    def __init__(
        self,
        cache: ItemCache,
        window: Window,
        workers: Workers,
        settler: Settler,
        is_hurried: Callable[[], bool],
    ) -> None:
        self._cache = cache
        self._window = window
        self._workers = workers
        self._settler = settler
        self._is_hurried = is_hurried  # whether other tasks need the time that retries would take
        self._sent: list[Task] = []
        self._volatile: set[Item] = set()  # other writers have changed these under us
        self._slice = LONGEST_SLICE
        self._last_sent = time.monotonic()
        self.retry_at = 0.0
        self.troubles: Counter[Trouble] = Counter()

    @property
    def sending(self) -> bool:
        return bool(self._sent)

    def is_due(self) -> bool:
        """Whether plans have waited long enough that more handlers should not run first."""
        now = time.monotonic()
        return bool(self._window.line) and now > max(self._last_sent + self._slice, self.retry_at)

    def send(self, *, wait: bool) -> bool:
        """Send any plans that are ready. Without `wait`, the answers come through the workers."""
        if self._sent or time.monotonic() < self.retry_at or sdk.time_left() <= 0:
            return False
        rechecked = self._recheck()
        self._sent = self._window.ready()
        if not self._sent:
            return rechecked
        members = []
        for task in self._sent:
            task.move(COMMITTING, task.planned)
            tries, group = task.tries, task.message.group
            members.append(
                Member(task, task.plan, group, tries.pack_limit, tries.setbacks > 0, tries.leads)
            )
            self._cache.in_flight.update(task.plan.changes)
        # A busy item is normally polled with one message, which is cheapest. While other messages
        # are waiting, retry the whole transaction instead, or each would time out in turn.
        lanes = packing.lanes(members, polling=not self._is_hurried())
        if wait:
            self._take_in(list(commit.commit(lanes)))
        else:
            self._workers.in_background(lambda: list(commit.commit(lanes)), self._take_in)
        return True

    def _recheck(self) -> bool:
        """Read again whatever a plan relies on but DynamoDB cannot check. True if there was any."""
        checked: set[Item] = set()
        while items := self._window.to_recheck() - checked:
            checked |= items
            errors = self._cache.refresh(items)
            for task in self._window.ready():
                if unread := task.plan.rechecks.keys() & errors.keys():
                    task.move(FAILING, Failed(errors[unread.pop()]))
            self._window.update()
        return bool(checked)

    def _take_in(self, answers: Answers) -> None:
        sent, self._sent = self._sent, []
        self._cache.in_flight.clear()
        self._slice = min(2 * self._slice, LONGEST_SLICE)
        for pack, answer in answers:
            self.troubles[Trouble.CONFLICT] += answer.conflicts
            if answer.committed:
                self._committed(pack)
        for task in sent:
            if task.state is COMMITTING:
                task.move(STAGED, task.planned)
        troubles: set[Trouble] = set()
        for pack, answer in answers:
            if not answer.committed:
                self._learn(pack, answer)
                troubles |= self._set_back(pack, answer)
        self._last_sent = self.retry_at = time.monotonic()
        if troubles:
            self._retry_later([task for task in sent if task.state is STAGED], troubles)
        self._window.disturb()

    def _committed(self, pack: Pack[Task]) -> None:
        self._cache.committed(pack.changes)
        for member in pack.members:
            task = member.owner
            assert task.subject is not None
            self._settler.acknowledge(task, self._cache.known[task.subject.receipt])
        if self._volatile:
            self._cache.forget(self._volatile & pack.changes.keys())

    def _learn(self, pack: Pack[Task], answer: Answer) -> None:
        """A failed guard comes back with the item as it stood."""
        receipts = {member.owner.subject.receipt for member in pack.members if member.owner.subject}
        # One of these messages may have been committed: by a request of ours that got no answer,
        # or by another invocation. What we knew of its items is then out of date.
        unanswered = any(setback.trouble is Trouble.UNKNOWN for setback in answer.setbacks)
        if unanswered:
            self._cache.may_have_committed(pack.changes)
        for task, plan, *_ in pack.members:
            if unanswered or (task.subject and task.subject.receipt in answer.found):
                self._cache.forget(plan.changes.keys() - answer.found.keys())
        for item, found in answer.found.items():
            if item in self._cache.known and item not in receipts:
                self._volatile.add(item)
                self._slice = SHORTEST_SLICE
                next(m.owner for m in pack.members if item in m.plan.changes).tries.leads = True
            self._cache.learn(item, found)

    def _set_back(self, pack: Pack[Task], answer: Answer) -> set[Trouble]:
        troubled: set[Task] = set()
        for setback in answer.setbacks:
            named = setback.item
            suspects = [m for m in pack.members if named is None or named in m.plan.changes]
            if named is not None and suspects[0].owner.tries.setbacks >= YIELDING_SETBACKS:
                suspects[0].owner.tries.leads = True
                self._window.send_to_back(named)
            for task, plan, *_ in suspects:
                tries = task.tries
                if setback.trouble is not Trouble.REFUSAL:
                    troubled.add(task)
                    tries.error = setback.error
                    tries.unanswered += setback.trouble is Trouble.UNKNOWN
                    if tries.unanswered >= sdk.TRIES:
                        task.move(FAILING, Failed(setback.error))
                elif len(suspects) > 1:
                    tries.pack_limit = min(tries.pack_limit, len(suspects) // 2)
                else:
                    task.move(FAILING, Failed(setback.error, plan))
        for task in troubled:
            task.tries.setbacks += 1
        troubles = {setback.trouble for setback in answer.setbacks}
        self.troubles.update(troubles)
        return troubles

    def _retry_later(self, tasks: list[Task], troubles: set[Trouble]) -> None:
        # A task on an item that stays busy must not use up the time of those that wait for it.
        stuck = [task for task in tasks if task.tries.setbacks >= STUCK_SETBACKS]
        if stuck and self._is_hurried():
            # A FIFO follower does not fail with its head. It is held, or it gets its own turn.
            for task in self._window.heads().intersection(stuck):
                assert task.tries.error is not None
                task.move(FAILING, Failed(task.tries.error))
        tries = min((task.tries.setbacks for task in tasks if task.state is STAGED), default=None)
        if tries is not None and troubles & {Trouble.THROTTLE, Trouble.UNKNOWN}:
            self.retry_at += pauses.retry_pause(tries, random.random())
        elif tries is not None and Trouble.CONFLICT in troubles:
            self.retry_at += pauses.conflict_pause(tries, random.random())
