"""Says why something failed without quoting the message that failed."""

from __future__ import annotations

import inspect
import os
import re
import traceback
from collections.abc import Callable, Set
from typing import Any, get_args

from botocore.exceptions import ClientError
from pydantic_core import ValidationError
from pydantic_core.core_schema import ErrorType

from onceward._data.literals import is_literal as is_literal
from onceward._data.literals import words_of as words_of
from onceward.errors import ConditionFailed, InvalidEffect, OncewardError

MAX_LENGTH = 1000
_STANDARD_ERRORS = set(get_args(ErrorType))
# What these hold comes from the model. Other parts of Pydantic's texts can come from the input.
_FROM_MODEL = {"gt", "ge", "lt", "le", "min_length", "max_length", "pattern", "expected"}
_NAMES = re.compile(r"`(.*)`", re.DOTALL)
_QUOTED = re.compile(r"'.*'|\".*\"|\{.*\}|\[.*\]", re.DOTALL)


def of_validation(error: ValidationError, words: set[str]) -> str:
    problems = []
    for found in error.errors(include_url=False, include_input=False)[:5]:
        steps = (str(s) if isinstance(s, int) or s in words else "*" for s in found["loc"])
        safe = found["type"] in _STANDARD_ERRORS and found.get("ctx", {}).keys() <= _FROM_MODEL
        problems.append(f"{'.'.join(steps) or 'body'}: {found['msg' if safe else 'type']}")
    return "; ".join(problems)


def error_code(error: BaseException) -> str:
    """A name for the error that holds no data."""
    if isinstance(error, ClientError):
        return str(error.response.get("Error", {}).get("Code", "ClientError"))
    return type(error).__name__


def of_dynamodb(text: str) -> str:
    """Its validation errors name a limit or an attribute, and some go on to quote a value."""
    return _QUOTED.sub("...", text)


def _without_data_names(error: BaseException, words: Set[str]) -> str:
    """An attribute's name is shown if code or model spells it. Any other may be a message's."""
    spelt = set(words)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        spelt |= words_of(frame.f_code.co_consts)

    def shown(match: re.Match[str]) -> str:
        return ", ".join(name if name in spelt else "*" for name in match[1].split("`, `"))

    return _NAMES.sub(shown, str(error))


def of_error(error: BaseException, words: Set[str], with_content: bool) -> str:
    if with_content:
        text = str(error.__cause__ if isinstance(error.__cause__, ValidationError) else error)
    elif isinstance(error, ConditionFailed | InvalidEffect):
        text = _without_data_names(error, words)
    elif isinstance(error, OncewardError):
        text = str(error)
    elif isinstance(error, ClientError):
        text = f"{error.operation_name} failed with {error_code(error)}"
    else:
        text = "its text is withheld (log_content=True would show it)"
    return text[:MAX_LENGTH].encode(errors="replace").decode()


def where(error: BaseException, handler: Callable[..., Any]) -> str | None:
    """The last line of the handler's own file that the error passed through."""
    code = getattr(inspect.unwrap(handler), "__code__", None)
    place = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if code and frame.f_code.co_filename == code.co_filename:
            place = f"{os.path.basename(code.co_filename)}:{line} in {frame.f_code.co_name}"
    return place
