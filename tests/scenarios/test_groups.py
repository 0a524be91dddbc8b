"""Order within a FIFO group, and what becomes of followers."""

import pytest

from onceward import Poison, Retry
from tests.scenarios.stores import store
from tests.support import (
    append,
    count,
    delays,
    ids,
    record,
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


@pytest.mark.thorough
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


@pytest.mark.thorough
def test_a_failure_waits_for_its_predecessor_to_commit(consume):
    stack = consume(failing({"p": lambda _: Poison("no")}), fifo=True)
    stack.inject(store.NO_ANSWER, store.COMMIT, times=None)
    stack.send(*ids("a", "p", "b"))
    assert stack.deliver().outcomes == ["unknown", "held", "held"]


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


@pytest.mark.thorough
def test_a_follower_goes_on_past_a_duplicate_in_the_same_pass(consume):
    stack = consume(append, fifo=True)
    stack.invoke("test", {"Records": [record(stack, "a", 1)]})
    invocation = stack.invoke("test", {"Records": [record(stack, "a", 2), record(stack, "b", 1)]})
    assert invocation.outcomes == ["duplicate", "committed"]
