"""The orders in which a scenario's messages may legally take effect.

A fault can delay a message past another on a standard queue, or past another FIFO group. An end
state that differs for that reason is no error, if a run without faults in that order gives it too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from typing import Any

from onceward.local.invocation import Invocation
from onceward.local.runtime.pollers import Poller, QueuePoller
from onceward.local.services import tables
from onceward.local.template.blueprint import last_name

Order = tuple[tuple[str, str], ...]  # of queue and body, since ids differ from run to run

GUESSES = 24


def sqs_records(invocation: Invocation) -> list[dict[str, Any]]:
    return invocation.event["Records"] if invocation.message_ids else []


def candidates(invocations: Sequence[Invocation]) -> Iterator[Order]:
    """The order that a run's messages seem to have had, and then others close to it."""
    names: dict[str, tuple[str, str]] = {}
    settled: dict[str, None] = {}
    committed: set[str] = set()
    for invocation in invocations:
        for record in sqs_records(invocation):
            names[record["messageId"]] = last_name(record["eventSourceARN"]), record["body"]
        receipts = list(_receipts(invocation))
        for message_id in dict.fromkeys([*receipts, *invocation.message_ids]):
            if message_id in names and message_id not in committed:
                settled[message_id] = settled.pop(message_id, None)
        committed.update(receipts)
    likeliest = tuple(dict.fromkeys(names[message_id] for message_id in settled))
    yield likeliest
    yield tuple(dict.fromkeys(names.values()))
    yield from islice(permutations(likeliest), GUESSES)


def _receipts(invocation: Invocation) -> Iterator[str]:
    for request in invocation.requests:
        if request.operation == "TransactWriteItems" and request.status == 200:
            for _, item in tables.named_items(request):
                if "committed_at" in item and "message_id" in item:
                    yield item["message_id"].get("S")


def deliver_next(pollers: Sequence[Poller], order: Order) -> Invocation | None:
    """Deliver alone the ready message that is first in `order`, but never out of FIFO order."""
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
