"""Sends the plans that are in line, and acts on DynamoDB's answers."""

from __future__ import annotations

import random
import time
from collections import Counter
from concurrent.futures import Future

from onceward._concurrency import jobs, pauses
from onceward._core.boundary.endings import Failed
from onceward._core.outcomes.settling import Unknown
from onceward._core.store import Batch
from onceward._core.tasks import COMMITTING, STAGED, Committed, Returned, Sent
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.api import packing
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward._stores.dynamodb.api.commit import Flight, Reply, Trouble
from onceward._stores.dynamodb.api.packing import Member, Pack
from onceward._stores.dynamodb.batching.window import Window
from onceward._stores.dynamodb.batching.work import Work

# Slow handlers' plans are committed this often, in seconds, so that little is at stake at a time.
LONGEST_SLICE = 1.0
# The longer a plan waits, the likelier it is that what it read has changed. When that happens,
# plans wait only about as long as a commit takes, and then longer again with each success.
SHORTEST_SLICE = 0.025
# After this many setbacks a task lets unaffected ones go first, and after this many it may fail.
YIELDING_SETBACKS, STUCK_SETBACKS = 3, 8

Replies = list[tuple[Pack[Work], Reply]]
Sets = list[list[Member[Work]]]  # each holds plans that must commit in order


