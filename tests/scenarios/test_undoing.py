"""A call that was made belongs to the run that commits, or is undone, or is reported."""

import contextlib
from contextlib import nullcontext
from datetime import datetime

import pytest

from onceward import Discard, Retry
from tests.scenarios.stores import store
from tests.support import ids, value


def test_a_call_that_raised_can_be_tried_again_under_its_name(consume, provider):
    def handler(message: dict, tx):
        for _ in range(3):
            with contextlib.suppress(Exception):
                store.put(tx, "a", {"cents": tx.call("charge", provider.charge, 5).cents})
                break

    provider.errors = [ValueError(), TimeoutError()]
    stack = consume(handler)
    stack.send(*ids("a"))
    assert stack.deliver().outcomes == ["committed"]
    assert (value(stack, "a", "cents"), provider.kept, provider.requests) == (5, [5], 3)


def test_calls_are_undone_latest_first(onceward):
    consumer, undone = store.consumer("test"), []
    for name in "abc":
        consumer.undo(name)(lambda result, idempotency_key: undone.append(result))

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        if tx.message.receive_count == 1:
            for name in "bca":
                tx.call(name, lambda name, idempotency_key: name, name)
            raise Retry

    stack = onceward(consumer)
    stack.send(*ids("a"))
    stack.drain()
    assert undone == list("acb")


def test_a_name_built_from_the_message_stays_out_of_the_reason(consume):
    def mail(*, idempotency_key): ...

    def handler(message: dict, tx):
        if tx.message.receive_count == 1:
            tx.call(f"mail {message['id']}", mail)
            raise Retry

    stack = consume(handler)
    stack.send(*ids("secret"))
    output = "".join(each.output for each in stack.drain(dead_letters=1))
    assert "tx.call(*, mail) was made" in stack.dead_letters()[0].reason
    assert "secret" not in output


def test_time_and_ids_are_the_same_in_every_run_even_after_a_redrive(consume):
    seen, stuck = set(), [True]

    def handler(message: dict, tx):
        stable = tx.time, tx.uuid(), tx.uuid(), tx.uuid("order")
        tx.call("charge", lambda *_, idempotency_key: seen.add((message["id"], *stable)), *stable)
        if stuck:
            raise Retry
        seen.add((message["id"], *stable))

    stack = consume(handler)
    stack.send(*ids("a", "b"))
    stack.drain(dead_letters=2)
    stuck.clear()
    stack.redrive()
    stack.drain()
    assert len(seen) == 2 and len({each for run in seen for each in run[2:]}) == 6
    assert all(isinstance(run[1], datetime) and run[1].tzinfo for run in seen)


@pytest.mark.parametrize("error", [KeyError, Discard])
@pytest.mark.parametrize(("which", "kept"), [("charge", [1]), ("fee", [])])
def test_a_call_that_the_handler_has_undone_itself_is_not_undone_again(
    onceward, provider, error, which, kept
):
    consumer = store.consumer("test")
    consumer.undo("charge")(provider.refund)

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        made = {"fee": tx.call("fee", provider.charge, 1)}
        with contextlib.suppress(KeyError), tx.savepoint() if error is KeyError else nullcontext():
            made["charge"] = tx.call("charge", provider.charge, 5)
            if error is KeyError:
                raise KeyError
        tx.call("refund", provider.refund, made[which])
        if error is Discard:
            raise Discard("no")

    stack = onceward(consumer)
    stack.send(*ids("a"))
    stack.drain()
    assert provider.kept == kept
