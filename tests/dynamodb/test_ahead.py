"""Packs leave, and items are read, while later handlers have yet to run."""

import threading
from collections import Counter

import pytest

from onceward import Table
from onceward.local import faults
from tests.support import TRIES, count, items, leave_for_the_network, operations, pass_time, value


def spread(number, start=0):
    return [{"id": f"m{n}", "to": f"account-{n}"} for n in range(start, start + number)]


def held_until(stack, event, operation="TransactWriteItems"):
    """The next such request is on its way until the event is set."""

    def hook(request, send):
        leave_for_the_network()
        assert event.wait(10)
        return send()

    return stack.inject(hook, operation)


@pytest.fixture
def overlap(shrink):
    """Each message has its own pack, and the fourth runs while the first is on its way."""
    shrink(window=3, pack_actions=2)


def sign(message: dict, tx):
    tx.add(items[message["to"]], message["id"], 1, create=True)


def is_of(name, request):
    return f"'{name}'" in str(request.params)


@pytest.mark.parametrize("shared", ["item", "group"])
def test_nothing_overtakes_a_pack_that_it_must_follow(consume, overlap, shared):
    last_committed, order = threading.Event(), []

    def commit(request, send):
        if is_of("head", request):
            leave_for_the_network()
            assert last_committed.wait(10)
        order.extend(name for name in ("head", "follower") if is_of(name, request))
        response = send()
        if is_of("last", request):
            last_committed.set()
        return response

    stack = consume(sign, fifo=shared == "group")
    stack.inject(commit, "TransactWriteItems", times=5)
    for name in "head", "second", "third", "follower", "last":
        link = "linked" if name in ("head", "follower") else name
        to, group = (link, None) if shared == "item" else (name, link)
        stack.send({"id": name, "to": to}, group=group)
    assert (stack.deliver().outcomes, order) == (["committed"] * 5, ["head", "follower"])


def test_a_follower_does_not_leave_after_its_head_has_failed(consume, overlap, quick):
    """The store hears of the failure inside the last handler, which waits to read the head's item.

    That read fails, so nothing else prompts the store to look at the follower's plan again.
    """
    asked, ran = threading.Event(), set()

    def handler(message: dict, tx):
        ran.add(message["id"])
        if message["id"] == "reader":
            pass_time(0.01)  # too slow to be stopped and run again for the sake of its read
            asked.set()
            tx.get(items["head"])
        sign(message, tx)

    def refuse(request, send):
        leave_for_the_network()
        assert asked.wait(10)
        return faults.error(request, "AccessDenied")

    stack = consume(handler, fifo=True)
    stack.inject(refuse, when=lambda request: is_of("head", request), times=None)
    for name, group in zip(("head", "second", "third", "follower", "reader"), "ghigj", strict=True):
        stack.send({"id": name, "to": name}, group=group)
    assert stack.deliver().outcomes == ["failed", "committed", "committed", "held", "failed"]
    assert ("follower" in ran, stack.item(items, "follower")) == (True, None)


def test_a_pack_that_fails_takes_nothing_with_it(consume, shrink):
    shrink(window=40)
    stack = consume(count, batch_size=100)
    stack.inject("reply lost", "TransactWriteItems")
    stack.inject("conflict", "TransactWriteItems", nth=2)
    stack.send(*spread(100))
    assert stack.deliver().outcomes == ["committed"] * 100
    assert [item["n"] for item in stack.items(items)] == [1] * 100


def test_the_next_window_runs_while_all_of_the_last_is_on_its_way(consume, shrink):
    shrink(window=3)
    ran, overlapped = threading.Event(), []

    def handler(message: dict, tx):
        if message["id"] == 5:
            ran.set()
        count(message, tx)

    def slow(request, send):
        leave_for_the_network()
        overlapped.append(ran.wait(2))
        return send()

    stack = consume(handler)
    stack.inject(slow, "TransactWriteItems")
    stack.send(*({"id": n} for n in range(8)))
    assert stack.deliver().outcomes == ["committed"] * 8
    assert (overlapped, value(stack)) == ([True], 8)


