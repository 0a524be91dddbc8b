"""Parts for a `decode=` function. Each refuses bad input as poison, and quotes none of it."""

from __future__ import annotations

import base64
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from onceward._core.decoding.envelopes import text_of
from onceward._core.decoding.records import MAX_PAYLOAD_BYTES
from onceward._json import exact_json
from onceward.errors import InvalidMessage

__all__ = ["csv_rows", "from_base64", "gunzip", "json_array", "json_lines"]

_BLANK = " \t\r\n"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_scanner = json.JSONDecoder(parse_int=len, parse_float=len)  # it only finds where a value ends


def from_base64(text: str) -> bytes:
    """Takes either alphabet, with or without padding and line breaks."""
    packed = "".join(text.removeprefix("\ufeff").split()).rstrip("=")
    try:
        return base64.b64decode(packed + "=" * (-len(packed) % 4), b"-_", validate=True)
    except ValueError:
        raise InvalidMessage("the body is not Base64") from None


def gunzip(data: bytes, limit: int = MAX_PAYLOAD_BYTES) -> bytes:
    """Stops at `limit` bytes. `gzip.decompress` does not, and a megabyte can hold a gigabyte."""
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (EOFError, OSError, zlib.error):
        raise InvalidMessage("the data is not gzip, or is damaged") from None
    if len(unpacked) > limit:
        raise InvalidMessage(f"the data unpacks to more than {limit} bytes")
    return unpacked


def json_array(data: str | bytes) -> Iterator[Any]:
    """Each member, with exact numbers. A value that is not an array is one message."""
    text = _text(data)
    for member in _members(text) if text.lstrip(_BLANK).startswith("[") else [text]:
        value = exact_json.decode(member)
        yield "null" if value is None else value


def _members(text: str) -> Iterator[str]:
    """One at a time, since millions of tiny members take 25 times the memory of their text."""
    at = _after_blanks(text, text.index("[") + 1)
    more = text[at : at + 1] != "]"
    while more:
        try:
            _, end = _scanner.raw_decode(text, at)
        except (ValueError, RecursionError):
            break
        yield text[at:end]
        at = _after_blanks(text, end)
        if more := text[at : at + 1] == ",":
            at = _after_blanks(text, at + 1)
    if more or text[at:].rstrip(_BLANK) != "]":
        raise InvalidMessage(f"the array is not JSON from character {at + 1} on")


def _after_blanks(text: str, at: int) -> int:
    found = _NOT_BLANK.search(text, at)
    return found.start() if found else len(text)


def json_lines(data: str | bytes) -> Iterator[str]:
    """Each line that is not blank."""
    return filter(None, map(str.strip, io.StringIO(_text(data), newline=None)))


def csv_rows(
    data: str | bytes, delimiter: str = ",", *, columns: str | Iterable[str] = ()
) -> Iterator[dict[str, str]]:
    """Each row that is not blank, by the names in the first, without spaces around its cells.

    `columns` are names that the header must have. Only they can show that a file of one line is an
    export with no rows, and not a row without its header or the text of some error.
    """
    required = [columns] if isinstance(columns, str) else list(columns)
    lines = io.StringIO(_text(data), newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True)
    try:
        rows = filter(any, ([cell.strip() for cell in row] for row in reader))
        names = next(rows, [])
        if len(set(names)) < len(names):
            raise InvalidMessage("the CSV's header names a column twice")
        if missing := [name for name in required if name not in names]:
            raise InvalidMessage(f"the CSV's header lacks {', '.join(missing)}")
        row = None
        for row in rows:
            # An amount such as 1,000 that lacks its quotes would shift every later cell.
            if len(row) != len(names):
                raise InvalidMessage(
                    f"line {reader.line_num} of the CSV has {len(row)} cells, not {len(names)}"
                )
            yield dict(zip(names, row, strict=True))
        if names and row is None and not required:
            raise InvalidMessage(
                "the CSV has one line, which may not be a header. To accept a header with no rows, "
                "give csv_rows its columns="
            )
    except csv.Error as error:
        raise InvalidMessage(f"line {reader.line_num} is not CSV: {error}") from None


def _text(data: str | bytes) -> str:
    return (data if isinstance(data, str) else text_of(data, "the data")).removeprefix("\ufeff")
