"""The life of a task: the work that has one receipt. Most messages are one task.

    WAITING -> RUNNING -> STAGED -> COMMITTING -> DONE
                  |
                  +-----> FAILING --------------> DONE

Other code only says what has happened to a task, and the table here decides where that leads. The
scheduler takes the tasks that are WAITING, and the store those that are STAGED or FAILING.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, auto

from onceward._core.boundary.endings import Again, Failed, Staged
from onceward._core.calls.ledger import Memory
from onceward._core.decoding.handlers import Parsed
from onceward._core.deliveries import Delivery, Part
from onceward._core.stored.receipts import Identity
from onceward._core.stored.records import Record


class State(IntEnum):
    WAITING = auto()  # its handler has yet to run, or to run again
    RUNNING = auto()
    STAGED = auto()  # its effects are ready to commit
    COMMITTING = auto()  # they have been sent, and may commit at any moment
    FAILING = auto()  # it has an error, which is not confirmed yet
    DONE = auto()  # it has its outcome


WAITING, RUNNING, STAGED, COMMITTING, FAILING, DONE = State


class Started:
    """Its handler is about to be called."""


class Sent:
    """The store has asked for its effects to be committed."""


class Returned:
    """That request has ended, and its effects are not known to have committed."""


@dataclass(slots=True)
class Committed:
    """This run's effects and this receipt are durable."""

    receipt: Record


@dataclass(slots=True)
class Duplicate:
    """This receipt for the same message was found, and is durable."""

    receipt: Record


class Left:
    """It gets no receipt in this invocation: it has failed, is held, or has run out of time."""


Event = Started | Staged | Failed | Again | Sent | Returned | Committed | Duplicate | Left
_ENDINGS = (Staged, Failed)

# `Again` says that its last run does not count: it was stopped or paused, or something that it
# relied on has proved to be untrue.
_NEXT: dict[State, dict[type[Event], State]] = {
    WAITING: {Started: RUNNING, Failed: FAILING, Duplicate: DONE, Left: DONE},
    RUNNING: {Staged: STAGED, Failed: FAILING, Again: WAITING},
    STAGED: {Sent: COMMITTING, Failed: FAILING, Again: WAITING, Duplicate: DONE, Left: DONE},
    COMMITTING: {Committed: DONE, Returned: STAGED},
    FAILING: {Failed: FAILING, Again: WAITING, Duplicate: DONE, Left: DONE},
    DONE: {},
}


@dataclass(slots=True)
class Subject:
    """What a task is about, if its message could be parsed."""

    parsed: Parsed
    identity: Identity
    calls: Memory


@dataclass(slots=True, eq=False)
class Task(Part):
    """A store may derive from it, to keep notes of its own."""

    message: Delivery
    subject: Subject | None = None
    state: State = WAITING
    ending: Staged | Failed | None = None  # how its last run ended, for as long as that counts
    setback: BaseException | None = None  # why it last had to try again, in case time runs out
    may_have_committed: bool = False  # the store has answered `Unknown`
    pauses: int = 0
    refusal: Failed | None = None  # what `process` will raise, once its calls are undone

    def on(self, event: Event) -> None:
        """The only place where a task changes state."""
        if (state := _NEXT[self.state].get(kind := type(event))) is None:
            raise AssertionError(f"a {self.state.name} task cannot take {kind.__name__}")
        self.state = state
        if isinstance(event, _ENDINGS):
            self.ending = event
        elif state is WAITING:
            self.ending = None
        elif state is DONE:
            self.has_receipt = kind is Committed or kind is Duplicate
            if not self.has_receipt and self.subject and self.subject.calls.states:
                self.calls = self.subject.calls
            self.subject = self.ending = None  # a large batch need not keep every parsed message

    @property
    def failure(self) -> Failed:
        assert isinstance(self.ending, Failed)
        return self.ending
