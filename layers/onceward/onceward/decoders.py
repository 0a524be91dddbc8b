"""Parts for a `decode=` function. Each refuses bad input as poison, and quotes none of it."""

from __future__ import annotations

import base64
import csv
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any

from onceward._data import exact_json
from onceward._decode.envelopes import text_of
from onceward._decode.records import MAX_PAYLOAD_BYTES
from onceward.errors import InvalidMessage

__all__ = ["csv_rows", "from_base64", "gunzip", "json_array", "json_lines"]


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
    value = exact_json.decode(_text(data))
    for member in value if isinstance(value, list) else [value]:
        yield "null" if member is None else member


def json_lines(data: str | bytes) -> Iterator[str]:
    """Each line that is not blank."""
    return filter(None, map(str.strip, io.StringIO(_text(data), newline=None)))


def csv_rows(data: str | bytes, delimiter: str = ",") -> Iterator[dict[str, str]]:
    """Each row that is not blank, by the names in the first, without spaces around its cells."""
    lines = io.StringIO(_text(data), newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True)
    try:
        rows = filter(any, ([cell.strip() for cell in row] for row in reader))
        names = next(rows, [])
        if len(set(names)) < len(names):
            raise InvalidMessage("the CSV's header names a column twice")
        for row in rows:
            # An amount such as 1,000 that lacks its quotes would shift every later cell.
            if len(row) != len(names):
                raise InvalidMessage(
                    f"line {reader.line_num} of the CSV has {len(row)} cells, not {len(names)}"
                )
            yield dict(zip(names, row, strict=True))
    except csv.Error as error:
        raise InvalidMessage(f"line {reader.line_num} is not CSV: {error}") from None


def _text(data: str | bytes) -> str:
    return (data if isinstance(data, str) else text_of(data, "the data")).removeprefix("\ufeff")
