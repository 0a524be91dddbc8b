"""A batch request can succeed and still leave some entries unprocessed. This sends those again."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import TypeVar

from onceward._aws import pauses, sdk

T = TypeVar("T")


def until_done(
    send: Callable[[list[T]], Iterable[T]], entries: Iterable[T], tries: int = sdk.TRIES
) -> list[T]:
    """Call `send`, which returns the entries still unprocessed, until it returns none.

    It is called at most `tries` times, with a growing pause between calls, and is not called
    again after the deadline. The result is what is left then. An error from `send` passes through.
    """
    left = list(entries)
    for made in range(tries):
        if not left:
            break
        if made:
            sdk.pause(pauses.retry_pause(made, random.random()))
            if sdk.time_left() <= 0:
                break
        left = list(send(left))
    return left
