"""Order within a FIFO group, and what becomes of followers."""

import time

from onceward import Poison
from tests.scenarios.test_groups import failing, log
from tests.support import (
    VERDICT,
    append,
    count,
    ids,
    inject,
    items,
    record,
    remember,
    transactions,
)


def wide(message: dict, tx):
    """Two of these do not fit one transaction, and they share no item."""
    for index in range(50):
        tx.put(items[f"{message['id']}{index}"], {})


def test_a_follower_waits_for_its_predecessors_pack(consume):
    stack = consume(wide, fifo=True)
    stack.inject("conflict", "TransactWriteItems")
    stack.send(*ids("a", "b"))
    stack.drain()
    assert [actions[0]["Put"]["Item"]["pk"]["S"] for actions in transactions(stack)] == [
        "a0",
        "a0",
        "b0",
    ]


def test_followers_pass_an_unknown_outcome_on_its_last_receive(consume):
    stack = consume(wide, fifo=True, max_receives=1)
    stack.inject(
        "server error", "TransactWriteItems", times=None, when=lambda r: "'a0'" in str(r.params)
    )
    stack.send(*ids("a", "b"))
    assert stack.deliver().outcomes == ["unknown", "committed"]


def test_a_verdict_that_cannot_be_read_still_binds(consume):
    stack = consume(failing({"p": lambda n: n == 1 and Poison("no")}), fifo=True)
    stack.send(*ids("p", "b"))
    stack.deliver()
    stack.inject("server error", "BatchGetItem", times=4)
    stack.drain(dead_letters=1)
    assert log(stack) == "b"


def test_without_a_stored_verdict_followers_wait_for_the_last_receive(consume):
    stack = consume(failing({"p": lambda _: Poison("no")}), fifo=True)
    stack.inject("server error", "BatchWriteItem", times=None)
    stack.send(*ids("p", "b"))
    outcomes = [each.outcomes[1] for each in stack.drain(dead_letters=1)]
    assert outcomes == ["held"] * 4 + ["committed"]


def test_a_failure_behind_a_stuck_head_is_held(consume):
    stack = consume(failing({"p": lambda _: Poison("no")}), fifo=True)
    stack.inject("throttled", "TransactWriteItems", times=None)
    stack.send(*ids("a", "p"))
    start = time.time()
    invocation = stack.deliver()
    assert invocation.outcomes[0] in ("failed", "unknown")
    assert invocation.outcomes[1] == "held"
    assert time.time() - start > 25


def test_one_group_on_one_item_is_one_transaction(consume):
    stack = consume(append, fifo=True)
    stack.send(*ids(*"abcdefghij"))
    stack.drain()
    assert (log(stack), len(transactions(stack))) == ("abcdefghij", 1)


def test_a_verdict_does_not_bind_another_consumer(consume):
    stack = consume(append, fifo=True)
    remember(stack, "p", 1, VERDICT, verdict=True, consumer="another")
    assert stack.invoke("test", {"Records": [record(stack, "p", 2)]}).outcomes == ["committed"]


def test_poison_that_cannot_be_confirmed_binds_nothing(consume):
    stack = consume(failing({"p": lambda _: Poison("no")}), fifo=True)
    inject(stack, "server error", "BatchGetItem", times=None)
    stack.send(*ids("p", "b"))
    assert stack.deliver().outcomes == ["failed", "held"]


def test_a_duplicate_does_not_split_its_group(consume):
    stack = consume(count, fifo=True)
    stack.invoke("test", {"Records": [record(stack, "b", 1)]})
    event = {"Records": [record(stack, name, 2 if name == "b" else 1) for name in "abc"]}
    assert stack.invoke("test", event).outcomes == ["committed", "duplicate", "committed"]
    assert len(transactions(stack)) == 2