class Committer:
    """Lanes that share no item and no FIFO group can be on their way at the same time.

    A lane that commits is settled at once. When one does not, nothing more is sent until all have
    answered, and then the failures are dealt with together.
    """

    def __init__(self, batch: Batch, cache: ItemCache, window: Window) -> None:
        self._batch, self._cache, self._window = batch, cache, window
        self._flights: dict[Future[None], Flight[Work]] = {}  # by their jobs
        self._failed: list[tuple[Flight[Work], Replies]] = []  # they have yet to be dealt with
        self._groups: set[str] = set()  # the FIFO groups that have a task in either of those
        self._volatile: set[Item] = set()  # other writers have changed these under us
        self._slice = LONGEST_SLICE
        self._last_answered = time.monotonic()
        self.retry_at = 0.0
        self.troubles: Counter[Trouble] = Counter()

    @property
    def sending(self) -> bool:
        return bool(self._flights)

    def is_due(self) -> bool:
        """Whether plans have waited long enough that more handlers should not run first."""
        now = time.monotonic()
        return bool(self._window.line) and now > max(
            self._last_answered + self._slice, self.retry_at
        )

    def send(self) -> bool:
        """Send the plans that are ready. True if it made any request.

        The replies come through the workers.
        """
        if self._failed or time.monotonic() < self.retry_at or jobs.time_left() <= 0:
            return False
        if self._window.is_stale:
            self._window.update()
        checked: set[Item] = set()
        while items := self._to_recheck(sets := self._unblocked()) - checked:
            checked |= items
            self._recheck(items)
        # Waiting for a fuller pack is worth it only while DynamoDB is at work anyway, and only if
        # the wait would not make us read its items once more.
        more, workers = 0, self._batch.workers
        if self._flights and not (checked or self.is_due()):
            more = self._batch.unopened + (len(workers.running) if workers.busy() else 0)
        return self._launch(sets, more) or bool(checked)

    def _members(self) -> list[Member[Work]]:
        return [
            Member(
                task,
                task.plan,
                task.message.group,
                task.pack_limit,
                task.setbacks > 0,
                task.leads,
            )
            for task in self._window.ready()
        ]

    def _unblocked(self) -> Sets:
        return packing.unblocked(self._members(), self._cache.in_flight | self._groups)

    def _to_recheck(self, sets: Sets) -> set[Item]:
        """What these plans rely on but DynamoDB cannot check. It must be read again first."""
        items = (item for related in sets for member in related for item in member.plan.rechecks)
        return {item for item in items if not self._cache.vouches_for(item)}

    def _recheck(self, items: set[Item]) -> None:
        errors = self._cache.refresh(items)
        for task in self._window.ready():
            if unread := errors.keys() & task.plan.rechecks:
                task.on(Failed(errors[unread.pop()]))
        self._window.update()

    def _launch(self, sets: Sets, more: int) -> bool:
        """`more` is how many other plans are about to be staged."""
        if not sets:
            return False
        # A busy item is normally polled with one message, which is cheapest. While other messages
        # are waiting, retry the whole transaction instead, or each would time out in turn.
        actions = more * len(sets[0][0].plan.changes)
        lanes = packing.lanes(sets, more_actions=actions, polling=not self._batch.is_hurried())
        for lane in lanes:
            for pack in lane:
                self._cache.sending(pack.changes)
                self._batch.sent += len(pack.members)
                for member in pack.members:
                    member.owner.on(Sent())
                    if member.group is not None:
                        self._groups.add(member.group)
            flight = Flight(lane)
            self._flights[flight.job] = flight
            self._batch.workers.when_done(flight.job, self._land)
        return bool(lanes)

    def give_up_if_late(self) -> None:
        """At the deadline, a pack that has had no answer has an unknown outcome."""
        if self._flights and jobs.time_left() <= 0:
            for job in list(self._flights):
                self._land(job)

    def await_requests(self) -> None:
        """For an invocation that ends with an error, so that no request outlives it."""
        jobs.await_all(list(self._flights))

    def _land(self, job: Future[None]) -> None:
        if (flight := self._flights.pop(job, None)) is None:  # it was given up on
            return
        replies = flight.replies()
        self.troubles[Trouble.CONFLICT] += sum(reply.conflicts for _, reply in replies)
        if all(reply.committed for _, reply in replies):
            self._release(flight, replies)
            for pack in flight.lane:
                self._window.remove([member.owner for member in pack.members], pack.changes)
        else:
            self._failed.append((flight, replies))
        self._last_answered = time.monotonic()
        if not self._flights:
            self._slice = min(2 * self._slice, LONGEST_SLICE)
            if self._failed:
                self._take_in_failures()

    def _release(self, flight: Flight[Work], replies: Replies) -> list[Work]:
        """Settle what has committed. Returns the lane's other tasks, which are staged again."""
        for pack in flight.lane:
            self._cache.in_flight.difference_update(pack.changes)
            self._batch.sent -= len(pack.members)
            self._groups.difference_update(member.group for member in pack.members)
        for pack, reply in replies:
            if reply.committed:
                self._committed(pack)
        tasks = (member.owner for pack in flight.lane for member in pack.members)
        left = [task for task in tasks if task.state is COMMITTING]
        for task in left:
            task.on(Returned())
        return left

    def _take_in_failures(self) -> None:
        failed, self._failed = self._failed, []
        left = [task for flight, replies in failed for task in self._release(flight, replies)]
        troubles: set[Trouble] = set()
        for _, replies in failed:
            pack, reply = replies[-1]
            self._learn(pack, reply)
            troubles |= self._set_back(pack, reply)
        self.retry_at = time.monotonic()
        if troubles:
            self._retry_later([task for task in left if task.state is STAGED], troubles)
        self._window.disturb()

    def _committed(self, pack: Pack[Work]) -> None:
        self._cache.committed(pack.changes)
        for member in pack.members:
            task = member.owner
            receipt = task.receipt and self._cache.known[task.receipt]
            self._batch.settler.settle(task, Committed(receipt or {}))
        if self._volatile:
            self._cache.forget(self._volatile & pack.changes.keys())

    def _learn(self, pack: Pack[Work], reply: Reply) -> None:
        """A failed guard comes back with the item as it stood."""
        receipts = {member.owner.receipt for member in pack.members}
        # One of these messages may have been committed: by a request of ours that got no answer,
        # or by another invocation. What we knew of its items is then out of date.
        unanswered = any(setback.trouble is Trouble.UNKNOWN for setback in reply.setbacks)
        if unanswered:
            self._cache.may_have_committed(pack.changes)
        for member in pack.members:
            if unanswered or member.owner.receipt in reply.found:
                self._cache.forget(member.plan.changes.keys() - reply.found.keys())
        for item, found in reply.found.items():
            if item in self._cache.known and item not in receipts:
                self._volatile.add(item)
                self._slice = SHORTEST_SLICE
                next(m.owner for m in pack.members if item in m.plan.changes).leads = True
            self._cache.learn(item, found)

    def _set_back(self, pack: Pack[Work], reply: Reply) -> set[Trouble]:
        troubled: set[Work] = set()
        for setback in reply.setbacks:
            named = setback.item
            suspects = [m for m in pack.members if named is None or named in m.plan.changes]
            if named is not None and suspects[0].owner.setbacks >= YIELDING_SETBACKS:
                suspects[0].owner.leads = True
                self._window.send_to_back(named)
            for member in suspects:
                task = member.owner
                if setback.trouble is not Trouble.REFUSAL:
                    troubled.add(task)
                    task.setback = setback.error
                    if setback.trouble is Trouble.UNKNOWN:
                        task.unanswered += 1
                        self._batch.settler.settle(task, Unknown(setback.error))
                    # One plan may be why the whole pack gets no answer, so the last tries go alone.
                    if task.unanswered >= pauses.TRIES // 2:
                        task.pack_limit = 1
                    if task.unanswered >= pauses.TRIES:
                        task.on(Failed(setback.error))
                elif len(suspects) > 1:
                    task.pack_limit = min(task.pack_limit, len(suspects) // 2)
                else:
                    task.on(Failed(setback.error, member.plan))
        for task in troubled:
            task.setbacks += 1
        troubles = {setback.trouble for setback in reply.setbacks}
        self.troubles.update(troubles)
        return troubles

    def _retry_later(self, tasks: list[Work], troubles: set[Trouble]) -> None:
        # A task on an item that stays busy must not use up the time of those that wait for it.
        stuck = [task for task in tasks if task.setbacks >= STUCK_SETBACKS]
        if stuck and self._batch.is_hurried():
            # A FIFO follower does not fail with its head. It is held, or it gets its own turn.
            for task in self._window.heads().intersection(stuck):
                assert task.setback is not None
                task.on(Failed(task.setback))
        tries = min((task.setbacks for task in tasks if task.state is STAGED), default=None)
        if tries is not None and troubles & {Trouble.THROTTLE, Trouble.UNKNOWN}:
            self.retry_at += pauses.retry_pause(tries, random.random())
        elif tries is not None and Trouble.CONFLICT in troubles:
            self.retry_at += pauses.conflict_pause(tries, random.random())
