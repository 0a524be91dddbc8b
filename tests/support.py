"""Handlers and helpers that many tests share.

Where no public name does what a test needs, the private one is used here or in `conftest.py`, so
that moving it changes one line.
"""

import asyncio
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from onceward import ConditionFailed
from onceward._aws import connections, sdk
from onceward._concurrency import jobs, pauses
from onceward._stores.dynamodb.algebra import items as declared
from onceward.local.services.tables import named_items
from tests.scenarios.stores import items, store

# A process reads these records, and may write them, before it handles its first message.
DEPLOY_RECORDS = ("onceward:consumer#", "onceward:queue#", "onceward:table#")
FAILURE, VERDICT = "onceward:failure#", "onceward:verdict#"
TRIES = pauses.TRIES  # of one request, before it is given up


def count(message: dict, tx):
    store.add(tx, message.get("to", "total"), message.get("n", 1))


def debit(message: dict, tx):
    try:
        tx.add(items["account"], "n", -message["n"], floor=0)
    except ConditionFailed as failure:
        tx.put(items[message["id"]], {"declined": True, "at": failure.item["n"]})


def append(message: dict, tx):
    """Leaves the order of commits in the item `log`."""
    store.append(tx, message["id"])


def ids(*names):
    return [{"id": name} for name in names]


def value(stack, pk="total", name="n"):
    return (store.item(stack, pk) or {}).get(name)


def is_of_a_cold_start(request):
    """Whether the request names deploy records and no other item."""
    if request.service != "dynamodb":
        return False
    if request.operation == "BatchGetItem":
        named = [key for table in request.params["RequestItems"].values() for key in table["Keys"]]
    else:
        named = [item for _, item in named_items(request)]
    return bool(named) and all(
        any(part.get("S", "").startswith(DEPLOY_RECORDS) for part in item.values())
        for item in named
    )


def requests(source):
    """The requests of a stack or an invocation, without those of a cold start."""
    return [request for request in source.requests if not is_of_a_cold_start(request)]


def inject(stack, fault, operation=None, *, when=lambda _: True, **options):
    """Like `stack.inject`, but a cold start's requests neither meet the fault nor count for it."""

    def matches(request):
        return not is_of_a_cold_start(request) and when(request)

    return stack.inject(fault, operation, when=matches, **options)


def stored(stack):
    """Onceward's own records, without those of deploys."""
    found = store.records(stack)
    return [item for item in found if not item["id"].startswith(DEPLOY_RECORDS)]


def operations(invocation):
    return [request.operation for request in requests(invocation)]


def transactions(stack):
    found = (request for request in requests(stack) if request.operation == "TransactWriteItems")
    return [request.params["TransactItems"] for request in found]


def receipts(stack):
    return store.receipts(stack)


def delays(invocation):
    return [
        entry["VisibilityTimeout"]
        for request in invocation.requests
        if request.operation == "ChangeMessageVisibilityBatch"
        for entry in request.params["Entries"]
    ]


def outside(stack, change):
    """Another writer, just before the next commit."""

    def hook(request, send):
        change()
        return send()

    return stack.inject(hook, "TransactWriteItems")


def record(stack, name, receives):
    return {
        "messageId": name,
        "receiptHandle": name,
        "eventSourceARN": stack.blueprint.find("Queue").arn,
        "body": f'{{"id": "{name}"}}',
        "attributes": {"ApproximateReceiveCount": str(receives)},
    }


def remember(stack, name, attempt, prefix=FAILURE, **facts):
    """Store the failure record that an earlier receive would have left."""
    now, outcome = int(time.time()), "poison" if facts.get("verdict") else "failed"
    about = {"id": prefix + name, "message_id": name, "consumer": "test", "outcome": outcome}
    times = {"attempt": attempt, "time": now, "expiration": now + 30 * 86400}
    store.seed_record(stack, about | times | {k: v for k, v in facts.items() if v})


def commit_of(stack, text):
    """An event that is set once a transaction with this text among its values has been made."""
    made = threading.Event()

    def hook(request, send):
        response = send()
        made.set()
        return response

    stack.inject(hook, "TransactWriteItems", when=lambda r: f"'{text}'" in str(r.params))
    return made


def pass_time(seconds):
    """In a handler or a hook, move the kit's clock on, but not beyond the deadline in force."""
    jobs.pause(seconds)


def time_left():
    """Until the deadline in force. For a handler or a commit, that is when commits must stop."""
    return jobs.time_left()


def skip_to_the_alarm():
    """Moves the kit's clock to where the alarm is due. The result makes the real one ring soon."""
    seconds, interval = signal.getitimer(signal.ITIMER_REAL)
    pass_time(seconds)
    return partial(signal.setitimer, signal.ITIMER_REAL, 0.02, interval)


def leave_for_the_network():
    """In a hook, do what a real connection does once a request has left: let the sender go on."""
    connections.on_waiting.get()()


def wait_until_free(loop):
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(5)


def forget_clients():
    """For a test that points the runtime at an endpoint with no local stack."""
    sdk.reset()


class Memory:
    """What one process knows of tables, so that a test can play several processes."""

    def __init__(self, *tables):
        self._learnt, self.tables = {}, set(tables)

    @classmethod
    def with_every_table(cls):
        """That of a new process which has declared all the tables that the tests have."""
        return cls(*declared.guarded)

    @contextmanager
    def in_use(self):
        with (
            patch.object(sdk, "cache", self._learnt),
            patch.object(declared, "guarded", self.tables),
        ):
            yield
