"""The things that a running handler can ask of the session, and wait for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onceward._core.running.asks import Ask
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.outside_reads import OutsideRead
from onceward._stores.dynamodb.algebra.plans import Plan
from onceward._stores.dynamodb.algebra.queries import Query
from onceward._stores.dynamodb.batching.work import Work


@dataclass(eq=False)
class Read(Ask):
    """Read this item. The answer is its forecast."""

    item: Item
    awaits_commits = False


@dataclass(eq=False)
class ReadRows(Read):
    """Read a query's rows, and its counter, which is `item`. The answer is their forecast."""

    query: Query


@dataclass(eq=False)
class Permit(Ask):
    """Check and reserve this plan, so that a call can be made.

    The answer maps the id of each of `records` to what the table holds for it.
    """

    task: Work
    plan: Plan
    records: Sequence[Item]
    paced: bool
    # The tasks that must finish first, each with the item on which it is in the way.
    behind: dict[Work, Item] = field(default_factory=dict)


@dataclass(eq=False)
class Turn(Ask):
    """Commit the plans that are in line. The answer is None."""

    reads: Sequence[OutsideRead] | None = None  # if given, only writes that these would find matter
