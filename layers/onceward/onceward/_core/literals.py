"""Tells text that a program spells from text that may have come from a message."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any


def is_literal(text: str) -> bool:
    """Whether code on the current stack spells the text, or names a constant that holds it."""
    if isinstance(text, Enum):
        return True
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if text in constants(frame.f_code):
            return True
        frames.append(frame)
        frame = frame.f_back
    return any(isinstance(it, str) and it == text for frame in frames for it in named_by(frame))


@lru_cache(maxsize=1024)
def constants(code: CodeType) -> frozenset[str]:
    return frozenset(words_of(code.co_consts))


def named_by(frame: FrameType) -> Iterator[Any]:
    """The module-level values that the frame's code names, as NAME or as `holder.NAME`."""
    names = frame.f_code.co_names
    for name in frame.f_globals.keys() & names:
        yield (value := frame.f_globals[name])
        if issubclass(type(value), ModuleType | type):
            members = vars(value)
            yield from (members[inner] for inner in names if inner in members)


def spelt_along(error: BaseException) -> set[str]:
    """What the code that the error passed through spells, or was set up with.

    That includes the environment's values, and the names of module-level tables and destinations.
    """
    spelt = set(os.environ.values())
    for frame, _ in traceback.walk_tb(error.__traceback__):
        spelt |= constants(frame.f_code)
        for value in named_by(frame):
            if type(value) is str:
                spelt.add(value)
            elif type(value).__module__ in (
                "onceward._stores.dynamodb.algebra.items",
                "onceward.destinations",
            ):
                spelt |= words_of([getattr(value, part, None) for part in ("name", "url", "arn")])
    return spelt


def words_of(holder: Any) -> set[str]:
    """Every string in nested containers, such as a Pydantic schema."""
    if isinstance(holder, dict):
        holder = [*holder, *holder.values()]
    if isinstance(holder, list | tuple | frozenset):
        return set().union(*map(words_of, holder))
    return {holder} if isinstance(holder, str) else set()
