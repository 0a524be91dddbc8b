"""Splits a file of SQL into statements, as psql would."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""
      (?P<space> \s+ | --[^\n]* )
    | (?P<comment> /\* )
    | (?P<command> \\[^\n]* )
    | [eE]'(?:[^'\\]|\\.|'')*+' | '[^']*' | "[^"]*"
    | (?P<tag> \$(?:[^\W\d]\w*)?\$ ) .*? (?P=tag)
    | (?P<word> [^\W\d][\w$]* )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_END_OF_ROWS = re.compile(r"^\\\.$|\Z", re.MULTILINE)
_ROUTINE = re.compile(r"CREATE (OR REPLACE )?(FUNCTION|PROCEDURE)\b")


@dataclass(frozen=True)
class Statement:
    line: int
    text: str  # one of psql's own commands begins with a backslash
    words: str  # those outside quotes and comments, in capitals, with a space between them
    rows: str | None = None  # what follows a COPY from standard input


def statements(script: str) -> Iterator[Statement]:
    at, line, counted = 0, 1, 0
    while (start := _skip_space(script, at)) < len(script):
        line, counted = line + script.count("\n", counted, start), start
        at, words = _read(script, start)
        text, rows = script[start:at], None
        if re.match(r"COPY\b.* FROM STDIN\b", words):
            first = script.find("\n", at) + 1 or len(script)
            end = _END_OF_ROWS.search(script, first)
            assert end
            rows, at = script[first : end.start()], end.end()
        yield Statement(line, text, words, rows)


def _skip_space(script: str, at: int) -> int:
    while (token := _TOKEN.match(script, at)) and (token["space"] or token["comment"]):
        end = token.end() if token["space"] else _end_of_comment(script, at)
        if end is None:  # the server will say that it is never closed
            break
        at = end
    return at


def _end_of_comment(script: str, at: int) -> int | None:
    depth = 0
    for mark in _COMMENT_MARK.finditer(script, at):
        depth += 1 if mark[0] == "/*" else -1
        if depth == 0:
            return mark.end()
    return None


def _read(script: str, start: int) -> tuple[int, str]:
    """Where the statement that begins here ends, and its words."""
    words: list[str] = []
    at, brackets, blocks = start, 0, 0
    while token := _TOKEN.match(script, at := _skip_space(script, at)):
        is_command, at = token["command"] and at == start, token.end()
        if token["comment"]:
            return len(script), " ".join(words)
        if is_command or (token[0] == ";" and brackets <= 0 and blocks <= 0):
            break
        brackets += (token[0] == "(") - (token[0] == ")")
        if word := (token["word"] or "").upper():
            # A body between BEGIN ATOMIC and END has semicolons of its own, and CASE has an END.
            if blocks:
                blocks += (word == "CASE") - (word == "END")
            elif word == "ATOMIC" and words[-1:] == ["BEGIN"] and _ROUTINE.match(" ".join(words)):
                blocks = 1
            words.append(word)
    return at, " ".join(words)
