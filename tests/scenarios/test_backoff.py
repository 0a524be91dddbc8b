"""When a failed message comes back, and what is said about it."""

import time
import weakref
from datetime import timedelta

import pytest

from onceward import Discard, Poison, Retry
from tests.scenarios.stores import store
from tests.support import count, delays, ids, receipts, value

SECRET = str(4111111111111111)  # in quotes, it would count as text that the program spells


def raising(error):
    def handler(message: dict, tx):
        count(message, tx)
        raise error

    return handler


@pytest.mark.parametrize("max_receives", [5, 10])
@pytest.mark.parametrize("fifo", [False, True])
def test_an_outage_of_fifteen_minutes_dead_letters_nothing(consume, max_receives, fifo):
    up_at = time.time() + 15 * 60

    def handler(message: dict, tx):
        if time.time() < up_at:
            raise ConnectionError
        count(message, tx)

    stack = consume(handler, max_receives=max_receives, fifo=fifo)
    stack.send(*ids(*"abc"))
    stack.drain()
    assert value(stack) == 3


def test_so_does_one_of_the_store(consume):
    stack = consume(count)
    up_at = time.time() + 15 * 60
    down = lambda request: request.service == store.service and time.time() < up_at  # noqa: E731
    stack.inject(store.NO_ANSWER, times=None, when=down)
    stack.send(*ids(*"abc"))
    stack.drain()
    assert value(stack) == 3


@pytest.mark.parametrize(
    ("after", "delay"), [(timedelta(minutes=2), 120), (0.2, 1), (-5, 0), (timedelta.max, 39600)]
)
def test_retry_chooses_the_delay(consume, after, delay):
    stack = consume(raising(Retry(after=after)), options={"poison": Exception})
    stack.send(*ids("a"))
    assert delays(stack.deliver()) == [delay]


@pytest.mark.parametrize("error", [Poison("no"), KeyError("k")])
def test_poison_reaches_the_dead_letter_queue_in_seconds(consume, error):
    stack = consume(raising(error), options={"poison": [LookupError]})
    stack.send(*ids("a"))
    assert [delays(each) for each in stack.drain(dead_letters=1)] == [[1]] * 5


@pytest.mark.thorough
def test_a_discarded_message_has_a_receipt_and_no_effect(consume):
    stack = consume(raising(Discard("not ours")))
    stack.send(*ids("a"))
    (invocation,) = stack.drain()
    assert (value(stack), receipts(stack)[0]["discarded"]) == (None, True)
    assert (invocation.metrics["Discarded"], invocation.logs[-1]["reason"]) == (1, "not ours")


def test_a_handler_can_commit_something_else_on_its_last_attempt(consume):
    def handler(message: dict, tx):
        if not tx.message.last_attempt:
            raise Retry
        store.put(tx, "gave up", {"n": tx.message.receive_count})

    stack = consume(handler)
    stack.send(*ids("a"))
    stack.drain()
    assert value(stack, "gave up") == 5


def test_a_stale_message_is_poison_unless_it_has_a_receipt(consume):
    stack = consume(count, options={"max_age": timedelta(hours=1)})
    stack.send(*ids("a"))
    stack.drain()
    stack.send(*ids("a", "b"))
    stack.clock.advance(timedelta(minutes=61))
    stack.send(*ids("c"))
    assert stack.drain(dead_letters=1)[0].outcomes == ["duplicate", "poison", "committed"]
    assert "max_age" in stack.dead_letters()[0].reason


@pytest.mark.thorough
def test_good_malformed_good(consume):
    stack = consume(count)
    sent = stack.send(*ids("a"), '{"id": ', *ids("b"))
    stack.clock.advance(100)
    invocation = stack.deliver()
    assert invocation.response == {"batchItemFailures": [{"itemIdentifier": sent[1]}]}
    batch, failure = invocation.logs
    assert batch["outcomes"] == {"committed": 2, "poison": 1}
    assert (failure["message_id"], failure["outcome"]) == (sent[1], "poison")
    assert "not JSON" in failure["reason"]
    assert (invocation.metrics["Committed"], invocation.metrics["Poison"]) == (2, 1)
    assert invocation.metrics["MessageAge"] >= 100


def test_the_failure_record(consume):
    def handler(message: dict, tx):
        int(message["card"] + "x")

    stack = consume(handler)
    (sent,) = stack.send({"id": "a", "card": SECRET})
    result = stack.drain(dead_letters=1)[-1].results[0]
    record = stack.dead_letters()[0].record
    assert record["id"] == f"onceward:failure#{sent}"
    assert (record["error_type"], record["attempt"], record["key"]) == ("ValueError", 5, result.key)
    assert record["where"] == f"test_backoff.py:{handler.__code__.co_firstlineno + 1} in handler"
    assert record["expiration"] - record["time"] > 28 * 86400


@pytest.mark.parametrize("log_content", [False, True])
def test_an_exceptions_text_is_shown_only_on_request(consume, log_content):
    stack = consume(raising(KeyError(SECRET)), options={"log_content": log_content})
    stack.send(*ids("a"))
    assert (SECRET in stack.deliver().output) is log_content
    assert (SECRET in str(store.records(stack))) is log_content


def test_a_failure_does_not_keep_its_run_in_memory(consume):
    class Big:
        pass

    alive = weakref.WeakSet()

    def handler(message: dict, tx):
        alive.add(big := Big())
        raise RuntimeError(type(big))

    stack = consume(handler)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, len(alive)) == (["failed"], 0)
