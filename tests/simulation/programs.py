"""Random handlers. Each is Python source, so a failure shows code that a person can read."""

import json
from dataclasses import dataclass
from decimal import Decimal
from textwrap import indent

from boto3.dynamodb.conditions import Attr, Key
from pydantic import BaseModel

from onceward import ConditionFailed, Discard, Pause, Poison, Queue, Retry

OUT = Queue("https://sqs.us-east-1.amazonaws.com/123456789012/out")
NAMES = ["n", "m", "s"]  # two counters and a label
LINES = list("pqrtuvwz")  # no item starts with these, so writing one adds an attribute
ROWS = {"C": ("a", "c"), "D": ("a", "d"), "E": ("a", "e"), "F": ("b", "f")}  # the keys in PARTS
VERSION = "version"
SHOWN = [*NAMES, *LINES, "map", "log", "tags", VERSION]  # all but the keys
DECLINED = 3  # the argument that the provider declines
# Few and small, so that bounds are often met exactly and conditions go both ways.
NUMBERS = [1, 0, 2, 3, 5]
LABELS = ["x", "y", 1]
NESTING = ["catch", "branch", "undo"]
PLAIN = ["add", "get", "put", "update", "rewrite", "delete", "check", "publish", "call", "give_up"]
_CATCH = "except ConditionFailed as error:"


class Declined(Exception):
    """The provider will never accept this call."""


class Refused(Exception):
    """The provider cannot take calls just now, and did nothing."""


class Counts(BaseModel):
    n: int = 0
    m: int = 0


@dataclass
class Label:
    s: str = ""  # an item whose label is a number does not validate


def answer(key, name, argument):
    """What the provider answers when all is well."""
    if argument == DECLINED:
        raise Declined
    return f"{name} of {key} for {argument}"


def run(code, tx, names):
    """Runs against the real transaction and the model's alike, and publishes all that it saw.

    `names` has the items, the table `PARTS`, and the functions `call`, `die`, `busy` and `work`.
    """
    seen = []
    helpers = {
        "see": seen.append,
        "look": lambda item, name: None if item is None else item.get(name),
        "count": _count,
        "whole": _whole,
        "fields": lambda instance: instance and vars(instance),
        "item_of": lambda row: names[row["sk"].upper()],
    }
    public = (Attr, ConditionFailed, Discard, Pause, Poison, Retry, Declined, Refused)
    public += (Key, Counts, Label)
    exec(code, {"tx": tx, "OUT": OUT, **names, **helpers, **{c.__name__: c for c in public}})
    if seen:
        tx.publish(OUT, json.dumps(seen, default=_plain, sort_keys=True))


def _plain(value):
    return sorted(value) if isinstance(value, set) else int(value)


def _count(item, name):
    value = None if item is None else item.get(name)
    return int(value) if isinstance(value, int | Decimal) else 0


def _whole(item):
    return None if item is None else {n: v for n, v in item.items() if n in SHOWN}


