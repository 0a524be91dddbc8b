"""Order within a FIFO group, and what becomes of followers."""

import time

import pytest

from onceward import Poison, Retry
from tests.support import (
    VERDICT,
    append,
    count,
    delays,
    ids,
    inject,
    items,
    record,
    remember,
    transactions,
    value,
)


def failing(errors):
    """Appends to the log, unless `errors[id]` gives an error for this receive."""

    def handler(message: dict, tx):
        if error := errors.get(message["id"], lambda _: None)(tx.message.receive_count):
            raise error
        append(message, tx)

    return handler


def log(stack):
    return "".join(value(stack, "log", "ids") or ())


def test_a_failure_holds_its_own_group_and_no_other(consume):
    stack = consume(failing({"a": lambda n: n == 1 and RuntimeError()}), fifo=True)
    for name, group in zip("axb", "AXA", strict=True):
        stack.send(*ids(name), group=group)
    first = stack.deliver()
    outcomes = {
        r["body"][7]: o for r, o in zip(first.event["Records"], first.outcomes, strict=True)
    }
    assert outcomes == {"a": "failed", "x": "committed", "b": "held"}
    assert log(stack) == "x"
    assert len(set(delays(first))) == 1
    stack.drain()  # on the same warm instance
    assert log(stack) == "xab"


def test_a_group_on_a_standard_queue_orders_nothing(consume):
    stack = consume(count)
    stack.send("junk", *ids("a"), group="tenant")
    assert stack.deliver().outcomes == ["poison", "committed"]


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


@pytest.mark.parametrize("bad", ["junk", {"id": "p"}])
def test_followers_of_poison_go_on_at_once(consume, bad):
    stack = consume(failing({"p": lambda _: Poison("no")}), fifo=True)
    stack.send(*ids("a"), bad, *ids("b"), bad, *ids("c"))
    first = stack.drain(dead_letters=2)[0]
    assert first.outcomes == ["committed", "poison", "committed", "poison", "committed"]
    assert log(stack) == "abc"


def test_a_verdict_binds_later_receives_but_not_a_redrive(consume):
    errors = {"p": lambda n: n == 1 and Poison("not yet")}
    stack = consume(failing(errors), fifo=True)
    stack.send(*ids("p", "b"))
    stack.drain(dead_letters=1)
    assert log(stack) == "b"
    (letter,) = stack.dead_letters()
    assert (letter.record["reason"], letter.record["attempt"]) == ("not yet", 5)
    errors.clear()
    stack.redrive()
    stack.drain()
    assert log(stack) == "bp"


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


def test_followers_do_not_run_out_of_receives_with_their_head(consume):
    stack = consume(failing({"a": lambda _: Retry()}), fifo=True)
    stack.send(*ids(*"abc"))
    invocations = stack.drain(dead_letters=1)
    assert [each.outcomes for each in invocations[-3:]] == [
        ["failed", "held", "held"],
        ["failed", "committed", "committed"],
        ["failed"],
    ]
    assert log(stack) == "bc"


def test_with_no_redrive_policy_followers_wait(consume):
    stack = consume(failing({"p": lambda _: Poison("no")}), fifo=True, max_receives=None)
    stack.send(*ids("p", "b"))
    invocation = stack.deliver()
    assert invocation.outcomes == ["poison", "held"]
    assert min(delays(invocation)) >= 15


def test_a_failure_waits_for_its_predecessor_to_commit(consume):
    stack = consume(failing({"p": lambda _: Poison("no")}), fifo=True)
    stack.inject("server error", "TransactWriteItems", times=None)
    stack.send(*ids("a", "p", "b"))
    assert stack.deliver().outcomes == ["unknown", "held", "held"]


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


def test_the_records_of_one_message_keep_their_order_too(consume):
    stack = consume(failing({"p": lambda _: Poison("no")}), fifo=True)
    records = [{"eventSource": "aws:s3", "id": name} for name in "apb"]
    stack.send({"Records": records}, *ids("c"))
    assert stack.deliver().outcomes == ["poison", "committed"]
    assert log(stack) == "ac"


def test_a_follower_says_whom_it_waits_for(consume):
    stack = consume(failing({"a": lambda _: Retry()}), fifo=True)
    sent = stack.send(*ids("a", "b"), {"Service": "Amazon S3", "Event": "s3:TestEvent"})
    results = stack.deliver().results
    assert [result.outcome for result in results] == ["failed", "held", "held"]
    assert sent[0] in results[1].reason


def test_a_follower_goes_on_past_a_duplicate_in_the_same_pass(consume):
    stack = consume(append, fifo=True)
    stack.invoke("test", {"Records": [record(stack, "a", 1)]})
    invocation = stack.invoke("test", {"Records": [record(stack, "a", 2), record(stack, "b", 1)]})
    assert invocation.outcomes == ["duplicate", "committed"]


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
