"""What happens in one simulated run: the items, the messages, and what goes wrong when."""

from dataclasses import dataclass, field, replace
from random import Random
from textwrap import indent

from onceward.local.faults import FAULTS
from tests.simulation.programs import NESTING, PLAIN, Writer
from tests.simulation.table_programs import EDITS, TableWriter

KILLER = "die()"  # a handler that ends its process
TIMEOUT = 30
MAX_MISHAPS = 3  # so that they alone never use up a message's receives
# For each maxReceiveCount, the seconds from a message's first failure to its last chance.
PROMISED = {5: 1215, 10: 5715}
DEPLOY_SECONDS = 900  # a FIFO head that the model rejects waits this long for a deploy
# These give an invocation no excuse for leaving a healthy message unfinished. Mishaps do.
RIVALS = ["outside_write"] * 3 + ["rival"] * 2 + ["vague_cancellation"]
MISHAPS = [*FAULTS, *["late_request", "successor", "stall"] * 2]
UNANSWERED = ["reply lost", "server error after", "late_request"]
CALL_MISHAPS = ["call refused", "call times out", "killed in call"]
SPELLS = ["outage", "throttled item", "busy", "provider down", "bad deploy"]


@dataclass(frozen=True)
class Message:
    key: str
    code: str
    group: str | None = None


@dataclass(frozen=True)
class Upset:
    """`kind` is one of the local stack's faults, a mishap of a call, or a method of `World`."""

    kind: str
    at: str  # "commit", "request", "run" or "call": what `nth` counts
    nth: int
    detail: object = None


@dataclass(frozen=True)
class Spell:
    kind: str
    seconds: int
    detail: str | None = None  # how DynamoDB fails, or the item or key that it concerns


@dataclass(frozen=True)
class Scenario:
    items: dict
    messages: list
    batch_size: int = 10
    upsets: list = field(default_factory=list)
    cramped: bool = False  # tiny limits split a batch as the real ones split a huge one
    spells: list = field(default_factory=list)
    max_receives: int = 5
    hot: str | None = None  # an item that another writer changes all the time
    concurrency: int = 1
    undo: bool = False  # every call has one
    interleaving: int = 0  # the seed that picks which thread runs next
    versioned: bool = False  # both tables are
    hasty: bool = False  # the engine reads ahead on random guesses
    queried: bool = False  # the table of C is, and it also has D, E and F

    @property
    def fifo(self):
        return any(message.group for message in self.messages)

    def __str__(self):
        lines = [
            f"Items {self.items}, in batches of {self.batch_size}, {self.max_receives} receives"
            + ", cramped" * self.cramped
            + f", {self.hot} is hot" * bool(self.hot)
            + f", concurrency {self.concurrency}"
            + ", with undos" * self.undo
            + ", hasty" * self.hasty
            + ", versioned" * self.versioned
            + ", queried" * self.queried
        ]
        for number, message in enumerate(self.messages):
            group = f", group {message.group}" if self.fifo else ""
            lines += [f"Message {number}, key {message.key}{group}:", indent(message.code, "    ")]
        return "\n".join([*lines, *map(str, self.upsets + self.spells)])


def generate(seed):
    """Each theme brings together what some kind of fault needs. Chance alone seldom would."""
    random = Random(seed)
    themes = [_anything, _ledger, _carts, _checkout, _bad_times, _documents, _partitions]
    theme = random.choice([*themes * 3, _slow])
    return _with_options(theme(random), random)


def _with_options(scenario, random):
    messages = scenario.messages
    if random.random() < 0.4:
        pause = f"Pause(after={random.choice([1, 1, 100, None])})"
        messages = [replace(m, code=m.code.replace("Retry(after=1)", pause)) for m in messages]
    # Callers that race each other are audited most strictly when nothing else disturbs them.
    concurrency = random.choice([1, 1, 1, 2, 4, 16])
    if sum("call(" in each.code for each in messages) > 2 and random.random() < 0.4:
        scarce = {name: {"n": random.choice([1, 2])} for name in "ABC"}
        scenario, concurrency = replace(scenario, items=scarce, upsets=[]), random.choice([4, 16])
    return replace(
        scenario,
        messages=messages,
        concurrency=concurrency,
        undo=random.random() < 0.5,
        interleaving=random.randrange(1000),
        hasty=random.random() < 0.5,
    )