class Writer:
    """Writes handlers over these items, from these kinds of step."""

    def __init__(self, random, items, kinds, lengths=(1, 2, 2, 3)):
        self.random, self.items, self.kinds, self.lengths = random, items, kinds, lengths
        self.calls = 0

    def pick(self, *options):
        return self.random.choice(options)

    def value(self, name):
        return self.pick(*LABELS if name == "s" else NUMBERS)

    def attributes(self):
        return {name: self.value(name) for name in self.pick("n", "nm", "ns", "nms", "s", "m", "")}

    def outside_values(self):
        name = self.pick(self.name(), *LINES * ("line" in self.kinds))
        return {name: self.pick(*NUMBERS)}

    def item(self):
        return self.pick(*self.items)

    def name(self):
        return self.pick("n", "n", *NAMES)

    def block(self, depth=0):
        kinds = [kind for kind in self.kinds if depth < 2 or kind not in NESTING] or ["add"]
        steps = range(self.pick(*self.lengths) if depth == 0 else self.pick(1, 1, 2))
        return "\n".join(getattr(self, self.pick(*kinds))(depth) for _ in steps)

    def inner(self, depth):
        return indent(self.block(depth + 1), "    ")

    def condition(self):
        def simple():
            name = self.name()
            ordered = () if name == "s" else ("gte({})", "lt({})", "between(1, 3)")
            test = self.pick("eq({})", "ne({})", "exists()", "not_exists()", *ordered)
            return f"Attr({name!r}).{test.format(repr(self.value(name)))}"

        form = self.pick("{}", "{}", "{}", "~{}", "{} | {}", "{} & {}")
        return form.format(*(simple() for _ in range(form.count("{}"))))

    def maybe_condition(self):
        return f", condition={self.condition()}" if self.pick(False, False, True) else ""

    def observation(self, item):
        form = self.pick("look({}, {!r})", "look({}, {!r})", "{} is None", "whole({})")
        return form.format(item, self.name())

    def add(self, _):
        name = self.pick(*"nnnm" * 8, "s")  # now and then, what may not be a number
        delta = self.pick(-1, 1, -2, 2, -3, 3, 0)
        bounds = self.pick(
            "", ", floor=0", ", floor=0", ", ceiling=4", ", floor=1, ceiling=5", ", floor=-2"
        )
        return f"tx.add({self.item()}, {name!r}, {delta}{bounds}{self.pick('', ', create=True')})"

    def transfer(self, _):
        delta = self.pick(-1, 1, -2, 2, -3, 3)
        bound = ", floor=0" if delta < 0 else self.pick("", "", ", ceiling=5")
        return f"tx.add({self.item()}, 'n', {delta}{bound})"

    def get(self, _):
        return f"see({self.observation(f'tx.get({self.item()})')})"

    def put(self, _):
        options = self.pick("", "", ", if_absent=True") + self.maybe_condition()
        return f"tx.put({self.item()}, {self.attributes()}{options})"

    def update(self, _):
        values = self.attributes()
        name = self.pick(None, *(name for name in NAMES if name not in values))
        options = f", remove={[name]}" * bool(name) + self.pick("", ", create=True")
        return f"tx.update({self.item()}, {values}{options}{self.maybe_condition()})"

    def rewrite(self, _):
        item, name = self.item(), self.name()
        value = self.pick(f"count(old, {self.name()!r}) + 1", f"count(old, {name!r})", "2")
        form = self.pick(
            "tx.update({item}, {{{name!r}: {value}}}, create=True)",
            "tx.put({item}, {{{name!r}: {value}}})",
            "new = old or {{}}\nnew[{name!r}] = {value}\ntx.put({item}, new)",
        )
        return f"old = tx.get({item})\n" + form.format(item=item, name=name, value=value)

    def delete(self, _):
        return f"tx.delete({self.item()}{self.maybe_condition()})"

    def check(self, _):
        return f"tx.check({self.item()}, {self.condition()})"

    def publish(self, _):
        return f"tx.publish(OUT, {self.pick('one', 'two')!r})"

    def call(self, _):
        self.calls += 1
        argument = self.pick("", "", f", count(tx.get({self.item()}), 'n')")
        call = f"see(call('call{self.calls}'{argument}))"
        passing = "except (Refused, TimeoutError):"
        again = f"try:\n    {call}\n    break\n{passing}\n    if last:\n        raise"
        return self.pick(
            call,
            f"try:\n    {call}\nexcept Declined:\n    see('no')",
            f"try:\n    {call}\nexcept (Declined, Refused, TimeoutError):\n    see('no')",
            f"try:\n    {call}\n{passing}\n    raise Retry(after=1)",
            f"for last in (False, True):\n{indent(again, '    ')}",
        )

    def sell(self, depth):
        """A call that is made only while there is stock."""
        item, call = self.item(), self.call(depth)
        take = f"tx.add({item}, 'n', -1, floor=0)"
        return self.pick(
            f"{take}\n{call}",
            f"{call}\n{take}",
            f"if count(tx.get({item}), 'n') > 0:\n{indent(call, '    ')}\n    {take}",
        )

    def line(self, _):
        item, name = self.item(), self.pick(*LINES)
        return self.pick(
            f"tx.add({item}, {name!r}, 1, create=True)",
            f"tx.update({item}, {{{name!r}: 2}}, create=True)",
        )

    def move(self, _):
        """Reads an item whole, as a checkout reads a cart."""
        source, target = self.item(), self.item()
        then = self.pick(f"tx.delete({source})", f"tx.put({source}, {{}})", "see(lines)")
        return f"lines = whole(tx.get({source})) or {{}}\ntx.put({target}, lines)\n{then}"

    def patient(self, message):
        """The message's handler, after a wait for something that is busy. Twins stay alike."""
        error = ("Retry(after=1)", "Retry(after=1)", "Retry()", "ValueError")[len(message.code) % 4]
        return f"if busy():\n    raise {error}\n{message.code}"

    def give_up(self, _):
        error = self.pick(*["Discard('no')"] * 3, "Poison('no')", "Retry(after=5)", "ValueError()")
        return f"if {self.test()}:\n    raise {error}"

    def test(self):
        item = f"tx.get({self.item()})"
        form = self.pick("count({}, 'n') > 2", "count({}, 'n') < 1", "look({}, 's') == 'x'")
        return self.pick(form, form, "{} is None").format(item)

    def branch(self, depth):
        return f"if {self.test()}:\n{self.inner(depth)}\nelse:\n{self.inner(depth)}"

    def careful(self):
        """A whole handler that turns any decline into a message."""
        seen = self.pick("'declined'", "'declined'", self.observation("error.item"))
        body = indent(self.block(), " " * 8)
        return f"try:\n    with tx.savepoint():\n{body}\n{_CATCH}\n    see({seen})"

    def catch(self, depth):
        body = self.inner(depth)
        if self.pick(True, True, True, False):
            body = indent(f"with tx.savepoint():\n{body}", "    ")
        seen = self.pick("'declined'", "'declined'", self.observation("error.item"))
        then = "\n" + self.inner(depth) if self.pick(False, False, True) else ""
        return f"try:\n{body}\n{_CATCH}\n    see({seen}){then}"

    def undo(self, depth):
        body = indent(f"with tx.savepoint():\n{self.inner(depth)}\n    raise KeyError", "    ")
        return f"try:\n{body}\nexcept KeyError:\n    pass"
