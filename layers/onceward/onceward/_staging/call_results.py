"""A call's result as JSON that keeps its types, so every run gets the same value back."""

from __future__ import annotations

import base64
import dataclasses
import inspect
import json
from collections import deque
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

from boto3.dynamodb.types import Binary
from pydantic import BaseModel, RootModel, TypeAdapter

from onceward._data import exact_json, plain
from onceward._decode.handlers import annotation_of

MAX_BYTES = 350 * 1024
_PLAIN = {str, int, float, bool, type(None)}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
# For each type, how to write it and how to read it. The types' names are stored.
_SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda value: value // timedelta.resolution, lambda n: n * timedelta.resolution),
}
_READERS = {kind.__name__: read for kind, (_, read) in _SCALARS.items()}


def dump(result: Any, function: Callable[..., Any]) -> dict[str, Any]:
    """Never raises: Powertools would drop the record, and the call would be made again."""
    try:
        try:
            stored = {"value": _tagged(result, _refuse)}
        except TypeError:
            stored = _typed(result, _returned_by(function))
        if len(json.dumps(stored)) > MAX_BYTES:
            return {"lost": f"its result is larger than {MAX_BYTES} bytes"}
    except Exception:
        return {
            "lost": f"its result, a {type(result).__name__}, cannot be kept: return plain data, "
            "or annotate the function's return type with a model or dataclass that reads it back"
        }
    return stored


def load(stored: dict[str, Any], function: Callable[..., Any]) -> Any:
    """The result as `function` returned it. Raises ValueError if it cannot be rebuilt."""
    if "typed" not in stored:
        return load_as(stored)
    try:
        annotation = _returned_by(function)
    except Exception as error:
        raise ValueError("the function's return type cannot be resolved") from error
    return load_as(stored, annotation)


def load_for(stored: dict[str, Any], receiver: Callable[..., Any]) -> Any:
    """The result as the first parameter of `receiver`, an undo function, is annotated."""
    try:
        first = next(iter(inspect.signature(receiver).parameters.values()))
        annotation = _resolved(receiver, first.annotation)
    except Exception as error:
        raise ValueError("the type of the function's first parameter cannot be resolved") from error
    return load_as(stored, annotation)


def load_as(stored: dict[str, Any], annotation: Any = Any) -> Any:
    """The result as this type. With none, a model or a dataclass comes back as plain data."""
    if "lost" in stored:
        raise ValueError(stored["lost"])
    data = _untagged(stored["value"] if "value" in stored else stored["typed"])
    if annotation is Any:
        return data
    try:
        return TypeAdapter(annotation).validate_python(data, strict=False, by_name=True)
    except Exception as error:
        raise ValueError("its result does not fit the type that the function names") from error


def _returned_by(function: Callable[..., Any]) -> Any:
    return _resolved(function, inspect.signature(function).return_annotation)


def _resolved(function: Callable[..., Any], annotation: Any) -> Any:
    if annotation is inspect.Signature.empty:
        return Any
    return annotation_of(getattr(function, "func", function), annotation)


def _typed(result: Any, annotation: Any) -> dict[str, Any]:
    """The first form that reads back as the result. Aliases and serializers can spoil one."""
    if annotation is not Any:
        write = partial(TypeAdapter(annotation).dump_python, round_trip=True, warnings="error")
        for form in (partial(write, by_alias=True), partial(write, by_alias=False), _bare):
            with suppress(Exception):
                stored = {"typed": _tagged(form(result), exact_json.canonical)}
                if _is_kept(result, load_as(stored, annotation)):
                    return stored
    raise TypeError


def _bare(value: Any) -> Any:
    """With no serializer applied and no field excluded."""
    if isinstance(value, RootModel):
        return _bare(value.root)
    if (fields := _fields(value)) is not None:
        return {name: _bare(member) for name, member in fields.items()}
    return list(map(_bare, value)) if isinstance(value, list | tuple | Set | deque) else value


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, BaseModel):
        declared = {name: getattr(value, name) for name in type(value).model_fields}
        return declared | (value.model_extra or {})
    if dataclasses.is_dataclass(value):
        return plain.attributes_of(value)
    return value if isinstance(value, Mapping) else None


def _is_kept(result: Any, rebuilt: Any) -> bool:
    """Equality that allows for NaN, and for a subclass that comes back as the annotated class."""
    before, after = _fields(result), _fields(rebuilt)
    if before is not None and after is not None:
        fits = before.keys() == after.keys() if type(rebuilt) is dict else True
        alike = isinstance(result, Mapping if type(rebuilt) is dict else type(rebuilt))
        return fits and alike and all(_is_kept(before[name], after[name]) for name in after)
    if isinstance(result, list | tuple) and isinstance(rebuilt, list | tuple):
        return len(result) == len(rebuilt) and all(map(_is_kept, result, rebuilt))
    return bool(result == rebuilt) or repr(result) == repr(rebuilt)


def _refuse(value: Any) -> Any:
    raise TypeError


def _tagged(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in _SCALARS:
        return {kind.__name__: _SCALARS[kind][0](value)}
    if isinstance(value, bytearray | Binary):
        return _tagged(bytes(value), otherwise)
    if isinstance(value, Mapping):
        return {"dict": [_tagged(list(pair), otherwise) for pair in value.items()]}
    if kind is list:
        return [_tagged(member, otherwise) for member in value]
    if kind in _COLLECTIONS.values():
        return {kind.__name__: _tagged(list(value), otherwise)}
    return _tagged(otherwise(value), _refuse)


def _untagged(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_untagged, value))
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag in _READERS:
        return _READERS[tag](content)
    return (dict if tag == "dict" else _COLLECTIONS[tag])(_untagged(content))
