"""The things that a running handler can ask of the engine, and wait for."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from onceward._concurrency import threads
from onceward._core.running.timer import Watch
from onceward._core.tasks import Task
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.outside_reads import OutsideRead
from onceward._stores.dynamodb.algebra.plans import Plan
from onceward._stores.dynamodb.algebra.queries import Query


@dataclass(eq=False)
class Ask:
    watch: Watch
    since: float = field(default_factory=lambda: time.monotonic(), init=False)
    _answered: bool = field(default=False, init=False)
    # The answer comes in a tuple, since it may be None. If it is an Ending, the run stops with it.
    reply: threads.Mailbox[tuple[Any]] = field(
        default_factory=lambda: threads.Mailbox(), init=False
    )

    @property
    def open(self) -> bool:
        return not self._answered and self.watch.gate.ending is None

    def answer(self, answer: Any) -> None:
        self._answered = True
        self.watch.give_back(time.monotonic() - self.since)
        self.reply.put((answer,))


@dataclass(eq=False)
class Read(Ask):
    """Read this item. The answer is its forecast."""

    item: Item


@dataclass(eq=False)
class ReadRows(Read):
    """Read a query's rows, and its counter, which is `item`. The answer is their forecast."""

    query: Query


@dataclass(eq=False)
class Permit(Ask):
    """Check and reserve this plan, so that a call can be made.

    The answer maps each of `records` to what the table holds for it.
    """

    plan: Plan
    records: Sequence[Item]
    paced: bool
    # The tasks that must finish first, each with the item on which it is in the way.
    behind: dict[Task, Item] = field(default_factory=dict)


@dataclass(eq=False)
class Turn(Ask):
    """Commit the plans that are in line. The answer is None."""

    reads: Sequence[OutsideRead] | None = None  # if given, only writes that these would find matter
