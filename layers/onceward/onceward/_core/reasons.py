"""Says why something failed without quoting the message that failed."""

from __future__ import annotations

import inspect
import os
import re
import traceback
from collections.abc import Callable, Set
from contextlib import suppress
from typing import Any, get_args

from botocore.exceptions import ClientError
from pydantic_core import ValidationError
from pydantic_core.core_schema import ErrorType

from onceward._aws.error_codes import error_code
from onceward._core.literals import constants, spelt_along
from onceward._core.literals import is_literal as is_literal
from onceward._core.literals import words_of as words_of
from onceward.errors import (
    ConditionFailed,
    InvalidEffect,
    OncewardError,
    SetupError,
    StoreError,
    UsageError,
)

MAX_LENGTH = 1000
MAX_FRAMES = 30  # for each error
MAX_CAUSES = 5
MAX_PROBLEMS = 1000  # Pydantic can only list them all, at about a kilobyte each
_PLUMBING = ("onceward._", "aws_lambda_powertools.utilities.idempotency.")
_STANDARD_ERRORS = set(get_args(ErrorType))
# What these hold comes from the model. Other parts of Pydantic's texts can come from the input.
_FROM_MODEL = {"gt", "ge", "lt", "le", "min_length", "max_length", "pattern", "expected"}
_NAMES = re.compile(r"`(.*)`", re.DOTALL)
_TABLE = re.compile(r"(^table |\b(?:in|of) table |(?:its item|a condition) in )([\w.:/-]*[\w.-])")
_CONSTRUCTORS = ("Table ", "table ", "Queue ", "Topic ", "Bus ", "A source ", "a destination ")
_GIVEN = re.compile(r"(, not|, unlike) .*", re.DOTALL)
# From the first quote or bracket to the last, or to the end if the text was cut short.
_QUOTED = re.compile(r"""['"{\[](?:.*['"}\]]|.*)|(?<=[Vv]alue: ).+|(?<=Table: |index: )\S+""", re.S)


def of_validation(error: ValidationError, words: set[str], whole: str = "body") -> str:
    if error.error_count() > MAX_PROBLEMS:
        return f"{whole}: {error.error_count()} fields are invalid or not allowed"
    problems = []
    for found in error.errors(include_url=False, include_input=False)[:5]:
        steps = (str(s) if isinstance(s, int) or s in words else "*" for s in found["loc"])
        safe = found["type"] in _STANDARD_ERRORS and found.get("ctx", {}).keys() <= _FROM_MODEL
        problems.append(f"{'.'.join(steps) or whole}: {found['msg' if safe else 'type']}")
    return "; ".join(problems)


def of_dynamodb(text: str) -> str:
    """Its validation errors name a limit or an attribute, and some go on to quote a value."""
    return _QUOTED.sub("...", text)


def _without_data_names(error: BaseException, words: Set[str], *, tables_only: bool = False) -> str:
    """A name is shown if the code, its set-up or the model spells it. Any other may be content."""
    spelt = spelt_along(error) | words

    def shown(names: str) -> str:
        return ", ".join(name if name in spelt else "*" for name in names.split("`, `"))

    text = str(error) if tables_only else _NAMES.sub(lambda match: shown(match[1]), str(error))
    return _TABLE.sub(lambda match: match[1] + shown(match[2]), text)


def of_error(error: BaseException, words: Set[str], with_content: bool) -> str:
    """Never raises, though it runs the error's own code."""
    try:
        return _text(error, words, with_content)[:MAX_LENGTH].encode(errors="replace").decode()
    except BaseException:
        return "its text could not be read"


def _text(error: BaseException, words: Set[str], with_content: bool) -> str:
    if with_content:
        return str(error.__cause__ if isinstance(error.__cause__, ValidationError) else error)
    if isinstance(error, ConditionFailed | InvalidEffect):
        return _without_data_names(error, words)
    # A handler may build a table or a queue from its message.
    if isinstance(error, SetupError) and str(error).startswith(_CONSTRUCTORS):
        return _GIVEN.sub(r"\1 the one given", _without_data_names(error, words))
    if isinstance(error, SetupError | StoreError | UsageError):  # these put code in backticks
        return _without_data_names(error, words, tables_only=True)
    if isinstance(error, OncewardError):
        return str(error)
    if isinstance(error, ClientError):
        return f"{error.operation_name} failed with {error_code(error)}"
    if isinstance(error, KeyError) and _names_a_literal(error):
        return f"the key {error.args[0]!r} is missing"
    return "its text is withheld (log_content=True would show it)"


def _names_a_literal(error: KeyError) -> bool:
    """A variable may hold content or a secret, so only a key that the code spells out counts."""
    key = error.args[0] if error.args else None
    steps = traceback.walk_tb(error.__traceback__)
    return type(key) is str and any(key in constants(frame.f_code) for frame, _ in steps)


def frames(error: BaseException | None) -> list[str]:
    """The error's traceback and those of its causes, with no text and no values. Never raises."""
    lines: list[str] = []
    with suppress(BaseException):
        for depth in range(MAX_CAUSES):
            if error is None:
                break
            if depth:
                lines.append(f"caused by {error_code(error)}")
            lines += [
                f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
                for frame, line in traceback.walk_tb(error.__traceback__)
                if not str(frame.f_globals.get("__name__")).startswith(_PLUMBING)
            ][-MAX_FRAMES:]
            if isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            else:
                error = error.__cause__ if error.__suppress_context__ else error.__context__
    return [line.encode(errors="replace").decode() for line in lines]


def where(error: BaseException, handler: Callable[..., Any]) -> str | None:
    """The last line of the handler's own file that the error passed through. Never raises."""
    place = None
    with suppress(BaseException):
        file = inspect.unwrap(handler).__code__.co_filename
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_filename == file:
                place = f"{os.path.basename(file)}:{line} in {frame.f_code.co_name}"
    return place and place.encode(errors="replace").decode()
