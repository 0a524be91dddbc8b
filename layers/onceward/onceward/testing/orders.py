"""The orders in which a scenario's messages may legally take effect.

A fault can delay a message past another on a standard queue, or past another FIFO group. The
scenario may then end differently. That is no error if it also ends that way when its messages are
delivered one at a time in the new order, with no fault.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from typing import Any

from onceward.local.invocation import Invocation
from onceward.local.runtime.pollers import Poller, QueuePoller
from onceward.local.services.records import receipts_in
from onceward.local.template.blueprint import last_name

# Message ids differ from run to run, so a message is named by its queue and its body.
Order = tuple[tuple[str, str], ...]

GUESSES = 24  # how many further orders are tried


def sqs_records(invocation: Invocation) -> list[dict[str, Any]]:
    return invocation.event["Records"] if invocation.message_ids else []


def candidates(invocations: Sequence[Invocation]) -> Iterator[Order]:
    """The order in which a run's messages committed, the order of delivery, then others."""
    names: dict[str, tuple[str, str]] = {}
    settled: dict[str, None] = {}
    committed: set[str] = set()
    for invocation in invocations:
        for record in sqs_records(invocation):
            names[record["messageId"]] = last_name(record["eventSourceARN"]), record["body"]
        served = (request for request in invocation.requests if request.status == 200)
        receipts = [message_id for request in served for message_id in receipts_in(request)]
        for message_id in dict.fromkeys([*receipts, *invocation.message_ids]):
            if message_id in names and message_id not in committed:
                settled[message_id] = settled.pop(message_id, None)
        committed.update(receipts)
    likeliest = tuple(dict.fromkeys(names[message_id] for message_id in settled))
    yield likeliest
    yield tuple(dict.fromkeys(names.values()))
    yield from islice(permutations(likeliest), GUESSES)


def deliver_next(pollers: Sequence[Poller], order: Order) -> Invocation | None:
    """Deliver one message: the first in `order` that is ready and first in its FIFO group."""
    ready = []
    for poller in pollers:
        if not isinstance(poller, QueuePoller):
            if invocation := poller.deliver():
                return invocation
            continue
        groups = set()
        for message in poller.queue.messages:
            if not (poller.queue.fifo_queue and message.group_id in groups):
                name = (poller.queue.name, message.body)
                ready.append((order.index(name) if name in order else len(order), poller, message))
            groups.add(message.group_id)
    if not ready:
        return None
    _, first, message = min(ready, key=lambda each: each[0])
    first.queue.held.remove(message)
    first.queue.held.insert(0, message)
    return first.deliver(limit=1)
