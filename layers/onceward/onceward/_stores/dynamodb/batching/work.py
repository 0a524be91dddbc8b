"""A task, with what this store notes about it during one invocation."""

from __future__ import annotations

from dataclasses import dataclass

from onceward._core.boundary.endings import Staged
from onceward._core.tasks import Task
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.plans import Plan
from onceward._stores.dynamodb.api.packing import MAX_ACTIONS


@dataclass(slots=True, eq=False)
class Work(Task):
    receipt: Item | None = None  # unless its message could not be parsed

    # Each count bounds one kind of retry, so that no task can use up the invocation's time.
    gathers: int = 0  # runs that were stopped so that a read could be shared
    doubts: int = 0  # failures that turned out to rest on an outdated read
    losses: int = 0  # plans that were dropped because an item had changed
    setbacks: int = 0  # commits lost to a conflict, throttling or a fault
    unanswered: int = 0  # those among them that may have gone through
    repeated: bool = False  # it has had its extra run to clear up a call that is in doubt
    read_ahead: bool = False  # its items have been read ahead

    # What those have taught about how to run it and pack it next time.
    pack_limit: int = MAX_ACTIONS
    leads: bool = False  # one of its items is busy, so it goes first in its pack
    contested: Item | None = None  # an item that it lost to another task of this batch
    missed_a_write: bool = False  # with a read of its own, which did not go through `tx`
    crowded: bool = False  # it lost its turn to call over such a read, which may not be its own
    is_calling: bool = False  # its latest run has got as far as a call

    @property
    def plan(self) -> Plan:
        assert isinstance(self.ending, Staged)
        return self.ending.effects  # type: ignore[no-any-return]
