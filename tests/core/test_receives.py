"""Receives are a budget: no road uses up a healthy message's before the promised time."""

import functools
import json
import random
import time
from collections import Counter
from decimal import Decimal

import pytest
from pydantic import BaseModel, field_validator

from onceward import Pause, Retry
from onceward._sources.sqs import budget
from onceward.local import faults
from tests.support import (
    append,
    count,
    delays,
    ids,
    inject,
    items,
    pass_time,
    record,
    remember,
    time_left,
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


@pytest.mark.parametrize("after", [5, Decimal(5), "5", 4.5])
def test_the_first_half_of_the_waits_are_as_short_as_asked(consume, after):
    def handler(message: dict, tx):
        raise Retry(after=after)

    stack = consume(handler, max_receives=10)
    stack.send(*ids("a"))
    waits = [delays(each)[0] for each in stack.drain(dead_letters=1)]
    assert waits[:5] == [5] * 5
    assert waits[5:9] == sorted(waits[5:9])
    assert 95 * 60 <= sum(waits) < 110 * 60


@pytest.mark.parametrize("limit", [1, 2, 3, 5, 10, 100, 1000])
def test_the_shortest_waits_still_add_up_to_the_promise(limit):
    elapsed, promise = 0, budget.promised(limit)
    for receive in range(1, limit):
        elapsed += budget.paced(0, budget.Chances(1, receive, limit, elapsed, promise), 0)
    assert promise <= elapsed <= promise + limit


def test_deferral_does_not_race_through_a_messages_receives(consume):
    """Each batch commits one fresh message first, and then has no time for the old one."""

    def handler(message: dict, tx):
        pass_time(time_left() - 0.5)

    stack = consume(handler, max_receives=10)
    start = time.time()
    for receive in range(1, 10):
        old = record(stack, "old", receive)
        old["attributes"]["ApproximateFirstReceiveTimestamp"] = str(int(start * 1000))
        remember(stack, "old", receive - 1, overruns=1)
        invocation = stack.invoke("test", {"Records": [record(stack, str(receive), 1), old]})
        assert invocation.outcomes == ["committed", "deferred"]
        stack.clock.advance(*delays(invocation))
    assert time.time() - start > PROMISES[10]


def test_slow_readers_of_a_busy_item_all_commit(consume):
    def handler(message: dict, tx):
        level = tx.get(items["hot"])["n"]
        pass_time(0.1)
        tx.put(items[str(message["id"])], {"level": level})

    rng, changes = random.Random(1), [0]

    def rival(request, send):
        if time.time() >= changes[-1]:
            changes.append(time.time() + rng.expovariate(10))
            stack.seed(items, {"pk": "hot", "n": len(changes)})
        return send()

    stack = consume(handler, fifo=True)
    stack.seed(items, {"pk": "hot", "n": 0})
    inject(stack, rival, times=None, when=lambda request: request.service == "dynamodb")
    stack.send(*ids(*range(10)))
    assert stack.deliver().outcomes == ["committed"] * 10


def test_a_reader_of_an_item_that_always_changes_does_not_hold_back_those_before_it(consume):
    def handler(message: dict, tx):
        count(message, tx)
        if message["id"] == "reader":
            tx.get(items["hot"])["n"]

    def rival(request, send):
        stack.seed(items, {"pk": "hot", "n": value(stack, "hot") + 1})
        pass_time(1)
        return send()

    stack = consume(handler, fifo=True)
    stack.seed(items, {"pk": "hot", "n": 0})
    stack.inject(rival, "TransactWriteItems", times=None)
    stack.send(*ids("a", "b", "reader"))
    assert stack.deliver().outcomes[:2] == ["committed"] * 2


@pytest.mark.parametrize("options", [{}, {"poison": Exception}])
@pytest.mark.parametrize(
    "text", ["KMS key disabled error", "The provided key element does not match the schema"]
)
def test_an_error_about_the_service_is_never_poison(consume, text, options):
    stack = consume(count, options=options)
    refuse = lambda request, _: faults.error(request, "ValidationException", message=text)  # noqa: E731
    stack.inject(refuse, times=None, when=lambda request: "'items'" in str(request.params))
    stack.send(*ids("a"))
    invocation = stack.deliver()
    assert (invocation.outcomes, delays(invocation)[0] >= 15) == (["failed"], True)


def test_a_claim_with_no_end_is_waited_for_no_longer_than_an_invocation_can_last(consume):
    stack = consume(count)
    (key,) = stack.blueprint.functions["testFunction"].handler.receipt_ids('{"id": "a"}')
    start = time.time()
    stack.seed("idempotency", {"id": key, "status": "INPROGRESS", "expiration": int(start) + 10**6})
    stack.send(*ids("a"))
    stack.drain()
    assert (value(stack), time.time() - start > 900) == (1, True)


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


def test_followers_pass_rejected_heads_after_one_wait_of_15_minutes(consume):
    stack, start = consume(deployed_at(float("inf")), fifo=True, max_receives=10), time.time()
    stack.send(*ids("new 1", "a", "new 2", "b"))
    stack.drain(dead_letters=2)
    assert value(stack, "log", "ids") == ["a", "b"]
    assert 15 * 60 <= time.time() - start < 18 * 60


@pytest.mark.parametrize("trouble", ["retry", "slow", "kill", "second head"])
def test_followers_of_a_failing_head_have_receives_of_their_own(consume, trouble):
    runs = Counter()

    def handler(message: dict, tx):
        runs[message["id"]] += 1
        if message["id"] == 0 or (trouble, message["id"]) == ("second head", 1):
            raise KeyError
        if (trouble, message["id"], runs[1]) == ("retry", 1, 1):
            raise Retry(after=5)
        pass_time(4 * (trouble == "slow"))
        append(message, tx)

    stack = consume(handler, fifo=True, max_receives=10)
    if trouble in ("kill", "second head"):
        stack.inject("killed before", "TransactWriteItems")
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


def throttle_hot(stack):
    def throttle(request, send):
        hot = ["'hot'" in str(action) for action in request.params["TransactItems"]]
        pass_time(any(hot))
        return (
            faults.cancelled(["ThrottlingError" if h else "None" for h in hot])
            if any(hot)
            else send()
        )

    stack.inject(throttle, "TransactWriteItems", times=None)


def test_followers_of_a_head_on_a_throttled_item_get_to_run(consume):
    stack = consume(count, fifo=True)
    throttle_hot(stack)
    stack.send({"id": "head", "to": "hot"}, *ids("a"))
    stack.drain(dead_letters=1)
    assert value(stack) == 1


@pytest.mark.parametrize(
    ("fifo", "outcomes"),
    [(False, ["committed", "failed", "committed"]), (True, ["committed", "failed", "held"])],
)
def test_a_throttled_item_fails_only_the_message_that_needs_it(consume, fifo, outcomes):
    def handler(message: dict, tx):
        count({}, tx)  # so that all three would share a transaction
        count(message, tx)

    stack = consume(handler, fifo=fifo)
    throttle_hot(stack)
    stack.send(*ids("a"), {"id": "b", "to": "hot"}, *ids("c"))
    assert stack.deliver().outcomes == outcomes


def test_a_follower_that_was_once_rejected_still_gets_the_promised_time(consume):
    start, failures = time.time(), []
    known = deployed_at(start + 60)

    @functools.wraps(known)
    def handler(event, tx):
        if event.id == "head" and time.time() < start + 600:
            raise KeyError
        if event.id == "new":
            failures.append(time.time())
            raise KeyError

    stack = consume(handler, fifo=True, max_receives=10)
    stack.send(*ids("head", "new", "last"))
    stack.drain(dead_letters=1)
    assert failures[-1] - failures[0] >= PROMISES[10]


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


def test_a_message_that_is_a_day_old_still_gets_its_wait(consume):
    def handler(message: dict, tx):
        raise Retry(after=3600)

    stack = consume(handler)
    stack.send(*ids("a"))
    stack.clock.advance(86400)
    assert stack.deliver().metrics["VisibilityNotSet"] == 0
    stack.clock.advance(3000)
    assert stack.deliver() is None
