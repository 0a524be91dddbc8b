import threading
from datetime import timedelta

import pytest

from demo.payments import DECLINED_CARD, PaymentServer
from onceward.testing import load

PLACED = {"type": "placed", "order_id": "o1", "quantities": {"cup": 2, "pot": 1}, "cents": 900}
CHECKOUT = PLACED | {"card_token": "tok_visa"}
PAID = {"type": "paid", "order_id": "o1", "payment_id": "p1", "card_token": "tok_visa"}
SHIPPED = {"type": "shipped", "order_id": "o1"}
CANCELLED = {"type": "cancelled", "order_id": "o1"}


@pytest.fixture
def payments():
    with PaymentServer() as server:
        yield server


@pytest.fixture
def stack(onceward, payments):
    return stocked(onceward("template.yaml", env={"PAYMENT_API_URL": payments.url}))


def stocked(stack):
    stack.seed("stock", {"sku": "cup", "available": 5}, {"sku": "pot", "available": 1})
    return stack


def send(stack, *messages, dead_letters=0):
    stack.send(*messages, to="orders", group="o1")
    return stack.drain(dead_letters=dead_letters)


def available(stack):
    return [item["available"] for item in stack.items("stock")]


def charged(payments):
    return [charge.cents for charge in payments.charges.values()]


def state(stack):
    order = stack.item("orders", "o1")
    return order["status"], order.get("charge")


def test_an_order_is_placed_paid_and_shipped(stack, payments):
    send(stack, PLACED, PLACED, PAID, PAID, SHIPPED, SHIPPED)

    assert state(stack) == ("shipped", "ch_1")
    assert available(stack) == [3, 0]
    assert charged(payments) == [900]
    assert len(payments.requests) == 1


def wait(stack, minutes):
    stack.clock.advance(timedelta(minutes=minutes))
    stack.drain()


@pytest.mark.parametrize("order", [PLACED, CHECKOUT | {"card_token": DECLINED_CARD}])
def test_an_order_that_is_unpaid_after_30_minutes_is_cancelled(stack, order):
    send(stack, order, order)
    wait(stack, 29)
    assert (state(stack)[0], available(stack)) == ("placed", [3, 0])
    wait(stack, 1)
    assert (state(stack)[0], available(stack)) == ("cancelled", [5, 1])
    send(stack, CANCELLED)
    assert available(stack) == [5, 1]


@pytest.mark.parametrize(
    ("step", "status", "left"), [(PAID, "paid", [3, 0]), (CANCELLED, "cancelled", [5, 1])]
)
def test_an_order_that_was_settled_in_time_does_not_expire(stack, step, status, left):
    send(stack, PLACED)
    send(stack, step)
    wait(stack, 30)
    assert [each.json["type"] for each in stack.published()] == ["expired"]
    assert (state(stack)[0], available(stack)) == (status, left)


def test_a_payment_that_comes_too_late_is_not_charged(stack, payments):
    send(stack, PLACED)
    wait(stack, 30)
    send(stack, PAID, dead_letters=1)
    assert charged(payments) == []


def test_a_checkout_reserves_and_charges_once(stack, payments):
    send(stack, CHECKOUT, CHECKOUT)

    assert (state(stack), available(stack), charged(payments)) == (("paid", "ch_1"), [3, 0], [900])
    assert "tok_visa" not in str(stack.snapshot())


def test_a_declined_checkout_keeps_its_stock_and_stays_unpaid(stack):
    send(stack, CHECKOUT | {"card_token": DECLINED_CARD})

    assert (state(stack), available(stack)) == (("placed", "declined"), [3, 0])


def test_a_checkout_whose_id_is_taken_charges_nothing(stack, payments):
    stack.seed("orders", {"order_id": "o1", "status": "shipped"})

    send(stack, CHECKOUT, dead_letters=1)

    assert (state(stack), available(stack), payments.requests) == (("shipped", None), [5, 1], [])


def test_of_several_checkouts_for_the_last_unit_only_one_is_charged(stack, payments):
    for name in "abc":
        stack.send(CHECKOUT | {"order_id": name}, to="orders", group=name)
    stack.drain()

    statuses = sorted(order["status"] for order in stack.items("orders"))
    assert (statuses, len(payments.requests)) == (["paid", "rejected", "rejected"], 1)


@pytest.mark.parametrize(("card", "refunds"), [("tok_visa", ["ch_1"]), (DECLINED_CARD, [])])
@pytest.mark.parametrize("limited", [0, 1])
def test_stock_that_goes_during_the_charge_gives_a_refund(stack, payments, card, refunds, limited):
    def sell_the_last_pot(request, send):
        stack.seed("stock", {"sku": "pot", "available": 0})
        payments.limited, payments.retry_after = limited, "0"
        return send()

    stack.inject(sell_the_last_pot, "BatchWriteItem", when=lambda _: payments.requests)
    send(stack, CHECKOUT | {"card_token": card})

    assert (state(stack), available(stack)) == (("rejected", None), [5, 0])
    assert list(payments.refunds) == list(payments.charges) == refunds


