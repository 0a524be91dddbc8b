"""The work of one round that is not in the window yet, and the order in which it gets there."""

from __future__ import annotations

import gc
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from onceward._core import order
from onceward._core.deliveries import ROOM, Delivery
from onceward._core.intake.opening import Intake
from onceward._core.store import Batch
from onceward._core.tasks import Task

MAX_WAITING_MESSAGES = 32
MAX_WAITING_RECORDS = 100_000
LONGEST_SLICE = 1.0  # seconds of decoding and parsing, after which handlers get a turn
# Tasks are parsed, identified and given to the store in lots. A processor is much quicker at
# repeating one short step than at going through all three for each task.
LOT = 32


class Backlog:
    def __init__(self, intake: Intake, batch: Batch, messages: Iterable[Delivery]) -> None:
        self._intake, self._batch = intake, batch
        self._unopened = deque(messages)
        self._partial: list[Delivery] = []  # opened, with records that are not tasks yet
        self._large: list[Delivery] = []  # fetched or decoded, and not finished
        self._failed_size = self._uncollected = 0
        self._open_at = 0.0  # until then, the messages that are already open have the time
        intake.expect(self._unopened)

    def __len__(self) -> int:
        return len(self._unopened) + len(self._partial)

    @property
    def partial(self) -> Sequence[Delivery]:
        return self._partial

    def fill(self) -> Iterator[Task]:
        """Add to the window until it is full, or a slice of time is used up. Yields each task."""
        lot: list[Task] = []
        for new in self._parse():
            lot += new
            # A large message goes alone. Its size limits the window, and hashing it may be what
            # ends the process, for which no later message must get the blame.
            if len(lot) >= LOT or self._large:
                self._intake.identify()
                yield from lot
                lot = []
        self._intake.identify()
        yield from lot

    def _parse(self) -> Iterator[list[Task]]:
        batch = self._batch
        tasks, size, pace = batch.tasks, batch.size + min(batch.sent, batch.size), batch.pace
        self._release_finished()
        weight = _weight(tasks) if self and self._large else 0
        began = now = time.monotonic()
        seconds = min(LONGEST_SLICE, (pace.run_by - began) / 10)
        while self and len(tasks) < size and weight < ROOM and not pace.over:
            if tasks and now > began + seconds:
                return
            may_open = now >= self._open_at or not (tasks or self._partial)
            # A long message must not use up its batch-mates' time. So it waits while there are
            # others to open, and then the one that is nearest to its end goes on.
            message = self._next_to_open() if may_open else None
            message = message or min(self._partial, key=_left, default=None)
            # A suspect is parsed alone, so that it can be blamed if the process dies meanwhile.
            if message is None or (message.deaths and self._batch.workers.running):
                return
            if opening := message.progress is None:
                self._unopened.remove(message)
                new = self._intake.open(message)
                message.tasks += new
                if message.size:
                    self._large.append(message)
                if message.progress is not None:
                    self._partial.append(message)
            elif self._batch.groups.is_held(message):
                self._give_up(message)
                continue
            else:
                new = self._intake.go_on(message, size - len(tasks), ROOM - weight, seconds)
                if not _left(message):
                    self._partial.remove(message)
            tasks += new
            yield new
            weight += _weight(new) if self._large else 0
            now = time.monotonic()
            # Opening a batch of slow messages could take the whole invocation, with nothing
            # committed. So what is open now gets as much time as the opening took.
            if opening and now > began + seconds:
                self._open_at = now + (now - began)

    def _release_finished(self) -> None:
        """After a bad deploy every message fails, and a batch of large ones must still fit."""
        large, self._large = self._large, []
        for message in large:
            if _left(message) or not all(task.result for task in message.tasks):
                self._large.append(message)
                continue
            message.carried = None
            self._uncollected += message.size if message.size > ROOM // 4 else 0
            if any(task.result and task.result.error for task in message.tasks):
                self._failed_size += message.size
                if self._failed_size > ROOM:
                    message.drop_tracebacks()
        # A run leaves reference cycles behind. Python collects those by their number and not by
        # their size, so it would let dozens of huge payloads pile up.
        if self._uncollected > 4 * ROOM:
            self._uncollected = 0
            gc.collect()

    def _next_to_open(self) -> Delivery | None:
        if not self._partial:
            return self._unopened[0]
        waiting = [each.progress for each in self._partial if each.progress]
        crowded = sum(each.count for each in waiting) >= MAX_WAITING_RECORDS
        if (
            crowded
            or len(waiting) >= MAX_WAITING_MESSAGES
            or sum(each.size for each in waiting) >= ROOM
        ):
            return None
        return order.next_to_open(self._unopened, self._partial)

    def abandon(self) -> None:
        """Time is up. The window's tasks must have been abandoned first."""
        for message in list(self._partial):
            self._give_up(message)
        self._batch.settler.abandon_unopened(self._unopened)

    def _give_up(self, message: Delivery) -> None:
        """One task stands for all the records that are left, so the message is not acknowledged."""
        assert message.progress is not None
        self._partial.remove(message)
        message.progress.close()
        self._batch.settler.abandon_unopened([message])


def _left(message: Delivery) -> int:
    return message.progress.left if message.progress else 0


def _weight(tasks: list[Task]) -> int:
    return sum(t.subject.parsed.payload.size if t.subject else t.message.size for t in tasks)
