"""A call that was made belongs to the run that commits, or is undone, or is reported."""

import contextlib

import pytest

from onceward import ConditionFailed, Consumer, Discard, SetupError
from onceward.local import faults
from onceward.local.faults import Killed
from tests.calls.provider import Charge
from tests.support import ids, items, operations, outside, receipts, value


@pytest.fixture(params=[1, 4])
def shop(request, onceward, provider):
    def start(undo=None, give_up=None):
        consumer = Consumer("test", concurrency=request.param)
        if undo:
            consumer.undo("charge")(undo)

        @consumer.handler(key="id")
        def buy(message: dict, tx):
            try:
                tx.add(items["stock"], "n", -1, floor=0)
            except ConditionFailed:
                if give_up:
                    raise give_up from None
                tx.put(items[message["id"]], {"status": "sold out"})
                return
            charge = tx.call("charge", provider.charge, tx.get(items["stock"])["price"])
            tx.put(items[message["id"]], {"status": "paid", "cents": charge.cents})

        stack = onceward(consumer, items, max_receives=5)
        restock(stack, 1)
        stack.send(*ids("order"))
        return stack

    return start


def restock(stack, n, price=50):
    stack.seed(items, {"pk": "stock", "n": n, "price": price})


def between(stack, when, change):
    """Make the change after the charge: before its commit, or before a later receive."""
    if when == "same receive":
        return outside(stack, change)
    stack.inject("killed before", "TransactWriteItems")
    assert stack.deliver().killed
    change()
    return None


WHEN = pytest.mark.parametrize("when", ["same receive", "later receive"])


@WHEN
@pytest.mark.parametrize("give_up", [None, Discard("sold out")])
@pytest.mark.parametrize(
    ("change", "problem"), [((0, 50), "does not make it"), ((1, 60), "other arguments")]
)
def test_with_no_undo_the_message_fails_and_names_the_call(
    shop, provider, when, change, problem, give_up
):
    stack = shop(give_up=give_up)
    between(stack, when, lambda: restock(stack, *change))
    stack.drain(dead_letters=1)
    stack.redrive()
    stack.drain(dead_letters=1)
    reason = stack.dead_letters()[0].reason
    assert "tx.call('charge') was made" in reason and problem in reason
    assert (provider.kept, stack.item(items, "order")) == ([50], None)
    restock(stack, 1)
    stack.redrive()
    stack.drain()
    assert (provider.requests, value(stack, "order", "status")) == (1, "paid")


@WHEN
@pytest.mark.parametrize(
    ("change", "status", "kept"), [((0, 50), "sold out", []), ((1, 60), "paid", [60])]
)
def test_with_an_undo_the_message_goes_on(shop, provider, when, change, status, kept):
    stack = shop(provider.refund)
    between(stack, when, lambda: restock(stack, *change))
    stack.drain()
    assert (value(stack, "order", "status"), provider.kept) == (status, kept)
    assert not provider.refunds.keys() & provider.charges.keys()


def test_a_call_whose_undo_has_begun_is_never_used_again(shop, provider):
    def refund(charge: Charge, *, idempotency_key):
        first = not provider.refunds
        provider.refund(charge, idempotency_key=idempotency_key)
        if first:
            restock(stack, 1)
            raise Killed

    stack = shop(refund)
    outside(stack, lambda: restock(stack, 0))
    stack.drain()
    assert (value(stack, "order", "status"), provider.kept) == ("paid", [50])
    assert (len(provider.charges), len(provider.refunds)) == (2, 1)


def test_an_undo_that_raises_fails_the_message_and_is_tried_again(shop, provider):
    errors = [ConnectionError()]

    def refund(charge: Charge, *, idempotency_key):
        if errors:
            raise errors.pop()
        provider.refund(charge, idempotency_key=idempotency_key)

    stack = shop(refund)
    outside(stack, lambda: restock(stack, 0))
    assert [each.outcomes for each in stack.drain()] == [["failed"], ["committed"]]
    assert provider.kept == []


def test_a_dead_letter_is_not_undone(shop, provider):
    stack = shop(provider.refund, give_up=KeyError())
    outside(stack, lambda: restock(stack, 0))
    stack.drain(dead_letters=1)
    assert provider.kept == [50]


@pytest.mark.parametrize("nth", [1, 2])
@pytest.mark.parametrize("fault", ["reply lost", "server error after", "conflict"])
def test_a_fault_in_a_claim_costs_no_receive(shop, provider, fault, nth):
    stack = shop()
    stack.inject(fault, "PutItem", nth=nth, when=lambda request: "test#" in str(request.params))
    assert (stack.deliver().outcomes, provider.requests) == (["committed"], 1)


def test_a_twin_that_commits_during_the_claim_prevents_the_call(shop, provider):
    def twin(request, send):
        done = {"status": "COMPLETED", "expiration": 2**40}
        stack.seed("idempotency", {"id": request.params["Item"]["id"]["S"], **done})
        return send()

    stack = shop()
    stack.inject(twin, "PutItem", when=lambda request: "calls" in request.params["Item"])
    assert (stack.deliver().outcomes, provider.requests) == (["duplicate"], 0)
    assert len(receipts(stack)) == 1


def test_a_message_that_makes_no_call_pays_no_request(consume):
    def handler(message: dict, tx):
        tx.put(items[str(tx.uuid())], {"at": tx.time})

    stack = consume(handler)
    stack.send(*ids("a"))
    assert operations(stack.deliver()) == ["TransactWriteItems"]


def test_mistakes_in_an_undo_show_at_import(onceward):
    consumer = Consumer("test")
    with pytest.raises(SetupError, match="name of a call"):
        consumer.undo(lambda result, idempotency_key: None)
    with pytest.raises(SetupError, match="idempotency_key="):
        consumer.undo("charge")(lambda result: None)
    consumer.undo("charge")(lambda result, idempotency_key: None)
    with pytest.raises(SetupError, match="two undo"):
        consumer.undo("charge")(lambda result, idempotency_key: None)


def test_two_callers_that_must_both_run_again_do_not_give_way_to_each_other(consume, provider):
    def handler(message: dict, tx):
        price = tx.get(items["stock"])["price"]
        if message["id"] != "mate":
            tx.call("charge", provider.charge, price)

    def set_back(request, send):
        if provider.requests < 2:
            return faults.error(request, "InternalServerError", 500)
        restock(stack, 1, price=60)
        return send()

    stack = consume(handler)
    restock(stack, 1)
    stack.inject(set_back, "TransactWriteItems", times=None)
    stack.send(*ids("a", "b", "mate"))
    assert stack.deliver().outcomes[2] == "committed"


@pytest.mark.parametrize(
    "inner", [lambda tx: tx.put(items["a"], {}), lambda tx: tx.call("b", dict)]
)
def test_tx_cannot_be_used_inside_a_calls_function(consume, inner):
    def handler(message: dict, tx):
        tx.call("outer", lambda idempotency_key: inner(tx))

    stack = consume(handler)
    stack.send(*ids("a"))
    assert "inside the function" in stack.deliver().results[0].reason


def test_a_name_cannot_be_tried_again_with_other_arguments(consume, provider):
    def handler(message: dict, tx):
        for cents in (5, 6):
            with contextlib.suppress(Exception):
                tx.call("charge", provider.charge, cents)

    provider.errors = [ValueError()]
    stack = consume(handler)
    stack.send(*ids("a"))
    assert ("other arguments" in stack.deliver().results[0].reason, provider.requests) == (True, 1)
