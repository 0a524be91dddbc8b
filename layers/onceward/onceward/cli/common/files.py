"""Message files: one JSON value, a JSON array of messages, or JSON Lines."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

from onceward.cli.common.output import CliError

MAX_FILE_BYTES = 256 * 1024 * 1024
_SPACE = re.compile(r"[ \t\n]*")


@dataclass(frozen=True, slots=True)
class Entry:
    """One message of a file."""

    body: str  # as typed, so that 10.50 stays 10.50
    where: str  # for errors: "transfers.jsonl, line 3"

    @property
    def value(self) -> Any:
        return _DECODER.decode(self.body)


def read_messages(path: str | Path) -> list[Entry]:
    """Every message in the file ("-" is standard input), or an error that names the bad line."""
    name = "standard input" if str(path) == "-" else str(path)
    entries = _Reader(read_text(path), name).entries()
    if not entries:
        raise CliError(f"{name} holds no messages")
    return entries


def read_text(path: str | Path) -> str:
    piped = str(path) == "-"
    name = "standard input" if piped else path
    try:
        if piped:
            data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise CliError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB: split it")
        return re.sub("\r\n?", "\n", data.decode("utf-8-sig"))
    except OSError as error:
        raise CliError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CliError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON number")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name!r} appears twice")
    return fields


def _cause(error: json.JSONDecodeError) -> str:
    """Name the common mistakes, since the json module only says which character it expected."""
    if error.doc.startswith(("//", "/*", "#"), error.pos):
        return "JSON has no comments"
    if error.doc.startswith("```", error.pos):
        return "remove the Markdown fence"
    if error.doc.startswith(("]", "}"), error.pos) and error.doc[: error.pos].rstrip()[-1:] == ",":
        return "remove the comma before the closing bracket"
    return error.msg


_DECODER = json.JSONDecoder(
    parse_float=Decimal, parse_constant=_refuse_constant, object_pairs_hook=_object
)


class _Reader:
    """Finds where each message starts and ends. The json module does the parsing."""

    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name
        self._at, self._line = 0, 1

    def entries(self) -> list[Entry]:
        if self._peek() == "[":
            return self._array()
        found = []
        while self._peek():
            if self._peek() == "[":
                self._fail("an array among other messages; write one message a line, or one array")
            found.append(self._entry())
            line = self._line
            if self._peek() and self._line == line:
                self._fail(f"unexpected {self._peek()!r} after the message; write one a line")
        return found

    def _array(self) -> list[Entry]:
        found: list[Entry] = []
        self._at += 1
        while self._peek() != "]":
            if found:
                if self._peek() != ",":
                    self._fail("not valid JSON: expecting ',' or ']'")
                self._at += 1
            found.append(self._entry())
        self._at += 1
        if self._peek():
            self._fail("more follows the array; write one message a line, or one array")
        return found

    def _entry(self) -> Entry:
        self._peek()
        try:
            _, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            line = "" if error.lineno == self._line else f"line {error.lineno}, "
            self._fail(f"not valid JSON: {_cause(error)} ({line}column {error.colno})")
        except RecursionError:
            self._fail("the message is nested too deeply")
        except ArithmeticError:
            self._fail("a number is out of range")
        except ValueError as error:
            self._fail(str(error))
        entry = Entry(self._text[self._at : end], f"{self._name}, line {self._line}")
        self._move(end)
        return entry

    def _peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end."""
        if space := _SPACE.match(self._text, self._at):
            self._move(space.end())
        return self._text[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fail(self, reason: str) -> NoReturn:
        raise CliError(f"{self._name}, line {self._line}: {reason}")
