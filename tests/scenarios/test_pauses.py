"""Pause, and the ceiling on calls a second."""

import time

import pytest

from onceward import Pause
from tests.support import count, delays, ids, value


def test_after_a_short_pause_the_batch_goes_on(consume):
    starts = []

    def handler(message: dict, tx):
        starts.append(time.monotonic())
        if len(starts) == 2:
            raise Pause("the provider answered 429", after=5)
        count(message, tx)

    stack = consume(handler)
    stack.send(*ids(*"abc"))
    assert stack.deliver().outcomes == ["committed"] * 3
    assert (len(starts), starts[2] - starts[1] >= 5) == (4, True)


def test_after_a_long_pause_the_rest_comes_back_later(consume):
    def handler(message: dict, tx):
        if message["id"] == "b":
            raise Pause("the provider is down", after=120)

    stack = consume(handler, max_receives=10)
    stack.send(*ids(*"abc"))
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed", "failed", "deferred"]
    assert delays(invocation) == [120, pytest.approx(120, abs=2)]
    assert "paused" in invocation.logs[0]["message"]


@pytest.mark.parametrize("fifo", [False, True])
@pytest.mark.parametrize("after", [None, 1, 120])
def test_a_message_that_always_pauses_is_the_only_dead_letter(consume, after, fifo):
    def handler(message: dict, tx):
        if message["id"] == "a":
            raise Pause(after=after)
        count(message, tx)

    stack = consume(handler, fifo=fifo)
    stack.send(*ids(*"abc"))
    stack.drain(dead_letters=1)
    assert value(stack) == 2


@pytest.mark.parametrize("concurrency", [1, 10])
def test_calls_keep_to_their_ceiling(consume, concurrency):
    times = []

    def handler(message: dict, tx):
        tx.call("mail", lambda idempotency_key: times.append(time.monotonic()))

    stack = consume(handler, options={"concurrency": concurrency, "calls_per_second": 20})
    stack.send(*ids(*range(6)))
    (invocation,) = stack.drain()
    assert invocation.logs[0]["milliseconds"] >= 250 and len(times) == 6
