"""What a handler does when it runs alone, on plain dicts. It shares no logic with the layer."""

import operator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace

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
    rolled_back: set = field(default_factory=set)  # calls answered in a savepoint that was dropped


def run(message, state, versioned, unseen=frozenset(), refused=frozenset()):
    """`state` maps the name of each item that exists to its attributes.

    `unseen` holds (item, attribute) pairs that someone else added just before the commit. As
    documented, iterating does not show those, and a put after a get leaves them in place.
    `refused` names the calls that the provider does not answer.
    """
    tx, calls = Alone(state, unseen, versioned), []

    def call(name, argument=None):
        calls.append((name, argument))
        if name in refused:
            raise programs.Refused
        answer = programs.answer(message.key, name, argument)
        tx.answered.append((name, argument))
        return answer

    try:
        programs.run(message.code, tx, _NAMES | {"call": call})
    except Discard:
        return Run("discarded", state, calls=calls, refused=refused, rolled_back=tx.rolled_back)
    except Poison:
        return Run("poison", state, calls=calls)
    except (ConditionFailed, Retry, ValueError, programs.Declined, programs.Refused):
        return Run("failed", state, calls=calls)
    if tx.ambiguous:
        return Run("failed", state, calls=calls)
    return Run("committed", tx.state, tx.published, calls, tx.declined, refused, tx.rolled_back)


def _die():
    raise Poison("it ends its process")


_NAMES = {name: name for name in [*"ABCDEF", "PARTS"]} | {"die": _die, "busy": bool, "work": float}


class Alone:
    """A transaction that checks and applies each step at once."""

    def __init__(self, state, unseen, versioned):
        self.state, self.unseen = deepcopy(state), set(unseen)
        self.before, self.versioned = state, versioned
        self.published, self.read = [], set()
        self.answered, self.rolled_back = [], set()
        self.staged = [False]  # whether there are effects, at each level of savepoints
        self.ambiguous = self.declined = False

    def get(self, item, model=None):
        self.read.add(item)
        if item not in self.state:
            return None
        if model:
            return _instance(model, self.state[item])
        return _Copy(self.state[item], {name for owner, name in self.unseen if owner == item})

    def query(self, table, partition, condition=None, reverse=False, limit=None, model=None):
        rows = [
            deepcopy(self.state[item]) | {"sk": sort_key}
            for item, (key, sort_key) in sorted(programs.ROWS.items(), reverse=reverse)
            if key == partition and item in self.state
        ]
        rows = [row for row in rows if condition is None or _holds(condition, row)][:limit]
        return [_instance(model, row) for row in rows] if model else rows

    def put(self, item, attributes, if_absent=False, condition=None):
        self._require(item, not (if_absent and item in self.state), condition)
        old = self.state.get(item, {}) if item in self.read else {}
        self.state[item] = {name: v for name, v in old.items() if (item, name) in self.unseen}
        self._set(item, dict(attributes.items()))

    def update(self, item, attributes, remove=(), condition=None, create=False):
        self._require(item, create or item in self.state, condition)
        self._set(item, attributes)
        for name in remove:
            self._remove(item, name)

    def delete(self, item, condition=None):
        self._require(item, True, condition)
        self.state.pop(item, None)
        self.staged[-1] = True

    def check(self, item, condition):
        self._require(item, True, condition)

    def add(self, item, name, delta, floor=None, ceiling=None, create=False):
        self._require(item, create or item in self.state)
        old = self._old(item, name, 0, int | Decimal)
        self._require(item, floor is None or old + delta >= floor)
        self._require(item, ceiling is None or old + delta <= ceiling)
        self._set(item, {name: old + delta})

    def append(self, item, name, values, create=False):
        self._require(item, create or item in self.state)
        self._set(item, {name: self._old(item, name, [], list) + values})

    def add_to_set(self, item, name, values, create=False):
        self._require(item, create or item in self.state)
        if values:
            self._set(item, {name: self._members(item, name, values) | set(values)})
        elif create:
            self._set(item, {})

    def remove_from_set(self, item, name, values):
        self._require(item, item in self.state)
        if values:
            members = self._members(item, name, values)
            members.difference_update(values)
            self._set(item, {})
            if not members:
                self._remove(item, name)

    def publish(self, destination, body):
        self.published.append(body)
        self.staged[-1] = True

    @contextmanager
    def savepoint(self):
        saved = deepcopy((self.state, self.unseen, self.published, self.ambiguous))
        self.staged.append(False)
        earlier = len(self.answered)
        try:
            yield
        except Exception:
            self.state, self.unseen, self.published, self.ambiguous = saved
            self.staged.pop()
            self.rolled_back.update(self.answered[earlier:])
            raise
        kept = self.staged.pop()
        self.staged[-1] |= kept

    def _set(self, item, attributes):
        self.state.setdefault(item, {})
        for name, value in attributes.items():
            self._holder(item, name, make=True)[_path(name)[-1]] = deepcopy(value)
            self.unseen.discard((item, _path(name)[0]))
        if self.versioned:  # once for each message, however often it writes
            old = self.before.get(item, {}).get(programs.VERSION, 0)
            self.state[item][programs.VERSION] = old + 1
        self.staged[-1] = True

    def _remove(self, item, name):
        self._holder(item, name).pop(_path(name)[-1], None)

    def _holder(self, item, name, make=False):
        """The map that the attribute is in."""
        holder = self.state.get(item, {})
        for step in _path(name)[:-1]:
            holder = holder.setdefault(step, {}) if make else holder.get(step, {})
            if not isinstance(holder, dict):
                raise Poison("not a map")
        return holder

    def _old(self, item, name, default, kind):
        old = self._holder(item, name).get(_path(name)[-1], default)
        if not isinstance(old, kind):
            raise Poison("a value of another kind")
        return old

    def _members(self, item, name, like):
        members = self._old(item, name, set(), set)
        if len({isinstance(each, str) for each in [*members, *like]}) > 1:
            raise Poison("a set of another kind")
        return members

    def _require(self, item, allowed, condition=None):
        if not allowed or (
            condition is not None and not _holds(condition, self.state.get(item, {}))
        ):
            self.declined = True
            self.ambiguous |= self.staged[-1]
            raise ConditionFailed("declined", _ANY_ITEM, self.get(item))


def _path(name):
    return (name,) if isinstance(name, str) else name


def _instance(model, item):
    fields = {name: item.get(name, kind()) for name, kind in model.__annotations__.items()}
    for name, kind in model.__annotations__.items():
        if not isinstance(fields[name], int | Decimal if kind is int else kind):
            raise ValueError("the item does not validate")
    return SimpleNamespace(**fields)


class _Copy(dict):
    def __init__(self, attributes, unseen):
        super().__init__(deepcopy(attributes))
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
    value, given = item, parts[1:]
    for step in parts[0].name.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    if sign.startswith("attribute_"):
        return (value is None) == (sign == "attribute_not_exists")
    if sign in ("=", "<>"):
        return (value == given[0]) == (sign == "=")
    if not isinstance(value, str if isinstance(given[0], str) else int | Decimal):
        return False
    if sign == "begins_with":
        return value.startswith(given[0])
    if sign == "BETWEEN":
        return given[0] <= value <= given[1]
    return {">=": operator.ge, "<": operator.lt}[sign](value, given[0])
