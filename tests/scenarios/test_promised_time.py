"""No road uses up a healthy message's receives before the promised time."""

import json
import time
from collections import Counter

import pytest
from pydantic import BaseModel, field_validator

from onceward import Pause, Retry
from tests.scenarios.stores import store
from tests.support import (
    append,
    count,
    ids,
    value,
)

PROMISES = {5: 20 * 60, 10: 95 * 60}


@pytest.mark.parametrize("fifo", [False, True])
@pytest.mark.parametrize("receives", PROMISES)
@pytest.mark.parametrize("error", [Retry(after=1), Retry(after=0), Pause(after=30), KeyError()])
def test_an_outage_shorter_than_the_promise_kills_nothing(consume, error, receives, fifo):
    def handler(message: dict, tx):
        if time.time() < end:
            raise error
        append(message, tx)

    stack = consume(handler, fifo=fifo, max_receives=receives)
    end = time.time() + PROMISES[receives]
    stack.send(*ids(*"abc"))
    stack.drain()
    assert (list if fifo else sorted)(value(stack, "log", "ids")) == list("abc")


def deployed_at(instant):
    class Event(BaseModel):
        id: str

        @field_validator("id")
        @classmethod
        def _known(cls, name):
            if name.startswith("new") and time.time() < instant:
                raise ValueError("unknown")
            return name

    def handler(event: Event, tx):
        append({"id": event.id}, tx)

    return handler


@pytest.mark.parametrize("receives", PROMISES)
def test_a_fifo_head_that_is_ahead_of_a_deploy_keeps_its_place(consume, receives):
    stack = consume(deployed_at(time.time() + 14 * 60), fifo=True, max_receives=receives)
    stack.send(*ids("paid", "new", "shipped"))
    stack.drain()
    assert value(stack, "log", "ids") == ["paid", "new", "shipped"]


@pytest.mark.parametrize("trouble", ["retry", "slow", "kill", "second head"])
def test_followers_of_a_failing_head_have_receives_of_their_own(consume, work, trouble):
    runs = Counter()

    def handler(message: dict, tx):
        runs[message["id"]] += 1
        if message["id"] == 0 or (trouble, message["id"]) == ("second head", 1):
            raise KeyError
        if (trouble, message["id"], runs[1]) == ("retry", 1, 1):
            raise Retry(after=5)
        work(4 * (trouble == "slow"))
        append(message, tx)

    stack = consume(handler, fifo=True, max_receives=10)
    if trouble in ("kill", "second head"):
        stack.inject("killed before", store.COMMIT)
    stack.send(*ids(*range(10)))
    stack.drain(dead_letters=None)
    dead = [json.loads(letter.body)["id"] for letter in stack.dead_letters()]
    assert dead == ([0, 1] if trouble == "second head" else [0])
    assert value(stack, "log", "ids") == list(range(len(dead), 10))


def test_a_head_is_told_of_its_last_attempt_even_though_receives_remain(consume):
    told = []

    def handler(message: dict, tx):
        if message["id"] == "head":
            told.append(tx.message.last_attempt)
            raise KeyError

    stack = consume(handler, fifo=True, max_receives=10)
    stack.send(*ids("head", "follower"))
    stack.drain(dead_letters=1)
    assert told == [False] * 6 + [True]
    assert stack.dead_letters()[0].record["error_type"] == "KeyError"


def test_a_message_that_paused_its_batch_lets_the_others_go_first_next_time(consume):
    class RateLimited(Pause): ...

    def handler(message: dict, tx):
        if message["id"] == "limited":
            raise RateLimited(after=600)
        count(message, tx)

    stack = consume(handler)
    stack.send(*ids("limited", "a", "b"))
    assert stack.deliver().outcomes == ["failed", "deferred", "deferred"]
    stack.clock.advance(3600)
    assert stack.deliver().outcomes == ["failed", "committed", "committed"]
