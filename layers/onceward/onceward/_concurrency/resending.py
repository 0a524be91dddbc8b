"""A batch request can succeed and still leave some entries unprocessed. This sends those again."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import TypeVar

from onceward._concurrency import jobs, pauses

T = TypeVar("T")


def until_done(
    send: Callable[[list[T]], Iterable[T]], entries: Iterable[T], tries: int = pauses.TRIES
) -> list[T]:
    """Call `send`, which returns the entries still unprocessed, until it returns none.

    A call that gets some entries done is no sign of trouble: DynamoDB cuts a reply short at 1 MB
    from one partition, for example. So this gives up only after `tries` calls in a row that got
    nothing done, with a growing pause between those, or at the deadline. The result is what is
    left then. An error from `send` passes through.
    """
    left, stalls = list(entries), 0
    while left:
        before, left = len(left), list(send(left))
        stalls = 0 if len(left) < before else stalls + 1
        if 0 < stalls < tries:
            jobs.pause(pauses.retry_pause(stalls, random.random()))
        if stalls == tries or jobs.time_left() <= 0:
            break
    return left