def test_the_next_window_runs_while_part_of_the_last_is_on_its_way(consume, shrink):
    shrink(window=10, pack_actions=4)
    last_ran = threading.Event()

    def handler(message: dict, tx):
        count(message, tx)
        if message["id"] == "m29":
            last_ran.set()

    stack = consume(handler, batch_size=30)
    held_until(stack, last_ran)
    stack.send(*spread(30))
    assert stack.deliver().outcomes == ["committed"] * 30


@pytest.fixture
def reader(consume, quick):
    """A stack whose handler is known to read the account that its message names."""
    runs = Counter()

    def handler(message: dict, tx):
        runs[message["id"]] += 1
        account = tx.get(items[f"A#{message['to']}"]) or {"n": 0}
        tx.update(items[f"A#{message['to']}"], {"n": account["n"] + 1}, create=True)

    stack = consume(handler, batch_size=100)
    stack.send(*spread(3, start=1000))
    stack.deliver()
    runs.clear()
    return stack, runs


def test_a_handler_whose_reads_are_foreseen_runs_once(reader):
    stack, runs = reader
    stack.seed(items, {"pk": "A#account-7", "n": 5})
    stack.send(*spread(50))
    invocation = stack.deliver()
    assert (invocation.outcomes, set(runs.values())) == (["committed"] * 50, {1})
    assert [name for name in operations(invocation) if "Get" in name] == ["BatchGetItem"] * 2
    assert value(stack, "A#account-7") == 6


def test_a_read_ahead_that_fails_costs_no_message(reader):
    stack, _ = reader
    stack.inject("server error", "BatchGetItem", times=TRIES)
    stack.send(*spread(5))
    assert stack.deliver().outcomes == ["committed"] * 5


def test_a_read_ahead_that_stalls_costs_no_message(reader):
    (stack, _), answered = reader, threading.Event()
    held_until(stack, answered, "BatchGetItem")
    stack.inject(lambda _, send: answered.set() or send(), "TransactWriteItems")
    stack.send(*spread(5))
    invocation = stack.deliver()
    assert (invocation.outcomes, answered.is_set()) == (["committed"] * 5, True)
    assert operations(invocation).count("BatchGetItem") == 2


def test_nothing_is_guessed_for_a_redelivery(reader):
    stack, _ = reader
    stack.send(*spread(5))
    first = stack.deliver()
    for record in first.event["Records"]:
        record["attributes"]["ApproximateReceiveCount"] = "2"
    again = stack.invoke(first.function, first.event)
    assert again.outcomes == ["duplicate"] * 5
    assert not any("items" in each.params.get("RequestItems", ()) for each in again.requests)


def test_a_binary_key_is_no_habit(consume):
    blobs = Table("blobs", key="digest")

    def handler(message: dict, tx):
        tx.put(blobs[message["id"].encode()], {})

    stack = consume(handler, blobs, key_types={"digest": "B"})
    stack.send(*spread(3))
    assert stack.deliver().outcomes == ["committed"] * 3


def test_a_plan_whose_item_was_read_again_does_not_wait_for_a_fuller_pack(consume):
    first_left, copied = threading.Event(), threading.Event()

    def handler(message: dict, tx):
        if message["id"] == "m1":
            assert first_left.wait(10)
            tx.put(items["copy"], {"of": dict(tx.get(items["source"]))})
        elif message["id"] != "m0":
            assert copied.wait(10)

    def commit(request, send):
        leave_for_the_network()
        if first_left.is_set():
            copied.set()
        first_left.set()
        assert copied.wait(10)
        return send()

    stack = consume(handler, options={"concurrency": 10})
    stack.seed(items, {"pk": "source", "n": 1})
    stack.inject(commit, "TransactWriteItems", times=2)
    stack.send(*spread(10))
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed"] * 10
    assert operations(invocation).count("BatchGetItem") == 1


def test_a_duplicate_that_is_expected_does_not_run(reader):
    stack, runs = reader
    for _ in range(2):
        runs.clear()
        stack.send(*spread(1, start=1000))
        assert stack.deliver().outcomes == ["duplicate"]
    assert not runs
