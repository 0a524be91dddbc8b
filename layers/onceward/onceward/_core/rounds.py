"""The order in which a batch's messages run.

A batch runs in rounds. Each round is finished before the next begins, so that a message which may
hang or kill the process cannot cost the messages of earlier rounds anything.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from onceward._core.deliveries import Delivery

ORDINARY, SLOW, DEADLY = range(3)


class Round(NamedTuple):
    """Rounds run in the order in which these sort."""

    spare: bool  # its messages have another receive. Those on their last one go first.
    kind: int  # ordinary messages, then those that overran before, then suspected killers
    deaths: int = 0
    suspect: int = 0  # each suspect has a round of its own


def rounds(
    messages: list[Delivery], is_last_receive: Callable[[str, int], bool]
) -> list[tuple[Round, list[Delivery]]]:
    """Within a round the most received go first, but none passes one of its own FIFO group."""
    places: dict[Delivery, tuple[Round, int]] = {}
    ahead: dict[str, tuple[Round, int]] = {}
    for index, message in enumerate(messages):
        count = message.receive_count
        spare = count == 1 or not is_last_receive(message.queue, count)
        if message.deaths and not message.verdict:
            place = Round(spare, DEADLY, message.deaths, index), 0
        elif message.overruns:
            place = Round(spare, SLOW), message.overruns
        elif message.history and message.history.paused:
            # If it went first and paused again, the others would never get to run.
            place = Round(spare, ORDINARY), 0
        else:
            place = Round(spare, ORDINARY), -count
        if message.group is not None:
            place = ahead[message.group] = max(place, ahead.get(message.group, place))
        places[message] = place
    ordered = sorted(messages, key=places.__getitem__)
    return [(key, list(members)) for key, members in groupby(ordered, lambda m: places[m][0])]
