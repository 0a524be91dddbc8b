"""Warns of each line at which a handler reads DynamoDB without `tx`."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from onceward._stores.dynamodb.batching import outside
from onceward.testing.strays import is_own


class UnguardedRead(UserWarning):
    """A handler read DynamoDB with its own client, so the commit does not check what it saw."""


@contextmanager
def warning_of_unguarded_reads() -> Iterator[None]:
    """It warns afterwards, because botocore would swallow a warning that is made an error."""
    found: dict[tuple[str, int], str] = {}

    def note(operation: str) -> None:
        # The innermost two frames are this function's and the recorder's.
        places = [(each.filename, each.lineno or 0) for each in traceback.extract_stack()[-3::-1]]
        # A library such as PynamoDB may lie between the handler's line and botocore.
        own = (place for place in places if is_own(place[0]))
        found[next(own, places[0])] = operation

    outside.listeners.append(note)
    try:
        yield
    finally:
        outside.listeners.remove(note)
    for (file, line), operation in found.items():
        text = (
            f"this {operation} bypasses tx, so another invocation can change its answer before "
            "the commit, and it slows batches down: use tx.query or tx.get"
        )
        warnings.warn_explicit(text, UnguardedRead, file, line)
