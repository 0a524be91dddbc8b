"""The tasks that are being worked on, and the line of their plans that is ready to commit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from onceward._core.tasks import COMMITTING, DONE, FAILING, RUNNING, STAGED, WAITING, Task
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.plans import Plan
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward._stores.dynamodb.batching.reservations import Reservations
from onceward._stores.dynamodb.staging.declarations import Declarations
from onceward._stores.dynamodb.staging.forecast import Forecast

READERS_LOSSES = 3


class Window:
    def __init__(
        self, cache: ItemCache, tables: Declarations, settle_early: Callable[[Task], bool]
    ) -> None:
        self._cache = cache
        self._settle_early = settle_early  # finishes a duplicate or a held task, and says if it did
        self._checked_at = cache.version
        self.tasks: list[Task] = []
        self.forecast = Forecast(cache, tables)
        # Each of these plans holds on the forecast that the plans before it leave.
        self.line: dict[Task, Plan] = {}
        self.reservations = Reservations(cache.known, self.line)
        self._walks = 0

    @property
    def is_stale(self) -> bool:
        """Whether the line must be checked again before any of it is sent."""
        return self._checked_at != self._cache.version

    def walk(self) -> Iterator[Task]:
        """Put every plan that still holds in line, and yield each task that could run now.

        It goes in the window's order. If the caller runs a task at once, that run sees the plans
        of the tasks before it, and its own plan takes its place among them.
        """
        self._walks += 1
        walk = self._walks
        if self.is_stale:
            self._start_line_again()
        stopped_groups: set[str | None] = set()  # one of their tasks is not in line yet
        keys: set[Item] = set()
        for task in self.tasks:
            subject, group = task.subject, task.message.group
            if task.state is DONE:
                continue
            if task not in self.line and task.state is not RUNNING and self._settle_early(task):
                continue
            # A second message with the same key waits to see whether the first one commits.
            free = subject and group not in stopped_groups and subject.receipt not in keys
            if free and task not in self.line:
                self._put_in_line(task)
                if task.state is WAITING:
                    yield task
                    if walk != self._walks:  # the run made a call, and the engine went on meanwhile
                        return
                    self._put_in_line(task)
            if group is not None and task not in self.line:
                stopped_groups.add(group)
            if subject:
                keys.add(subject.receipt)

    def update(self) -> None:
        """Bring the line up to date, without running anything."""
        for _ in self.walk():
            pass

    def remove(self, committed: list[Task], items: Mapping[Item, object]) -> None:
        """These have committed. The other plans still hold, as they were made on that forecast."""
        for task in committed:
            self.line.pop(task, None)
        # A read without `tx` has no guard, so only a new check can tell whether it missed a write.
        if self.needs(set(items)) or self._cache.logs_writes:
            self.disturb()
        else:
            for item in items:
                self.forecast.staged.pop(item, None)

    def disturb(self) -> None:
        """Plans have left the line, so the rest must be checked again before they are sent."""
        for task in [task for task in self.line if task.state not in (STAGED, COMMITTING)]:
            del self.line[task]
        self._checked_at = -1
        self._rebuild_forecast()

    def send_to_back(self, busy: Item) -> None:
        """Let the tasks that do not need a busy item go ahead of those that do."""
        late = {task for task, plan in self.line.items() if busy in plan.changes}
        groups: set[str | None] = set()
        keys: set[Item] = set()
        for task in self.tasks:
            receipt = task.subject.receipt if task.subject else None
            if task in late or task.message.group in groups or receipt in keys:
                late.add(task)
                groups |= {task.message.group} - {None}
                keys.update([receipt] if receipt else [])
        self.tasks = sorted(self.tasks, key=late.__contains__)

    def ready(self) -> list[Task]:
        return [task for task in self.line if task.state is STAGED]

    def needs(self, items: set[Item]) -> bool:
        """Whether a plan that is ready touches one of these."""
        return any(not items.isdisjoint(task.plan.changes) for task in self.ready())

    def read_too_early(self, task: Task, plan: Plan) -> bool:
        """Whether the run read without `tx`, and missed a write that comes before it."""
        read = self.forecast.missed_by(plan)
        if read is not None:
            task.tries.contested, task.tries.missed_a_write = read.token, True
        return read is not None

    def pending_writes(self) -> set[Item]:
        """The items that a plan in line will write, or that a transaction on its way touches."""
        plans = [plan for task, plan in self.line.items() if task.state is STAGED]
        written = {item for plan in plans for item, (_, write) in plan.changes.items() if write}
        return written | self._cache.in_flight

    def heads(self) -> set[Task]:
        """The unfinished tasks that have no unfinished task before them in a FIFO group."""
        first: dict[object, Task] = {}
        for task in self.tasks:
            if task.state is not DONE:
                first.setdefault(task.message.group or task, task)
        return set(first.values())

    def failing(self) -> list[Task]:
        found = [task for task in self.tasks if task.state is FAILING]
        heads = self.heads() if found else set()
        return [task for task in found if task in heads]

    def drop_finished(self, size: int) -> None:
        """Keep memory in proportion to the window's size, however large the batch is."""
        for task in [task for task in self.reservations.plans if task.state is DONE]:
            self.reservations.release(task)
        self.tasks = [task for task in self.tasks if task.state is not DONE]
        self._cache.trim_rows()
        if len(self._cache.known) > 4 * size:
            plans = [task.plan for task in self.tasks if task.state in (STAGED, COMMITTING)]
            plans += self.reservations.plans.values()
            needed = {item for plan in plans for item in plan.changes}
            needed |= {task.subject.receipt for task in self.tasks if task.subject}
            self._cache.forget(self._cache.known.keys() - needed)

    def _start_line_again(self) -> None:
        """Plans that have been sent cannot be taken back, so they stay at the front."""
        sent = {task: plan for task, plan in self.line.items() if task.state is COMMITTING}
        self.line.clear()
        self.line.update(sent)
        self._rebuild_forecast()
        self._checked_at = self._cache.version

    def _rebuild_forecast(self) -> None:
        self.forecast.staged = {}
        for plan in self.line.values():
            self.forecast.stage(plan)

    def _put_in_line(self, task: Task) -> None:
        if task.state is not STAGED:
            return
        plan, reservations = task.plan, self.reservations
        if item := self.forecast.contradiction(plan):
            # Readers run again together. But if the item keeps changing, they may be what slows
            # each other down, so then they take turns as writers do.
            task.tries.losses += 1
            takes_turns = plan.changes[item].write or task.tries.losses > READERS_LOSSES
            task.tries.contested = item if takes_turns else None
            reservations.stop_waiting(task)
            task.move(WAITING)
        elif plan.outside and self.read_too_early(task, plan):
            reservations.stop_waiting(task)
            task.move(WAITING)
        elif not reservations.plans or not reservations.in_the_way(
            task, plan, self.forecast.staged, calling=False
        ):
            self.forecast.stage(plan)
            self.line[task] = plan