@pytest.mark.parametrize("retry_after", ["0", "120", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_rate_limit_pauses_and_loses_nothing(stack, payments, retry_after):
    payments.limited, payments.retry_after = 1, retry_after

    first, *_ = send(stack, CHECKOUT)

    assert first.results[0].error_type == (None if retry_after == "0" else "Pause")
    assert (state(stack), charged(payments)) == (("paid", "ch_1"), [900])
    assert (len(payments.requests), len(set(payments.requests))) == (2, 1)


def test_cancelling_returns_the_stock_once(stack):
    send(stack, PLACED, CANCELLED, CANCELLED)

    assert state(stack) == ("cancelled", None)
    assert available(stack) == [5, 1]


@pytest.mark.parametrize("quantities", [{"cup": 2, "pot": 2}, {"cup": 2, "unheard-of": 1}])
def test_an_order_that_cannot_be_filled_reserves_and_charges_nothing(stack, payments, quantities):
    send(stack, PLACED | {"quantities": quantities}, PAID, SHIPPED)

    assert state(stack) == ("rejected", None)
    assert available(stack) == [5, 1]
    assert payments.requests == []


def test_a_declined_card_is_stored_and_another_can_follow(stack, payments):
    send(stack, PLACED, PAID | {"card_token": DECLINED_CARD})
    assert state(stack) == ("placed", "declined")

    send(stack, PAID | {"payment_id": "p2"})
    assert state(stack) == ("paid", "ch_1")
    assert charged(payments) == [900]


@pytest.mark.parametrize(
    ("messages", "reason", "charges"),
    [
        ([PAID], "never placed", []),
        ([PLACED, SHIPPED], "is placed, not paid", []),
        ([PLACED, CANCELLED, PAID], "is cancelled, not placed", []),
        ([PLACED, PAID, PAID | {"payment_id": "p2"}], "is paid, not placed", [900]),
        ([PLACED, PAID, CANCELLED], "is paid, not placed", [900]),
    ],
)
def test_a_step_out_of_turn_is_a_dead_letter(stack, payments, messages, reason, charges):
    send(stack, *messages, dead_letters=1)

    [letter] = stack.dead_letters()
    assert letter.json == messages[-1]
    assert reason in letter.reason
    assert charged(payments) == charges


def test_an_outage_of_15_minutes_holds_the_order_and_dead_letters_nothing(stack, payments):
    payments.down = True
    end = stack.clock.now() + 15 * 60
    stack.send(PLACED, PAID, SHIPPED, to="orders", group="o1")
    while stack.clock.now() < end:
        stack.deliver("orders")
        stack.clock.advance(5)
    assert state(stack) == ("placed", None)

    payments.down = False
    stack.drain()

    assert state(stack) == ("shipped", "ch_1")
    assert len(payments.requests) > 2
    assert len(set(payments.requests)) == 1


@pytest.mark.parametrize(
    ("fault", "operation", "requests"),
    [
        ("killed before", "PutItem", 1),  # before the claim
        ("killed after", "PutItem", 1),  # claimed, and not yet called
        ("killed before", "BatchWriteItem", 2),  # called, and the result not yet kept
        ("killed after", "BatchWriteItem", 1),
        ("killed before", "TransactWriteItems", 1),
        ("killed after", "TransactWriteItems", 1),
    ],
)
def test_a_kill_around_the_call_gives_one_charge(stack, payments, fault, operation, requests):
    send(stack, PLACED)
    kill = stack.inject(fault, operation, function="orders")

    send(stack, PAID, SHIPPED)

    assert kill.fired
    assert state(stack) == ("shipped", "ch_1")
    assert charged(payments) == [900]
    assert len(payments.requests) == requests


@pytest.mark.slow
def test_a_real_kill_during_the_call_gives_one_charge(onceward, payments):
    parameters = {"PaymentApiUrl": payments.url}
    stack = stocked(onceward("template.yaml", parameters, processes=True))

    def kill_the_first_caller():
        if len(payments.requests) == 1:
            stack.invocations[-1].kill("SIGKILL while it waits for the reply")

    payments.before_reply = kill_the_first_caller
    send(stack, PLACED, PAID, SHIPPED)

    assert state(stack) == ("shipped", "ch_1")
    assert charged(payments) == [900]
    assert len(payments.requests) == 2


def test_a_reply_that_never_comes_times_out_and_gives_one_charge(onceward, payments):
    app = load("functions/orders/app.py", PAYMENT_API_URL=payments.url)
    app.PAYMENT_TIMEOUT_SECONDS = 0.05
    stack = onceward(app, fifo=True)
    stack.seed(app.stock, {"sku": "cup", "available": 5}, {"sku": "pot", "available": 1})
    answer = threading.Event()
    payments.before_reply = answer.wait
    stack.send(PLACED, PAID)

    assert stack.deliver().results[-1].error_type == "TimeoutError"
    answer.set()
    app.PAYMENT_TIMEOUT_SECONDS = 5
    stack.drain()

    assert stack.item(app.orders, "o1")["status"] == "paid"
    assert charged(payments) == [900]


def test_a_message_with_a_receipt_makes_no_call(stack, payments):
    # After a decline the order can still be paid, and with the call's record gone only the
    # receipt stands between the repeat and the payment API.
    declined = PAID | {"card_token": DECLINED_CARD}
    send(stack, PLACED, declined)
    [record] = [item for item in stack.items("idempotency") if "#call#" in item["id"]]
    stack.client("dynamodb").delete_item(
        TableName=stack.physical_id("IdempotencyTable"), Key={"id": {"S": record["id"]}}
    )

    [invocation] = send(stack, declined)

    assert invocation.outcomes == ["duplicate"]
    assert len(payments.requests) == 1


def test_without_a_url_the_order_goes_on_and_says_what_was_skipped(onceward):
    stack = stocked(onceward("template.yaml"))

    invocations = send(stack, PLACED, PAID, SHIPPED)

    assert state(stack) == ("shipped", "skipped")
    assert "PAYMENT_API_URL is not set" in "".join(each.output for each in invocations)
