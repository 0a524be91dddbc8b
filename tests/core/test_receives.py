"""Receives are a budget: no road uses up a healthy message's before the promised time."""

import functools
import random
import time
from decimal import Decimal

import pytest

from onceward import Retry
from onceward._sources.sqs import budget
from onceward.local import faults
from tests.scenarios.test_promised_time import PROMISES, deployed_at
from tests.support import (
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


def test_followers_pass_rejected_heads_after_one_wait_of_15_minutes(consume):
    stack, start = consume(deployed_at(float("inf")), fifo=True, max_receives=10), time.time()
    stack.send(*ids("new 1", "a", "new 2", "b"))
    stack.drain(dead_letters=2)
    assert value(stack, "log", "ids") == ["a", "b"]
    assert 15 * 60 <= time.time() - start < 18 * 60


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


def test_a_message_that_is_a_day_old_still_gets_its_wait(consume):
    def handler(message: dict, tx):
        raise Retry(after=3600)

    stack = consume(handler)
    stack.send(*ids("a"))
    stack.clock.advance(86400)
    assert stack.deliver().metrics["VisibilityNotSet"] == 0
    stack.clock.advance(3000)
    assert stack.deliver() is None
