"""A FIFO head is given up behind a fence, which no run of its own can pass afterwards."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from onceward import Poison
from onceward._core.stored import fences
from onceward.local.runtime.worker import Context
from tests.scenarios.stores import store
from tests.support import (
    append,
    ids,
    inject,
    receipts,
    record,
    remember,
    value,
)


def put(message: dict, tx):
    store.put(tx, message["id"], {})


def done(stack):
    return sorted(item["pk"] for item in store.items(stack))


def never_answer(stack, name="BAD", fault=None, **options):
    """Each commit of this message gets no answer. Returns the list that collects them."""
    sent = []

    def concerns_it(request):
        if found := store.commits(stack, request, name):
            sent.append(request.params)
        return found

    fault = fault or store.NO_ANSWER
    inject(stack, fault, store.COMMIT, when=concerns_it, **{"times": None, **options})
    return sent


@pytest.mark.thorough
def test_followers_go_on_in_order_without_what_the_head_staged(consume):
    stack = consume(append, fifo=True, max_receives=10)
    never_answer(stack)
    stack.send(*ids("a", "BAD", "b", "c"))
    passing = stack.drain(dead_letters=1)[6]
    assert passing.outcomes == ["unknown", "committed", "committed"]
    assert value(stack, "log", "ids") == ["a", "b", "c"]


@pytest.mark.parametrize("fault", ["killed after", "verdict refused"])
def test_a_fence_without_its_verdict_does_not_keep_followers_waiting(consume, fault):
    runs = []

    def handler(message: dict, tx):
        runs.append(message["id"])
        if message["id"] == "BAD":
            raise Poison("no")
        put(message, tx)

    def is_a_verdict(request):
        return "onceward:verdict#" in str(request.params)

    stack = consume(handler, fifo=True, max_receives=10)
    if fault == "killed after":
        injected = inject(stack, fault, when=partial(store.stores_a_fence, stack))
    else:
        injected = inject(stack, store.NO_ANSWER, when=is_a_verdict, times=None)
    stack.send(*ids("BAD", "a"))
    stack.deliver()
    assert injected.fired and not done(stack)
    injected.cancel()
    assert stack.drain(dead_letters=1)[0].outcomes == ["failed", "committed"]
    assert runs.count("BAD") == 1


@pytest.mark.thorough
@pytest.mark.parametrize("calls", [False, True])
def test_an_invocation_that_was_overtaken_does_not_run_the_head_again(consume, calls):
    made = []

    def deliver(receive):
        event = {"Records": [record(stack, name, receive) for name in ("head", "a")]}
        return spec.handler(event, Context(spec, time.monotonic() + 30))["batchItemFailures"]

    def handler(message: dict, tx):
        if message["id"] == "head":
            if tx.message.receive_count == 2:
                raise Poison("no")
            if not done(stack):  # this invocation stalls, and the next receive gives the head up
                with ThreadPoolExecutor() as pool:
                    assert pool.submit(deliver, 2).result() == [{"itemIdentifier": "head"}]
            if calls:
                tx.call("charge", lambda idempotency_key: made.append(idempotency_key))
        put(message, tx)

    stack = consume(handler, fifo=True)
    spec = stack.blueprint.functions["testFunction"]
    assert {"itemIdentifier": "head"} in deliver(1)
    assert (done(stack), made) == (["a"], [])


def invoke(stack, *messages):
    """Each is a message's id, its key, its group and its receive."""
    records = [record(stack, name, receive) for name, _, _, receive in messages]
    for each, (_, key, group, _) in zip(records, messages, strict=True):
        each["body"], each["attributes"]["MessageGroupId"] = f'{{"id": "{key}"}}', group
    spec = stack.blueprint.functions["testFunction"]
    spec.handler({"Records": records}, Context(spec, time.monotonic() + 60))


HEAD, FOLLOWER = ("head", "K", "g", 2), ("a", "a", "g", 2)
OTHER_GROUP = ("twin", "K", "h", 2), ("b", "b", "h", 2)


@pytest.mark.parametrize("twin_calls", [False, True])
@pytest.mark.parametrize(
    ("receive", "later"),
    [
        (1, [[HEAD, ("twin", "K", "g", 2), FOLLOWER]]),
        (1, [[HEAD, FOLLOWER, *OTHER_GROUP]]),
        (1, [[HEAD, FOLLOWER], OTHER_GROUP]),
        (4, [[("head", "K", "g", 5), ("twin", "K", "h", 5)], [FOLLOWER]]),
    ],
    ids=["in its group", "in another", "in a later invocation", "on its last receive"],
)
def test_a_head_stays_given_up_when_a_message_with_its_key_is_fenced(
    consume, receive, later, twin_calls
):
    phase = ["first"]

    def handler(message: dict, tx):
        if message["id"] == "K" and phase[-1] == "overtaken":
            if twin_calls and tx.message.id == "twin":
                tx.call("charge", lambda idempotency_key: None)
            raise Poison("no")
        if phase[-1] == "first":  # this invocation stalls, and later ones give the head up
            phase.append("overtaken")
            with ThreadPoolExecutor(1) as pool:
                list(pool.map(lambda batch: invoke(stack, *batch), later))
            phase.append("resumed")
        if twin_calls and message["id"] == "K":
            tx.call("charge", lambda idempotency_key: None)
        put(message, tx)

    stack = consume(handler, fifo=True, max_receives=5)
    if receive > 1:
        remember(stack, "head", receive - 1)
    invoke(stack, ("head", "K", "g", receive))
    assert "a" in done(stack)
    assert "K" not in done(stack)


@pytest.mark.parametrize("receive", [1, 4])
def test_a_head_stays_given_up_when_its_name_is_dropped(consume, monkeypatch, receive):
    monkeypatch.setattr(fences, "_MAX_EARLIER", 2)
    phase = ["first"]

    def overtake():
        invoke(stack, ("head", "K", "g", receive + 1), *[FOLLOWER] * (receive == 1))
        invoke(stack, FOLLOWER)
        for n in range(4):
            stack.clock.advance(4)
            invoke(stack, (f"twin{n}", "K", f"h{n}", 1), (f"b{n}", f"b{n}", f"h{n}", 1))

    def handler(message: dict, tx):
        if message["id"] == "K" and phase[-1] == "overtaken":
            raise Poison("no")
        if phase[-1] == "first":
            phase.append("overtaken")
            with ThreadPoolExecutor(1) as pool:
                pool.submit(overtake).result()
            phase.append("resumed")
        put(message, tx)

    stack = consume(handler, fifo=True, max_receives=5)
    if receive > 1:
        remember(stack, "head", receive - 1)
    invoke(stack, ("head", "K", "g", receive))
    assert done(stack) == ["a", "b0", "b1", "b2", "b3"]
    stack.clock.advance(6)
    invoke(stack, ("healthy", "K", "i", 1))
    assert "K" in done(stack)


def test_the_fence_keeps_the_calls_that_were_made(consume):
    made, broken = [], [True]

    def handler(message: dict, tx):
        if message["id"] == "paid":
            tx.call("charge", lambda idempotency_key: made.append(idempotency_key))
            if broken:
                raise Poison("no")
        put(message, tx)

    stack = consume(handler, fifo=True)
    stack.send(*ids("paid", "a"))
    stack.drain(dead_letters=1)
    (fence,) = (item for item in receipts(stack) if "given_up" in item)
    assert len(fence["calls"]) == 1
    broken.clear()
    stack.redrive()
    stack.drain()
    assert (done(stack), len(made)) == (["a", "paid"], 1)