def _anything(random, favourites=(), others=7):
    names = random.choice(["A", "A", "AB", "AB", "ABC"])
    # A few kinds of step at a time meet each other far more often than all of them at once.
    kinds = random.sample(["add", "add", "get", *PLAIN, *NESTING], random.randint(1, others))
    writer = Writer(random, names, [*favourites, *kinds])
    items = {name: writer.attributes() for name in names if favourites or random.random() < 0.8}
    upsets = [_upset(writer, RIVALS) for _ in range(random.randint(0, 4))]
    messages = _messages(writer)
    if random.random() < 0.06:  # it takes all the receives that its mates can spare
        killer = Message("killer", KILLER, writer.pick(*messages).group)
        messages.insert(random.randrange(len(messages)), killer)
    else:
        mishaps = MISHAPS + CALL_MISHAPS * 3 * ("call" in writer.kinds)
        upsets += [_upset(writer, mishaps) for _ in range(random.randint(0, MAX_MISHAPS))]
    cramped = random.random() < 0.3
    return Scenario(items, messages, writer.pick(10, 10, 5, 4, 3), upsets, cramped)


def _ledger(random):
    """Counters near their bounds, or handlers that give up by what they read."""
    return _anything(random, ["transfer"] * 3 + random.choice([["transfer"], ["give_up"]]) * 2, 1)


def _carts(random):
    """Short handlers add attributes to items that others read whole, over several transactions."""
    kinds = ["line"] * 4 + ["move", random.choice(["move", "rewrite", "get", "update"])]
    writer = Writer(random, random.choice(["A", "AB"]), kinds, lengths=(1, 1, 1, 2))
    items = {name: writer.attributes() for name in writer.items}
    upsets = [_upset(writer, RIVALS) for _ in range(writer.pick(0, 0, 1, 2))]
    for nth in random.sample([1, 2, 3, 4], writer.pick(1, 2, 3)):
        upsets.append(Upset(writer.pick(*UNANSWERED), "commit", nth, writer.pick(1, 1, 2)))
    cramped, versioned = random.random() < 0.9, random.random() < 0.25
    return Scenario(items, _messages(writer), 10, upsets, cramped, versioned=versioned)


def _documents(random):
    """Changes inside an item that merge with no read, among reads and writes of all of it."""
    reads = ["get", "typed_get", "typed_get", "move", "rewrite", "check"]
    others = random.sample([*reads, "put", "update", "delete", "line", *NESTING], 3)
    kinds = [*random.sample(EDITS, random.randint(1, 4)) * 2, *others]
    return _on_tables(TableWriter(random, random.choice(["A", "A", "AC"]), kinds), 0.9)


def _partitions(random):
    """Queries, while mates, rivals and outside writers add, change and delete rows."""
    others = random.sample(["put", "delete", "add", "get", "undo", "catch", "sell", *EDITS[:3]], 2)
    kinds = ["query", "admit", "take", random.choice(["query", "admit", "take", "put"]), *others]
    writer = TableWriter(random, random.choice(["CDE", "CDE", "CDEF", "ACD"]), kinds, (1, 1, 2, 3))
    return replace(_on_tables(writer, 0.6), queried=True)


def _on_tables(writer, filled):
    chance = writer.random.random
    items = {name: writer.attributes() for name in writer.items if chance() < filled}
    # The first commit has the most guards, so it is where another writer tells most.
    upsets = [replace(_upset(writer, RIVALS), at="commit", nth=1)]
    upsets += [_upset(writer, RIVALS) for _ in range(writer.pick(0, 1, 2, 3))]
    upsets += [_upset(writer, MISHAPS) for _ in range(writer.pick(0, 0, 1, 2))]
    size, cramped, versioned = writer.pick(10, 10, 4, 3), chance() < 0.3, chance() < 0.4
    return Scenario(items, _messages(writer, 10), size, upsets, cramped, versioned=versioned)


def _checkout(random):
    """Calls that depend on what others change."""
    return _anything(random, ["call", "sell", "sell", "transfer"], 2)


