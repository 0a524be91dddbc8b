"""Keeps the messages of a batch from invalidating a run that has made a call.

A call cannot be rolled back. So before it is made, the run's plan so far is reserved: its guards
must hold whichever of the other pending plans commit, and they must go on holding until it commits.
Changes to a counter need not wait for each other while there is room for all of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal

from onceward._core.tasks import DONE
from onceward._stores.dynamodb.algebra import paths
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.paths import Name
from onceward._stores.dynamodb.algebra.plans import ANY_NUMBER, Plan, Write
from onceward._stores.dynamodb.algebra.values import ABSENT, EXACT, ZERO, Attributes
from onceward._stores.dynamodb.batching.work import Work

Blockers = dict[Work, Item]  # each task that is in the way, and on which item
Waits = dict[Work, Collection[Work]]


class Reservations:
    def __init__(
        self, stored: Mapping[Item, Attributes | None], staged: Mapping[Work, Plan]
    ) -> None:
        self._stored = stored
        self._staged = staged  # plans that are in line to commit, in order
        self.plans: dict[Work, Plan] = {}
        self._by_item: dict[Item, dict[Work, Plan]] = defaultdict(dict)
        self._exacting: dict[Item, set[Work]] = defaultdict(set)
        self._outside: dict[Work, None] = {}  # the holders that have read without `tx`, in order
        self._waits_for: Waits = {}
        self._must_wait_for: Waits = {}  # the same, without mere rivals

    def reserve(self, task: Work, plan: Plan) -> None:
        self.release(task)
        self.plans[task] = plan
        if plan.outside:
            self._outside[task] = None
        for item in plan.changes:
            self._by_item[item][task] = plan
            if _is_exacting(plan, item):
                self._exacting[item].add(task)

    def release(self, task: Work) -> None:
        self.stop_waiting(task)
        if plan := self.plans.pop(task, None):
            self._outside.pop(task, None)
            for item in plan.changes:
                del self._by_item[item][task]
                self._exacting[item].discard(task)

    def stop_waiting(self, task: Work) -> None:
        self._waits_for.pop(task, None)
        self._must_wait_for.pop(task, None)

    def is_blocked(self, task: Work) -> bool:
        """Whether one that was in its way has yet to finish, or to get in line."""
        return any(map(self._is_holding, self._waits_for.get(task, ())))

    def is_awaited(self, holder: Work) -> bool:
        return any(holder in others for others in self._waits_for.values())

    def _is_holding(self, task: Work) -> bool:
        return task in self.plans and task.state is not DONE and task not in self._staged

    def holders(self, item: Item, but: Work) -> dict[Work, Plan]:
        """The other tasks with a reservation on the item, except those already in line to commit.

        Those need no protection, because later plans go behind them.
        """
        found = self._by_item.get(item, {}).items()
        return {task: plan for task, plan in found if task is not but and self._is_holding(task)}

    def in_the_way(
        self, task: Work, plan: Plan, staged_writes: Mapping[Item, Write], *, calling: bool
    ) -> Blockers:
        """The tasks that must finish before this plan may be staged or, if `calling`, may call."""
        found: Blockers = {}
        for item in plan.changes:
            staged = staged_writes.get(item)
            exacting = self._exacting.get(item) or _is_exacting(plan, item)
            # The usual case on a busy item: plain credits, which never get in each other's way.
            missing = staged and self._stored.get(item) is None
            if exacting or missing or (staged and staged.replaces):
                found |= dict.fromkeys(self._on_item(task, plan, item, calling), item)
        found |= self._hidden_from_each_other(task, plan, calling)
        # Two tasks that wait for each other would wait for ever. A wait for a rival is only a
        # precaution, so that one ends. Otherwise the task that asks last goes first.
        found = self._must_wait_for[task] = self._not_behind(task, found, self._must_wait_for)
        if self._not_behind(task, found, self._waits_for) != found:
            self._waits_for = self._must_wait_for.copy()
        if calling:
            found = self._not_behind(task, self._rivals(task, plan), self._waits_for) | found
        self._waits_for[task] = found
        return found

    def _not_behind(self, task: Work, others: Blockers, waits: Waits) -> Blockers:
        return {other: at for other, at in others.items() if not self._reaches(other, task, waits)}

    def _rivals(self, task: Work, plan: Plan) -> Blockers:
        """The holders that have looked at what this plan has, which either may go on to change."""
        found: Blockers = {}
        for item in plan.changes:
            if _has_looked(plan, item):
                holders = self.holders(item, but=task).items()
                found |= {other: item for other, theirs in holders if _has_looked(theirs, item)}
        tasks = self.plans if plan.outside else self._outside
        for other, theirs in self._holders_among(tasks, task):
            if any(a.races(b) for a in plan.outside for b in theirs.outside):
                found[other] = plan.outside[0].token
            for reader, looker in (theirs, plan), (plan, theirs):
                for item in looker.changes:
                    if _covers(reader, item) and _has_looked(looker, item):
                        found[other] = item
        return found

    def _hidden_from_each_other(self, task: Work, plan: Plan, calling: bool) -> Blockers:
        """The holders whose reads without `tx` this plan would spoil, and the other way round."""
        found: Blockers = {}
        tasks = self.plans if calling and plan.outside else self._outside
        for other, theirs in self._holders_among(tasks, task):
            for reader, writer in [(theirs, plan), *([(plan, theirs)] if calling else [])]:
                for item, (_, write) in writer.changes.items():
                    if write and _covers(reader, item):
                        found[other] = item
        return found

    def _holders_among(self, tasks: Iterable[Work], but: Work) -> list[tuple[Work, Plan]]:
        return [(t, self.plans[t]) for t in tasks if t is not but and self._is_holding(t)]

    def _on_item(self, task: Work, plan: Plan, item: Item, calling: bool) -> Iterable[Work]:
        holders = self.holders(item, but=task)
        if not (holders or calling):
            return
        state = self._stored.get(item)
        pending = holders | {t: p for t, p in self._staged.items() if item in p.changes}
        writes = {t: write for t, p in pending.items() if (write := p.changes[item].write)}
        mine = plan.changes[item].write
        swings = _swings([*writes.values(), *filter(None, [mine])])
        for holder, reserved in holders.items():
            if mine and _could_break(reserved, item, state, [mine], swings):
                yield holder
        if calling and (
            _could_break(plan, item, state, writes.values(), swings) or not plan.holds(item, state)
        ):
            yield from writes

    def _reaches(self, start: Work, goal: Work, waits: Waits) -> bool:
        seen, ahead = {start}, [start]
        while ahead and goal in self.plans:
            for other in waits.get(ahead.pop(), ()):
                if other not in seen:
                    seen.add(other)
                    ahead.append(other)
        return goal in seen


def _is_exacting(plan: Plan, item: Item) -> bool:
    """Whether the plan needs more of the item than that it exists, or could remove it."""
    guard, write = plan.changes[item]
    tests = guard.can_decline or guard.equal or guard.kinds
    return bool(tests or item in plan.read or (write and write.replaces))


def _covers(plan: Plan, item: Item) -> bool:
    return any(read.covers(item) for read in plan.outside)


def _has_looked(plan: Plan, item: Item) -> bool:
    guard = plan.changes[item].guard
    looked = item in plan.read or bool(guard.conditions) or guard.exists is False
    return looked and not item.table.read_only


def _swings(writes: Iterable[Write]) -> dict[Name, tuple[Decimal, Decimal]]:
    """For each counter, how far down and how far up these writes could take it."""
    swings: dict[Name, tuple[Decimal, Decimal]] = {}
    for write in writes:
        for name, delta in write.deltas.items():
            down, up = swings.get(name, (ZERO, ZERO))
            swings[name] = EXACT.add(down, min(delta, ZERO)), EXACT.add(up, max(delta, ZERO))
    return swings


def _could_break(
    plan: Plan,
    item: Item,
    state: Attributes | None,
    writes: Collection[Write],
    swings: Mapping[Name, tuple[Decimal, Decimal]],
) -> bool:
    """Whether the plan could fail on this item, if any of these writes commit before it."""
    guard, own = plan.changes[item]
    looked_at = set(guard.equal).union(*(condition.names for condition in guard.conditions))
    for write in writes:
        if guard.exists is False or item in plan.seen:
            return True
        if write.replaces and (
            looked_at or guard.ranges or guard.kinds or (write.deletes and guard.exists)
        ):
            return True
        if not looked_at.isdisjoint(map(paths.root, write.names)):
            return True
        if any(write.overwrites(name) for name in guard.ranges):
            return True
        parents = write.parents
        for name, allowed in guard.kinds.items():
            if not (write.kinds_left_at(name, parents) or allowed) <= allowed:
                return True
    for name, span in guard.ranges.items():
        if span != ANY_NUMBER and any(name in write.deltas for write in writes):
            value = None if state is None else paths.find(state, name)
            if not isinstance(value := ZERO if value is ABSENT else value, Decimal):
                return True
            # The swings include the plan's own change, which comes after its guard.
            delta = own.deltas.get(name, ZERO) if own else ZERO
            down, up = swings[name]
            lowest = EXACT.add(value, EXACT.subtract(down, min(delta, ZERO)))
            highest = EXACT.add(value, EXACT.subtract(up, max(delta, ZERO)))
            if not (span.admits(lowest) and span.admits(highest)):
                return True
    return False
