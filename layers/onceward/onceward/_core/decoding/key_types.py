"""Describes the types that a model gives to a key, since "1" and 1 have different receipts."""

from __future__ import annotations

import dataclasses
import enum
import types
import typing
from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal
from functools import cache
from typing import Any
from uuid import UUID

import jmespath
from pydantic import AwareDatetime, BaseModel, NaiveDatetime, RootModel

from onceward._core.decoding.keys import CHAINS

# Validation leaves text as it is, so `str` and an untyped field give a message the same key.
AS_SENT = "as sent"
# The types that validation converts to, and so can give a message another key.
_KINDS = bool, int, float, Decimal, UUID, datetime, date, time
_CONVERTED = {kind: kind.__name__.lower() for kind in _KINDS}
_CONVERTED |= {AwareDatetime: "datetime", NaiveDatetime: "datetime"}
_MAX_DEPTH = 4  # a model may contain itself


def same_expression(one: str, other: str) -> bool:
    """Spacing and quoting make no difference."""
    return one == other or bool(jmespath.compile(one).parsed == jmespath.compile(other).parsed)


def describe(key: str, model: Any) -> str:
    """The type of each part of the key. It is stored, so it holds no name of a user's class."""
    return ", ".join(map(_name, _parts(jmespath.compile(key).parsed, model)))


def _parts(node: Any, kind: Any) -> list[Any]:
    """The annotation of each value that the expression takes from a value of type `kind`."""
    if node["type"] == "field":
        found = [_fields(one).get(node["value"], Any) for one in _alternatives(kind)]
        return [tuple(found)]
    children = [child for child in node["children"] if isinstance(child, dict)]
    if node["type"] in CHAINS:
        kinds = [kind]
        for child in children[:2] if node["type"] == "filter_projection" else children:
            kinds = [part for one in kinds for part in _parts(child, one)]
        return kinds
    if node["type"] in ("literal", "function_expression") or children:
        return [part for child in children for part in _parts(child, kind)]
    return [kind]


def _alternatives(kind: Any, depth: int = 0) -> Iterator[Any]:
    """The plain types in an annotation. A container stands for its members."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    inner: Any
    if isinstance(kind, tuple):
        inner = kind
    elif origin is typing.Literal:
        inner = map(type, arguments)
    elif origin is typing.Annotated:
        inner = arguments[:1]
    elif arguments:
        inner = arguments[-1:] if origin is dict else arguments
    elif isinstance(kind, typing.NewType):
        inner = [kind.__supertype__]
    elif hasattr(kind, "__value__"):  # made by a `type` statement
        inner = [kind.__value__]
    elif isinstance(kind, enum.EnumMeta):
        inner = {type(member.value) for member in typing.cast(Any, kind)}
    elif isinstance(kind, type) and issubclass(kind, RootModel):
        inner = [kind.model_fields["root"].annotation]
    else:
        yield from () if kind in (types.NoneType, ...) else [kind]
        return
    for one in inner if depth < 2 * _MAX_DEPTH else ():
        yield from _alternatives(one, depth + 1)


@cache
def _fields(kind: Any) -> dict[str, Any]:
    """Each field's annotation, under its name and under its alias."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {
            name: field.annotation
            for own, field in kind.model_fields.items()
            for name in (field.validation_alias, own)
            if isinstance(name, str)
        }
    if not (dataclasses.is_dataclass(kind) or typing.is_typeddict(kind)):
        return {}
    try:
        return typing.get_type_hints(kind)
    except NameError:  # it names a class that is local to a function
        return {}


def _name(kind: Any, depth: int = 0) -> str:
    names = set()
    for one in _alternatives(kind):
        if fields := _fields(one):
            shown = sorted(fields) if depth < _MAX_DEPTH else ()
            names.add(f"{{{', '.join(f'{f}: {_name(fields[f], depth + 1)}' for f in shown)}}}")
        else:
            names.add(_plain_name(one))
    return " or ".join(sorted(names)) or AS_SENT


def _plain_name(kind: Any) -> str:
    bases = getattr(kind, "__mro__", ())
    return next((_CONVERTED[base] for base in bases if base in _CONVERTED), AS_SENT)
