"""The messages of PostgreSQL's protocol, as far as a proxy must understand them."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

Frame = bytes  # a letter for its kind, four bytes of length, and its content

# From a client. The server answers a query or a sync with READY, and says nothing until a flush.
QUERY, SYNC, FLUSH, PARSE, BIND, TERMINATE = b"QSHPBX"
# From a server
READY, ERROR, COPY_IN = b"ZEG"

ROLLED_BACK = b"C\0\0\0\x0dROLLBACK\0"  # which is also the answer to a COMMIT after an error

# A client's first message has no letter. These two ask whether the server offers encryption.
ASKS_FOR_ENCRYPTION = {struct.pack("!ii", 8, code) for code in (80877103, 80877104)}


def take(buffer: bytearray, letters: int = 1) -> Frame | None:
    """Remove the first message, if all of it has arrived."""
    size = letters + max(int.from_bytes(buffer[letters : letters + 4]), 4)
    if len(buffer) < size:
        return None
    frame = bytes(buffer[:size])
    del buffer[:size]
    return frame


def query(sql: str) -> Frame:
    content = sql.encode() + b"\0"
    return struct.pack("!Bi", QUERY, len(content) + 4) + content


def is_idle(ready: Frame) -> bool:
    """Whether this READY says that no transaction is open."""
    return ready[5:] == b"I"


def application_of(startup: Frame) -> bytes:
    parts = startup[8:].split(b"\0")
    return dict(zip(parts[::2], parts[1::2], strict=False)).get(b"application_name", b"")


def read(frames: Sequence[Frame], prepared: dict[bytes, str]) -> tuple[list[str], list[str | None]]:
    """The statements that these run, and their values. It adds to a connection's `prepared`."""
    statements: list[str] = []
    values: list[str | None] = []
    for frame in frames:
        if frame[0] == QUERY:
            statements.append(_text(frame[5:-1]))
        elif frame[0] == PARSE:
            name, sql, _ = frame[5:].split(b"\0", 2)
            prepared[name] = _text(sql)
        elif frame[0] == BIND:
            _, name, rest = frame[5:].split(b"\0", 2)
            statements.append(prepared.get(name, ""))
            values += _values(rest)
    return statements, values


def _values(bind: bytes) -> list[str | None]:
    at = 2 + 2 * int.from_bytes(bind[:2])  # after their formats
    count, at = int.from_bytes(bind[at : at + 2]), at + 2
    values = []
    for _ in range(count):
        size, at = int.from_bytes(bind[at : at + 4], signed=True), at + 4
        values.append(None if size < 0 else _text(bind[at : at + size]))
        at += max(size, 0)
    return values


def opening_in(values: Sequence[str | None]) -> dict[str, Any] | None:
    """What the store says of a message when it begins that message's transaction."""
    for value in values:
        with suppress(ValueError, RecursionError):
            match json.loads(value or ""):
                case {"open": {"id": str(), "message_id": str()} as opening}:
                    return opening  # type: ignore[no-any-return]
    return None


def _text(content: bytes) -> str:
    return content.decode(errors="replace")
