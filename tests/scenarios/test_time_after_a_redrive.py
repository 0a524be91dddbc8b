"""`tx.time` is the same after a redrive, which gives the message a new date."""

import json
from datetime import datetime, timedelta

import pytest

from onceward import Poison
from onceward.decoders import json_array
from tests.scenarios.stores import store
from tests.support import ids, value


@pytest.fixture
def dated(consume):
    """Stores `tx.time`, once `stack.broken` is empty. `stack.seen` has each run's time."""

    def start(**settings):
        def handler(message: dict, tx):
            stack.seen.append(tx.time)
            for error in stack.broken:
                raise error
            if tx.time > stack.seen[0] + timedelta(days=1) and message.get("urgent"):
                raise Poison("too late")
            store.put(tx, message["id"], {"at": tx.time.isoformat()})

        stack = consume(handler, **settings)
        stack.seen, stack.broken = [], [RuntimeError()]
        return stack

    return start


def redrive_later(stack):
    """As SQS does it: only the body and the attributes are kept."""
    stack.clock.advance(timedelta(days=3))
    stack.redrive()


@pytest.mark.parametrize("fifo", [False, True])
@pytest.mark.parametrize("error", [RuntimeError(), Poison("no")], ids=["failed", "poison"])
def test_it_survives_two_redrives(dated, fifo, error):
    stack = dated(fifo=fifo)
    stack.broken[:] = [error]
    stack.send(*ids("a"))
    for _ in range(2):
        stack.drain(dead_letters=1)
        redrive_later(stack)
    stack.broken.clear()
    stack.drain()
    assert value(stack, "a", "at") == stack.seen[0].isoformat()


@pytest.mark.parametrize("fifo", [False, True])
@pytest.mark.parametrize("redriven", [False, True])
def test_another_message_with_the_same_key_has_its_own(dated, fifo, redriven):
    stack = dated(fifo=fifo)
    stack.send({"id": "a", "cents": -5})
    stack.drain(dead_letters=1)
    sqs = stack.client("sqs")
    for url in sqs.list_queues()["QueueUrls"]:
        sqs.purge_queue(QueueUrl=url)
    stack.clock.advance(timedelta(days=20))
    stack.send({"id": "a", "cents": 500})
    if redriven:
        stack.drain(dead_letters=1)
        redrive_later(stack)
    stack.broken.clear()
    stack.drain()
    assert (datetime.fromisoformat(value(stack, "a", "at")) - stack.seen[0]).days == 20


def test_an_edited_message_keeps_the_time_that_its_calls_were_made_with(consume):
    charged = []

    def handler(message: dict, tx):
        tx.call("charge", lambda at, idempotency_key: charged.append(at), tx.time.isoformat())
        if message["note"] == "typo":
            raise Poison("no")
        store.put(tx, "a", {"at": tx.time.isoformat()})

    stack = consume(handler)
    stack.send({"id": "a", "note": "typo"})
    stack.drain(dead_letters=1)
    stack.clock.advance(timedelta(days=20))
    stack.send({"id": "a", "note": "mended"})
    stack.drain(dead_letters=None)
    assert charged == [value(stack, "a", "at")]


def test_a_failure_that_rests_on_the_date_of_the_redrive_does_not_stand(dated):
    stack = dated()
    stack.send({"id": "a", "urgent": True})
    stack.drain(dead_letters=1)
    redrive_later(stack)
    stack.broken.clear()
    assert stack.deliver().outcomes == ["committed"]


def test_every_record_of_a_long_message_keeps_it(dated):
    stack = dated(max_receives=1, options={"decode": json_array})
    stack.send(json.dumps(ids(*map(str, range(130)))))
    stack.drain(dead_letters=1)
    redrive_later(stack)
    stack.broken.clear()
    stack.drain()
    assert [item["at"] for item in store.items(stack)] == [stack.seen[0].isoformat()] * 130
