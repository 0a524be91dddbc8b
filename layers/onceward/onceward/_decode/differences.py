"""Names the fields in which two messages with one key differ, without storing any value.

A receipt keeps two bytes of a hash for each top-level field. The hash also covers the message's
key, which is not stored, so equal values look different in every receipt.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Set
from hashlib import blake2s
from typing import Any

MAX_FIELDS = 64  # their marks take 172 bytes, which keeps any plain receipt under 1 KB
_MAX_SHOWN = 8
_WIDTH = 2
_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode
# A producer may use data as names, as in {"ann@example.com": 5} or {"ACC-1234": 5}.
_LOOKS_LIKE_A_NAME = re.compile(r"[A-Za-z_][A-Za-z_-]{0,39}[0-9]?")


def _marks(key: Any, fingerprint: Any) -> dict[str, bytes]:
    if type(fingerprint) is not dict or len(fingerprint) > MAX_FIELDS:
        return {}
    salt = _text(key)
    return {
        name: blake2s(f"{salt} {name!a} {_text(value)}".encode(), digest_size=_WIDTH).digest()
        for name, value in fingerprint.items()
    }


def _text(value: Any) -> str:
    return _sorted_json(value) if isinstance(value, dict | list) else ascii(value)


def marks(key: Any, fingerprint: Any) -> str:
    """What a receipt stores. Sorted, so that a mark's place does not say which field it is."""
    return base64.b64encode(b"".join(sorted(_marks(key, fingerprint).values()))).decode()


def describe(stored: Any, key: Any, fingerprint: Any, known_names: Set[str]) -> str | None:
    """How this message differs from the one that `stored` was made from, if that can be told."""
    ours = _marks(key, fingerprint)
    if not (ours and stored and isinstance(stored, str)):
        return None
    packed = base64.b64decode(stored)
    theirs = {packed[at : at + _WIDTH] for at in range(0, len(packed), _WIDTH)}
    names = sorted(name for name, mark in ours.items() if mark not in theirs)
    if not names:
        return "this one lacks a field that the first had" if len(theirs) > len(ours) else None
    shown = [n if n in known_names or _LOOKS_LIKE_A_NAME.fullmatch(n) else "*" for n in names]
    more = f" and {len(shown) - _MAX_SHOWN} more" if len(shown) > _MAX_SHOWN else ""
    return f"they differ in {', '.join(shown[:_MAX_SHOWN])}{more}"