def _bad_times(random):
    """Troubles that outlast a receive, and FIFO heads that never succeed."""
    kind, limit = random.choice([*SPELLS, "busy", "bad deploy"]), random.choice([5, 5, 10])
    kinds = ["transfer", "line", "get"] + ["call"] * 3 * (kind == "provider down")
    writer = Writer(random, "AB", kinds)
    messages = _messages(writer, most=6)
    if kind == "busy":
        messages = [replace(each, code=writer.patient(each)) for each in messages]
    if random.random() < 0.3:
        messages.insert(0, Message("broken", "raise ValueError", messages[0].group))
    # All but a deploy that is never put right are over before a message's promised time.
    seconds = writer.pick(3, 40, 400, PROMISED[limit] - 100)
    if kind == "bad deploy":
        seconds = writer.pick(3, 100, DEPLOY_SECONDS - 60, 10**6)
    details = {
        "outage": ["server error", "throttled", "key disabled", "wrong key schema"],
        "throttled item": "AB",
        "busy": [None, *(each.key for each in messages[:3])],
        "bad deploy": [each.key for each in messages[:3]],
    }
    spell = Spell(kind, seconds, writer.pick(*details.get(kind, [None])))
    upsets = [_upset(writer, RIVALS + MISHAPS) for _ in range(writer.pick(0, 0, 1))]
    items = {name: {"n": 3} for name in "AB"}
    size, cramped = writer.pick(10, 10, 3), random.random() < 0.5
    return Scenario(items, messages, size, upsets, cramped, [spell], limit)


def _slow(random):
    """More work than one invocation has time for, or an item that changes while handlers work."""
    scenario = _anything(random, ["get", "transfer"], 1)
    hot = random.choice([None, "A"])
    work = "look(tx.get(A), 'm')\nwork(0.125)" if hot else f"work({random.choice([1, 3, 4])})"
    messages = [
        replace(each, code=f"{work}\n{each.code}")
        for each in scenario.messages
        if each.code != KILLER
    ]
    return replace(scenario, messages=messages, hot=hot, upsets=scenario.upsets[:1])


def _messages(writer, most=12):
    groups = writer.pick([None], [None], ["g"], ["g", "h"], ["g", "h"])
    # A message that keeps failing costs a run of redeliveries, so most scenarios have few.
    careless = writer.pick(0, 0, 0.15, 0.4)
    messages = []
    for number in range(writer.random.randint(3, most)):
        chance = writer.random.random
        key, code = f"k{number}", writer.block() if chance() < careless else writer.careful()
        if messages and chance() < 0.2:
            twin = writer.pick(*messages)
            key, code = twin.key, code if chance() < careless else twin.code
        messages.append(Message(key, code, writer.pick(*groups)))
    return messages


def _upset(writer, kinds):
    pick = writer.pick
    kind, detail = pick(*kinds), None
    points = ["commit", "commit", "request"]
    if kind == "outside_write":
        change = pick("set", "set", "set", "remove", "replace", "delete")
        values = writer.attributes() if change == "replace" else writer.outside_values()
        detail = writer.item(), change, values
    elif kind == "late_request":
        detail = pick(1, 2, 3, 6, 12, 1000)  # requests that overtake it
    elif kind == "stall":
        detail = pick(28, 29, 5)  # seconds: past the time for handlers, for commits, or neither
    elif kind in FAULTS:
        detail = pick(1, 1, 2, 4, 9)  # times in a row, within one invocation
    if kind in ("outside_write", "rival", "successor"):
        points += ["run"] + ["call"] * 2 * ("call" in writer.kinds)
    at = "call" if kind in CALL_MISHAPS else pick(*points)
    nth = writer.random.randint(1, 16) if at == "request" else pick(1, 1, 2, 2, 3, 3, 4, 5)
    return Upset(kind, at, nth, detail)


def smaller(scenario):
    """The scenario less one upset, spell, message, option or item, in every way."""
    for part in ("upsets", "spells", "messages"):
        entries = getattr(scenario, part)
        for index in reversed(range(len(entries))):
            yield replace(scenario, **{part: entries[:index] + entries[index + 1 :]})
    switches = ({name: False} for name in ("undo", "cramped", "versioned", "hasty"))
    for simpler in ({"concurrency": 1}, *switches):
        if replace(scenario, **simpler) != scenario:
            yield replace(scenario, **simpler)
    for name in scenario.items:
        yield replace(scenario, items={n: v for n, v in scenario.items.items() if n != name})
