"""Judges a guard on an item that has been read, and says why it fails."""

from __future__ import annotations

from dataclasses import replace
from decimal import Decimal
from typing import Any

from onceward._naming import Naming, listing, naming
from onceward._stores.dynamodb.algebra import paths
from onceward._stores.dynamodb.algebra.paths import Name
from onceward._stores.dynamodb.algebra.plans import Guard, Range
from onceward._stores.dynamodb.algebra.values import ABSENT, ZERO, Attributes

_WORDS = {
    "M": "a map",
    "L": "a list",
    "SS": "a set of strings",
    "NS": "a set of numbers",
    "BS": "a set of bytes",
}


def judge(guard: Guard, state: Attributes | None) -> tuple[Guard | None, Naming | None]:
    """If the guard holds, return it. If not, return a guard for the reason, and that reason.

    A handler that catches ConditionFailed has learnt something about the item. What it does next
    may commit only while the condition still fails in the same way. A value of the wrong kind is
    no failed condition, and has a reason but no guard.
    """
    if guard.exists is (state is None):
        problem = naming("the item does not exist" if state is None else "the item already exists")
        return Guard(state is not None), problem
    exists = state is not None  # the handler can tell from the error's item
    for condition in guard.conditions:
        if not condition.holds(state):
            problem = naming("the condition on {} fails", listing(sorted(condition.names)))
            return Guard(exists, conditions=(condition.negated(),)), problem
    if (name := guard.wrong_kind(state)) is not None:
        wanted = next((_WORDS[kind] for kind in _WORDS if kind in guard.kinds[name]), "absent")
        return None, naming("{} is not {kind}", _shown(name), kind=wanted)
    for name, span in guard.ranges.items():
        value = paths.find(state, name)
        if not isinstance(value := ZERO if value is ABSENT or value is None else value, Decimal):
            return None, naming("{} is not a number", _shown(name))
        if value < span.low:
            below = {name: Range(high=span.low, high_open=True)}
            problem = naming("{} would fall below its floor", _shown(name))
            return replace(guard, exists=exists, ranges=below), problem
        if value > span.high:
            above = {name: Range(low=span.high, low_open=True)}
            problem = naming("{} would rise above its ceiling", _shown(name))
            return replace(guard, exists=exists, ranges=above), problem
    return guard, None


def empty_places(guard: Guard, state: Attributes | None) -> dict[Name, Any]:
    """Where a change meets a missing map, a null, or the list that an empty set is stored as."""
    found = {}
    for name in (*guard.kinds, *guard.ranges):
        value, wanted = paths.find(state, name), guard.kinds.get(name, paths.MISSING)
        no_set = value == [] and not wanted.isdisjoint(("SS", "NS", "BS"))
        if value is None or no_set or (value is ABSENT and wanted == paths.MAP):
            found[name] = value
    return found


def _shown(name: Name) -> str:
    return name if isinstance(name, str) else naming("the path {}", listing(name))
