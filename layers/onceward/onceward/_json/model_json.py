"""A model or dataclass as Pydantic's JSON, refused where that JSON would silently lose a value."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping, Set
from typing import Any

from pydantic_core import SchemaSerializer, core_schema

from onceward._json import plain

_serializer = SchemaSerializer(core_schema.any_schema(), {"ser_json_inf_nan": "strings"})


def write(record: Any) -> str:
    doubtful = list(_doubtful(record))  # first, as writing would drain an iterator
    text = _to_json(record)
    # A model's own serializers and settings may write these well, so judge by what came out.
    for secret in filter(plain.is_secret, doubtful):
        if (mask := str(secret).removeprefix("b'").removesuffix("'")) and mask in text:
            raise plain.masked(secret)
    not_finite = sum(isinstance(value, float) for value in doubtful)
    if not_finite and not_finite > text.count('NaN"') + text.count('Infinity"'):
        raise plain.Refused(
            "a float that is not finite, which JSON lacks: set ser_json_inf_nan='strings'"
        )
    return text


def _to_json(record: Any) -> str:
    refusals = []

    def fallback(value: Any) -> Any:
        try:
            return plain.opened(value)
        except plain.Refused as refusal:
            refusals.append(refusal)  # Pydantic replaces it with an error of its own
            raise

    try:
        # Pydantic's warnings quote the values that they are about, and would end up in the log.
        written = _serializer.to_json(record, by_alias=True, warnings=False, fallback=fallback)
    except ValueError:
        if refusals:
            raise refusals[-1] from None
        raise
    return written.decode()


def _doubtful(value: Any) -> Iterator[Any]:
    """Secrets and floats that are not finite. Raises for iterators and for keys that clash."""
    if isinstance(value, float):
        if not math.isfinite(value):
            yield value
    elif type(value) in plain.SCALARS:
        return
    elif isinstance(value, Mapping):
        for member in plain.with_text_keys(dict(value)).values():
            yield from _doubtful(member)
    elif isinstance(value, list | tuple | deque | Set):
        for member in value:
            yield from _doubtful(member)
    elif plain.is_record(value):
        yield from _doubtful(plain.dumped(value))
    elif plain.is_secret(value):
        yield value
    else:
        plain.refuse_stream(value)
