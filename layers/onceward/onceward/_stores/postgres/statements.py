"""Turns what `tx.stage` is given into one piece of SQL.

Only PL/pgSQL can check a number of rows without a round trip, and it takes no parameters of unknown
type. So psycopg quotes the values, which is safe as long as each stands where a value can.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

from psycopg import abc, adapt, sql

from onceward._naming import naming
from onceward.errors import UsageError

Query = str | bytes | sql.Composable
Params = Sequence[Any] | Mapping[str, Any]

_FORMS = (
    "tx.stage takes a list with a value for each %s, or a dict with one for each %(name)s. "
    "?, $1 and :name are not placeholders"
)
_PLACEHOLDER = re.compile(r"%(?:(%)|(?:\(([^()]+)\))?s|(.?))", re.DOTALL)
_IN_LIST = re.compile(
    r"\bIN\s*(?:%(?:\([^()]+\))?s|\((?!\s*(?:SELECT|WITH|VALUES)\b)(?:%\([^()]+\)s|[^()\[])*)",
    re.IGNORECASE,
)
# Where a quoted value would not be a value. A block comment is taken to reach the last `*/`, as
# comments can be nested.
_QUOTED = re.compile(
    r"""(?<![\w$])[eE]'(?:[^'\\]|\\.|'')*'?  |  '[^']*'?  |  "[^"]*"?  |  --[^\n\r]*
    |  /\*(?:(?!/\*).)*?\*/  |  /\*.*\*/
    |  (?<![\w$])(\$(?:[^\W\d]\w*)?\$).*?(?:\1|\Z)""",
    re.DOTALL | re.VERBOSE,
)


def _text_of(query: Query) -> str:
    if isinstance(query, sql.Composable):
        return query.as_string()
    if not isinstance(query, str | bytes):
        raise UsageError(
            "tx.stage takes SQL as a string, or as made with psycopg.sql. "
            "Give SQLAlchemy's statements to tx.session.execute"
        )
    return query if isinstance(query, str) else query.decode()


def rendered(query: Query, params: Params | None, rows: int | None) -> str:
    text = _text_of(query)
    if rows is not None and (type(rows) is not int or rows < 0):
        raise UsageError("rows= takes the number of rows that the statement must change")
    if rows is not None and ";" in text and ";" in _QUOTED.sub(" ", text).rstrip("; \t\r\n"):
        raise UsageError("rows= is for one statement: stage each by itself")
    if params is None:
        return _sendable(text)
    (names, after_in), quote = _placeholders(text), partial(_literal, adapt.Transformer())
    if isinstance(params, Mapping) and all(names):
        if missing := [name for name in names if name not in params]:
            raise UsageError(naming("tx.stage was given no value for %({})s", missing[0]))
        if not names and params.keys() & re.findall(r"(?<!:):(\w+)", text):
            raise UsageError(_FORMS)
        values = (params[name] for name in names)
        return _sendable(text % dict(zip(names, map(quote, values, after_in), strict=True)))
    is_list = isinstance(params, Sequence) and not isinstance(params, str | bytes)
    if is_list and len(params) == len(names) and not any(names):
        return _sendable(text % tuple(map(quote, params, after_in)))
    raise UsageError(_FORMS)


def _literal(transformer: abc.Transformer, value: Any, is_after_in: bool) -> str:
    # psycopg would write either of these as one string, which a column of text takes silently.
    if type(value) is tuple or (is_after_in and isinstance(value, list)):
        raise UsageError(
            "tx.stage runs one statement, with one value for each placeholder. "
            "In place of IN, write `= ANY(%s)` or `<> ALL(%s)`, and give a list. "
            "For a composite type, give a named tuple"
        )
    text = transformer.as_literal(value).decode()
    # A bare number has a type by its spelling, and `15 / 100` is 0 even if 15 was a Decimal.
    if isinstance(value, Decimal | float):
        return f"(({text})::{'float8' if isinstance(value, float) else 'numeric'})"
    return f"({text})" if isinstance(value, int) and value < 0 else text


def _sendable(text: str) -> str:
    """Checked here so that the error is raised at the handler's line, as psycopg's would be."""
    if b"\0" in text.encode():
        raise UsageError("SQL cannot hold a NUL character")
    return text


@lru_cache(maxsize=256)
def _placeholders(text: str) -> tuple[list[str], list[bool]]:
    """Their names, where that of `%s` is empty, and whether each is in the list of an IN."""
    found = [match for match in _PLACEHOLDER.finditer(text) if not match[1]]
    if any(match[3] is not None for match in found):
        raise UsageError("a placeholder is %s or %(name)s, and a percent sign is written %%")
    if sum(not match[1] for match in _PLACEHOLDER.finditer(_QUOTED.sub(" ", text))) < len(found):
        raise UsageError(
            "a placeholder stands inside quotes or a comment: write %s with no quotes around it"
        )
    in_lists = {
        each.start()
        for members in _IN_LIST.finditer(text)
        for each in _PLACEHOLDER.finditer(text, *members.span())
    }
    return [match[2] or "" for match in found], [match.start() in in_lists for match in found]
