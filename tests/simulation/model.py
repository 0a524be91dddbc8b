"""What a handler does when it runs alone, on plain dicts. It shares no logic with the layer."""

import operator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal

from onceward import ConditionFailed, Discard, Poison, Retry, Table
from tests.simulation import programs

_ANY_ITEM = Table("model", key="id")["any"]


@dataclass
class Run:
    ending: str  # "committed", "discarded", "poison" or "failed"
    state: dict
    published: list = field(default_factory=list)
    calls: list = field(default_factory=list)  # each one's name and argument
    declined: bool = False
    refused: frozenset = frozenset()


def run(message, state, unseen=frozenset(), refused=frozenset()):
    """`state` maps the name of each item that exists to its attributes.

    `unseen` holds (item, attribute) pairs that someone else added just before the commit. As
    documented, iterating does not show those, and a put after a get leaves them in place.
    `refused` names the calls that the provider does not answer.
    """
    tx, calls = Alone(state, unseen), []

    def call(name, argument=None):
        calls.append((name, argument))
        if name in refused:
            raise programs.Refused
        return programs.answer(message.key, name, argument)

    try:
        programs.run(message.code, tx, _NAMES | {"call": call})
    except Discard:
        return Run("discarded", state, calls=calls, refused=refused)
    except Poison:
        return Run("poison", state, calls=calls)
    except (ConditionFailed, Retry, ValueError, programs.Declined, programs.Refused):
        return Run("failed", state, calls=calls)
    if tx.ambiguous:
        return Run("failed", state, calls=calls)
    return Run("committed", tx.state, tx.published, calls, tx.declined, refused)


def _die():
    raise Poison("it ends its process")


_NAMES = {"A": "A", "B": "B", "C": "C", "die": _die, "busy": bool, "work": float}


class Alone:
    """A transaction that checks and applies each step at once."""

    def __init__(self, state, unseen):
        self.state, self.unseen = deepcopy(state), set(unseen)
        self.published, self.read = [], set()
        self.staged = [False]  # whether there are effects, at each level of savepoints
        self.ambiguous = self.declined = False

    def get(self, item):
        self.read.add(item)
        if item not in self.state:
            return None
        return _Copy(self.state[item], {name for owner, name in self.unseen if owner == item})

    def put(self, item, attributes, if_absent=False, condition=None):
        self._require(item, not (if_absent and item in self.state), condition)
        old = self.state.get(item, {}) if item in self.read else {}
        self.state[item] = {name: v for name, v in old.items() if (item, name) in self.unseen}
        self._set(item, dict(attributes.items()))

    def update(self, item, attributes, remove=(), condition=None, create=False):
        self._require(item, create or item in self.state, condition)
        self._set(item, attributes)
        for name in remove:
            self.state[item].pop(name, None)

    def delete(self, item, condition=None):
        self._require(item, True, condition)
        self.state.pop(item, None)
        self.staged[-1] = True

    def check(self, item, condition):
        self._require(item, True, condition)

    def add(self, item, name, delta, floor=None, ceiling=None, create=False):
        self._require(item, create or item in self.state)
        old = self.state.get(item, {}).get(name, 0)
        if not isinstance(old, int | Decimal):
            raise Poison("not a number")
        self._require(item, floor is None or old + delta >= floor)
        self._require(item, ceiling is None or old + delta <= ceiling)
        self._set(item, {name: old + delta})

    def publish(self, destination, body):
        self.published.append(body)
        self.staged[-1] = True

    @contextmanager
    def savepoint(self):
        saved = deepcopy((self.state, self.unseen, self.published, self.ambiguous))
        self.staged.append(False)
        try:
            yield
        except Exception:
            self.state, self.unseen, self.published, self.ambiguous = saved
            self.staged.pop()
            raise
        kept = self.staged.pop()
        self.staged[-1] |= kept

    def _set(self, item, attributes):
        self.state.setdefault(item, {}).update(attributes)
        self.unseen -= {(item, name) for name in attributes}
        self.staged[-1] = True

    def _require(self, item, allowed, condition=None):
        if not allowed or (
            condition is not None and not _holds(condition, self.state.get(item, {}))
        ):
            self.declined = True
            self.ambiguous |= self.staged[-1]
            raise ConditionFailed("declined", _ANY_ITEM, self.get(item))


class _Copy(dict):
    def __init__(self, attributes, unseen):
        super().__init__(attributes)
        self.unseen = unseen

    def __bool__(self):
        return True  # a real item has its key

    def __setitem__(self, name, value):
        super().__setitem__(name, value)
        self.unseen.discard(name)

    def items(self):
        return [(name, value) for name, value in super().items() if name not in self.unseen]


def _holds(condition, item):
    sign, parts = condition.expression_operator, condition.get_expression()["values"]
    if sign in ("AND", "OR", "NOT"):
        truths = [_holds(part, item) for part in parts]
        return {"AND": all(truths), "OR": any(truths), "NOT": not truths[0]}[sign]
    value, given = item.get(parts[0].name), parts[1:]
    if sign.startswith("attribute_"):
        return (value is None) == (sign == "attribute_not_exists")
    if sign in ("=", "<>"):
        return (value == given[0]) == (sign == "=")
    if not isinstance(value, int | Decimal):
        return False
    if sign == "BETWEEN":
        return given[0] <= value <= given[1]
    return {">=": operator.ge, "<": operator.lt}[sign](value, given[0])
