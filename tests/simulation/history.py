"""What happened in a simulated run. A position is an index into the list of steps."""

from collections import Counter
from dataclasses import dataclass, field

from tests.simulation.scenarios import RIVALS, SPELLS


@dataclass(eq=False)
class Receive:
    """One invocation, with the batch that it received."""

    counts: dict  # each message's number, and how often it has been received
    start: int
    time: float
    invocation: object
    beside: list  # the invocations that were under way when it began
    rejected: set = field(default_factory=set)  # the messages that its model does not accept
    end: int | None = None
    acknowledged: dict = field(default_factory=dict)  # each number, and the position at the time
    delays: dict = field(default_factory=dict)  # each number, and the visibility that it was given
    runs: Counter = field(default_factory=Counter)
    read_at: dict = field(default_factory=dict)  # the position when each item was last read
    ran_at: dict = field(default_factory=dict)  # and when each message's last run ended
    upsets: list = field(default_factory=list)
    burst: tuple = (None, None, 0)  # a fault, its operation, and how many more times it strikes

    @property
    def mishaps(self):
        return [kind for kind in self.upsets if kind not in RIVALS and kind not in SPELLS]

    @property
    def troubles(self):
        """Whatever may keep a healthy message from committing."""
        return [kind for kind in self.upsets if kind not in RIVALS]

    @property
    def results(self):
        """For each message's number. An invocation that was killed has none."""
        return dict(zip(self.counts, self.invocation.results, strict=False))


@dataclass
class Receipt:
    number: int
    discarded: bool
    published: list
    looked: dict  # for each item, the position before which the run must have seen every attribute


@dataclass
class Step:
    """An atomic write. `by` is None for a writer outside Onceward."""

    by: Receive | None
    state: dict  # afterwards
    receipts: list = field(default_factory=list)
    late: bool = False


@dataclass
class Verdict:
    """The stored decision that a FIFO message will never run again."""

    by: Receive
    position: int
    time: float


@dataclass(eq=False)
class Call:
    """A handler's use of `tx.call`. It has a token only if it reached the provider.

    An undo is noted in the same way, with the token of the call that it reverses as its `key`.
    """

    by: Receive = field(repr=False)
    key: str
    name: str
    argument: int | None
    token: str | None = None
    ending: str | None = None  # "made", "declined", "refused" or "timed out"
    overdue: bool = False  # it began after its invocation had ended

    @property
    def stands(self):
        """Whether it took effect. Here a call that times out always has."""
        return self.ending in ("made", "timed out")
