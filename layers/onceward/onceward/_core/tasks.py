"""The life of a task: the work that has one receipt. Most messages are one task.

    WAITING -> RUNNING -> STAGED -> COMMITTING -> DONE
                  |
                  +-----> FAILING --------------> DONE

A task goes back to WAITING whenever something that its last run relied on proves to be untrue.
It goes straight to DONE if its receipt turns up, if its FIFO group stops, or if time runs out.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum, auto

from onceward._core.calls.ledger import Memory
from onceward._core.decoding.handlers import Parsed
from onceward._core.deliveries import Delivery
from onceward._core.endings import Failed, Planned
from onceward._core.stored.receipts import Identity
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.plans import Plan
from onceward._stores.dynamodb.api.packing import MAX_ACTIONS
from onceward._stores.dynamodb.batching.habits import Habits
from onceward.outcomes import Result


class State(IntEnum):
    WAITING = auto()  # its handler has yet to run, or to run again
    RUNNING = auto()
    STAGED = auto()  # it has a plan
    COMMITTING = auto()  # its plan has been sent
    FAILING = auto()  # it has an error, which is not confirmed yet
    DONE = auto()  # it has its outcome


WAITING, RUNNING, STAGED, COMMITTING, FAILING, DONE = State

# From each state, the states that a task may move to.
_MOVES = {
    WAITING: (RUNNING, FAILING, DONE),
    RUNNING: (STAGED, FAILING, WAITING),
    STAGED: (COMMITTING, FAILING, WAITING, DONE),
    COMMITTING: (DONE, STAGED),
    FAILING: (DONE, FAILING, WAITING),
    DONE: (),
}
# What a task holds in each state.
_HOLDS = {STAGED: Planned, COMMITTING: Planned, FAILING: Failed, DONE: Result}


@dataclass(slots=True)
class Subject:
    """What a task is about, if its message could be parsed."""

    parsed: Parsed
    identity: Identity
    receipt: Item
    calls: Memory
    habits: Habits  # its handler's


@dataclass(slots=True)
class Tries:
    """What has gone wrong for a task so far in this invocation."""

    gathers: int = 0  # runs that were stopped so that a read could be shared
    doubts: int = 0  # failures that turned out to rest on an outdated read
    losses: int = 0  # plans that were dropped because an item had changed
    pauses: int = 0
    setbacks: int = 0  # commits lost to a conflict, throttling or a fault
    unanswered: int = 0  # those among them that may have gone through
    error: BaseException | None = None  # the latest setback or pause
    pack_limit: int = MAX_ACTIONS
    leads: bool = False  # one of its items is busy, so it goes first in its pack
    contested: Item | None = None  # an item that it lost to another task of this batch
    missed_a_write: bool = False  # with a read of its own, which did not go through `tx`
    repeated: bool = False  # it has had its extra run to clear up a call that is in doubt
    refusal: Failed | None = None  # what `process` will raise, once its calls are undone
    read_ahead: bool = False  # its items have been read ahead, which is tried only once


@dataclass(slots=True, eq=False)
class Task:
    message: Delivery
    subject: Subject | None = None
    identity: tuple[str, str] | None = None  # receipt id and fingerprint; it outlives `subject`
    calls: Memory | None = None  # if it is done, and has calls but no receipt
    tries: Tries = field(default_factory=Tries)
    state: State = WAITING
    held: Planned | Failed | Result | None = None

    def move(self, state: State, held: Planned | Failed | Result | None = None) -> None:
        """The only place where a task changes state."""
        if state not in _MOVES[self.state] or not isinstance(held, _HOLDS.get(state, type(None))):
            raise AssertionError(f"a task cannot go from {self.state.name} to {state.name}")
        self.state, self.held = state, held
        if isinstance(held, Result):
            if self.subject and self.subject.calls.states and not held.outcome.acknowledged:
                self.calls = self.subject.calls
            self.subject = None  # a large batch need not keep every parsed message

    @property
    def planned(self) -> Planned:
        assert isinstance(self.held, Planned)
        return self.held

    @property
    def plan(self) -> Plan:
        assert isinstance(self.held, Planned)
        return self.held.plan

    @property
    def failure(self) -> Failed:
        assert isinstance(self.held, Failed)
        return self.held

    @property
    def result(self) -> Result | None:
        return self.held if isinstance(self.held, Result) else None
