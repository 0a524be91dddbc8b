"""What a call's function carries besides its arguments, through `partial` or a closure.

An amount is an argument of the call however it gets to the function, so it is compared as one.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import chain
from numbers import Number
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from onceward._core.calls.call_checks import Function, comparable
from onceward._json import exact_json, plain
from onceward.errors import UsageError

_IMMUTABLE = (type(None), Number, str, bytes, date, time, timedelta, UUID, Enum)


def short_hash(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


class Carried:
    def __init__(self, function: Function, handler: Function) -> None:
        self.data: list[Any] = []
        self.hides_data = False  # it holds an object that could have anything in it
        self._handler = inspect.unwrap(handler)
        self._seen: set[int] = set()
        self._look_into(function)

    def _look_into(self, value: Any, *, in_closure: bool = False) -> None:
        if isinstance(value, ModuleType | type) or (_is_immutable(value) and self._take(value)):
            return
        if isinstance(value, partial):
            self._look_into(value.func, in_closure=in_closure)
            for bound in (*value.args, *(value.keywords[name] for name in sorted(value.keywords))):
                if not self._take(bound):
                    self._look_into(bound, in_closure=in_closure)
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._look_into(value.__self__, in_closure=in_closure)
        elif not isinstance(value, FunctionType):
            self.hides_data |= in_closure or not self._is_from_outside(value)
        elif not (id(value) in self._seen or _is_at_module_level(value)):
            self._seen.add(id(value))  # a function can close over itself
            defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            for each in (*_closed_over(value), *defaults):
                self._look_into(each, in_closure=True)

    def _take(self, value: Any) -> bool:
        with suppress(UsageError):
            self.data.append(comparable([value], {}))
            return True
        return False

    def _is_from_outside(self, value: Any) -> bool:
        """A client that the handler gets from its module is older than the run and its reads.

        The module may hold it by name, or in another module or object, as in `clients.payments`.
        """
        outside = (
            *getattr(self._handler, "__globals__", {}).values(),
            *_closed_over(self._handler),
        )
        members = (member for each in outside for member in _members(each))
        return any(value is each for each in chain(outside, members))


def bound_numbers(function: Any) -> str:
    """What format version 2 stored as `bound`, in place of all that a function carries."""
    is_partial = isinstance(function, partial)
    found = (*function.args, *function.keywords.values()) if is_partial else _closed_over(function)
    numbers = [exact_json.canonical(each) for each in found if type(each) in (int, Decimal)]
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:16]


def _members(holder: Any) -> list[Any]:
    with suppress(AttributeError):  # asked this way, a lazy proxy runs none of its code
        return list(object.__getattribute__(holder, "__dict__").values())
    return []


def _closed_over(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def _is_at_module_level(function: FunctionType) -> bool:
    """Such a function was made at import, as was whatever its decorators close over."""
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return names.get(function.__name__) is function


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if isinstance(value, BaseModel) and value.model_config.get("frozen"):
        return all(_is_immutable(field) for _, field in value)
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return all(map(_is_immutable, plain.attributes_of(value).values()))
    return isinstance(value, _IMMUTABLE)
