"""Turns a stored outbox into the chains that `sending` takes."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import replace

from onceward._outbox import carriers, outgoing, services
from onceward._outbox.carriers import Delayer
from onceward._outbox.outgoing import Outgoing
from onceward._outbox.sending import Chain


def unpack(stored: str, delayer: Delayer) -> list[tuple[list[Outgoing], Chain]]:
    """One chain for each FIFO group, and one for any other message, each with its messages.

    Raises ValueError if any part of the outbox cannot be read.
    """
    groups: dict[object, list[Outgoing]] = defaultdict(list)
    try:
        for message in outgoing.decode(stored):
            if (service := services.BY_NAME.get(message.service)) is None:
                raise ValueError("the stored outbox names an unknown service")
            # Measuring raises for a field that is not text. Found later, such a field would fail
            # a whole batch of other messages.
            carriers.size([message.id, message.target, service.entry(message)])
            in_order = service.is_fifo(message.target) and message.due is None
            groups[(message.target, message.group) if in_order else message.id].append(message)
        return [_chain(group, delayer) for group in groups.values()]
    except (AttributeError, TypeError, OverflowError, OSError, RecursionError) as error:
        raise ValueError("the stored outbox is malformed") from error


def _chain(messages: list[Outgoing], delayer: Delayer) -> tuple[list[Outgoing], Chain]:
    first = messages[0]
    service = services.BY_NAME[first.service]
    if first.due is None:
        return messages, Chain(service, first.target, list(map(service.entry, messages)))
    # A request that is made later than this only makes the message later.
    wait = first.due / 1000 - time.time()
    if wait <= 0:
        return _chain([replace(message, due=None) for message in messages], delayer)
    if wait <= service.longest_wait(first.target):
        entries = [service.delayed(service.entry(message), wait) for message in messages]
        return messages, Chain(service, first.target, entries)
    # A delayer has one quota and one state of health wherever its messages will go, so its chains
    # all have the same target.
    return messages, Chain(delayer, "", list(map(delayer.entry, messages)), error=delayer.refusal)
