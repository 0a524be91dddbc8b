"""A call is in doubt from its start until its result is stored, or it says NotMade."""

import contextlib
from functools import partial

import pytest

from onceward import Consumer, NotMade, Pause, Retry, SetupError
from tests.calls.provider import Charge
from tests.scenarios import test_doubts as scenarios
from tests.scenarios.test_doubts import HOUR, sell_out
from tests.support import ids, items, value

shop = scenarios.shop


def test_not_made_does_not_clear_the_doubt_about_an_earlier_try(shop, provider):
    provider.errors = [NotMade(), TimeoutError()]
    stack = shop()
    for _ in range(2):
        stack.deliver()
        stack.clock.advance(HOUR)
    sell_out(stack)
    stack.drain(dead_letters=1)
    assert provider.requests == 2
    assert "may have been made" in stack.dead_letters()[0].reason


def test_a_run_commits_past_a_call_that_was_not_made(shop, provider):
    provider.errors = [NotMade()]
    assert shop(catch=True).deliver().outcomes == ["committed"]


@pytest.mark.parametrize("error", [ConnectionResetError, Retry, partial(Pause, after=0)])
def test_it_runs_once_more_before_a_batch_mate_takes_its_unit(shop, provider, error):
    provider.errors = [error()]
    stack = shop()
    stack.send(*ids("mate"))
    assert stack.deliver().outcomes == ["committed"] * 2
    assert (provider.kept, provider.requests) == ([50], 2)


def test_but_only_once(shop, provider):
    provider.errors = [ConnectionResetError(), ConnectionResetError()]
    stack = shop(repeatable=True)
    stack.send(*ids("mate"))
    assert sorted(stack.deliver().outcomes) == ["committed", "failed"]
    stack.drain()
    assert (len(provider.charges), provider.kept) == (2, [50])


def test_and_not_if_nobody_waits(shop, provider):
    provider.errors = [ConnectionResetError() for _ in range(9)]
    stack = shop()
    stack.seed(items, {"pk": "stock", "n": 9})
    stack.send(*ids("mate"))
    assert (stack.deliver().outcomes, provider.requests) == (["failed"] * 2, 2)


def test_copies_of_messages_in_doubt_do_not_wait_for_each_other(shop, provider):
    provider.errors = [ConnectionResetError(), ConnectionResetError()]
    stack = shop()
    stack.seed(items, {"pk": "stock", "n": 9})
    stack.send(*ids("mate", "order", "mate"))
    assert "deferred" not in stack.deliver().outcomes
    stack.drain()
    assert (provider.kept, value(stack, "stock")) == ([50, 50], 7)


def test_nor_is_an_undo(onceward, provider):
    consumer, refunds = Consumer("test"), []

    @consumer.undo("charge")
    def refund(charge, *, idempotency_key):
        refunds.append(idempotency_key)
        raise TimeoutError

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        with contextlib.suppress(KeyError), tx.savepoint():
            tx.call("charge", provider.charge, 5)
            raise KeyError

    stack = onceward(consumer)
    stack.send(*ids("a"))
    stack.deliver()
    stack.clock.advance(24 * HOUR)
    stack.drain(dead_letters=1)
    assert (len(refunds), provider.requests) == (1, 1)
    assert "the undo of 'charge') has been in doubt" in stack.dead_letters()[0].reason


def test_a_result_that_could_not_be_stored_is_asked_for_again(shop, provider):
    fixed = []

    def charge(cents, *, idempotency_key):
        made = provider.charge(cents, idempotency_key=idempotency_key)
        return made.key if fixed else object()

    stack = shop(charge=charge)
    stack.drain(dead_letters=1)
    assert "cannot be kept" in stack.dead_letters()[0].reason
    fixed.append(True)
    stack.redrive()
    stack.drain()
    assert (provider.kept, value(stack, "order", "status")) == ([50], "paid")


def test_stored_arguments_come_back_with_their_types(onceward):
    consumer, tries, undone = Consumer("test"), [], []

    def book(order: Charge, *extras, when: Charge, idempotency_key):
        tries.append((order, extras, when, idempotency_key))
        if len(tries) == 1:
            raise TimeoutError
        return "booking"

    consumer.undo("book", call=book)(lambda result, idempotency_key: undone.append(result))

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        if tx.message.receive_count == 1:
            tx.call("book", book, Charge(cents=1, key="a"), (b"x",), when=Charge(cents=2, key="b"))

    stack = onceward(consumer)
    stack.send(*ids("a"))
    stack.drain()
    assert (len(tries), tries[0], undone) == (2, tries[1], ["booking"])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda tx, charge: tx.call("charge", partial(charge, 5)), "that very function"),
        (lambda tx, charge: tx.call("charge", lambda **k: charge(5, **k)), "that very function"),
        (lambda tx, charge: tx.call("charge", charge, Charge(cents=1, key="")), "cannot be kept"),
    ],
)
def test_a_call_that_could_not_be_repeated_is_refused_before_it_is_made(
    onceward, provider, call, reason
):
    consumer = Consumer("test")
    consumer.undo("charge", call=provider.charge)(provider.refund)

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        call(tx, provider.charge)

    stack = onceward(consumer)
    stack.send(*ids("a"))
    assert (reason in stack.deliver().results[0].reason, provider.requests) == (True, 0)


def test_mistakes_show_at_import(onceward):
    with pytest.raises(SetupError, match="not_made= takes exception types"):
        Consumer("test", not_made=[429])
    with pytest.raises(SetupError, match="call= takes the function"):
        Consumer("test").undo("charge", call="charge")(lambda result, idempotency_key: None)


def test_keeping_is_not_advised_where_it_would_send_other_arguments_under_one_key(
    consume, provider
):
    def handler(message: dict, tx):
        tx.call("charge", provider.charge, tx.message.receive_count)

    provider.errors = [TimeoutError()]
    stack = consume(handler)
    stack.send(*ids("a"))
    stack.drain(dead_letters=1)
    reason = stack.dead_letters()[0].reason
    assert ("`undone`" in reason, "`kept`" in reason, provider.requests) == (True, False, 1)
