"""An amount is an argument of a call, however it gets to the function."""

import functools
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest

from onceward import ConditionFailed, Consumer, NotMade, Table
from tests.support import ids, items, outside, value

charged = {}


@pytest.fixture(autouse=True)
def _no_charges():
    charged.clear()


def charge(cents, *, idempotency_key):
    charged[idempotency_key] = int(cents)
    return idempotency_key


class Basket:
    def __init__(self, cents):
        self.cents = cents

    def pay(self, *args, idempotency_key):
        return charge(*args or [self.cents], idempotency_key=idempotency_key)

    __call__ = pay


@dataclass(frozen=True)
class Price:
    cents: int


def over(holder, read=lambda it: it):
    def nested(*, idempotency_key):
        return charge(read(holder), idempotency_key=idempotency_key)

    return nested


def by_default(cents):
    return lambda idempotency_key, cents=cents: charge(cents, idempotency_key=idempotency_key)


def pay_for(basket, *, idempotency_key):
    return basket.pay(idempotency_key=idempotency_key)


DATA = {
    "partial": lambda item: partial(charge, item["cents"]),
    "partial, float": lambda item: partial(charge, float(item["cents"])),
    "partial, keyword": lambda item: partial(charge, cents=str(item["cents"])),
    "nested function": lambda item: over(int(item["cents"])),
    "tuple": lambda item: over(("EUR", float(item["cents"])), lambda it: it[1]),
    "frozen dataclass": lambda item: over(Price(int(item["cents"])), lambda it: it.cents),
    "function in a function": lambda item: over(over(item["cents"]), lambda _: item["cents"]),
    "default": lambda item: by_default(item["cents"]),
}
HIDDEN = {
    "item": lambda item: over(item, lambda it: it["cents"]),
    "list": lambda item: over([item["cents"]], sum),
    "method": lambda item: Basket(item["cents"]).pay,
    "callable": lambda item: Basket(item["cents"]),
    "partial, object": lambda item: partial(pay_for, Basket(item["cents"])),
}


@pytest.fixture
def pay(onceward):
    """Returns the keys that were charged, given a change to the price's item before the commit."""

    def run(handler, **change):
        consumer, keys = Consumer("test"), []

        @consumer.undo("charge")
        def refund(key, *, idempotency_key):
            keys.append(key)
            del charged[key]

        consumer.handler(key="id")(handler)
        stack = onceward(consumer, items)
        stack.seed(items, {"pk": "price", "cents": 100})
        outside(stack, lambda: stack.seed(items, {"pk": "price", "cents": 100} | change))
        stack.send(*ids("order"))
        assert [each.outcomes for each in stack.drain()] == [["committed"]]
        assert list(charged.values()) == [value(stack, "order", "paid")]
        return [*keys, *charged]

    return run


def paying(bind):
    def handler(message: dict, tx):
        item = tx.get(items["price"])
        item.get("note")
        tx.call("charge", bind(item))
        tx.put(items["order"], {"paid": item["cents"]})

    return handler


@pytest.mark.parametrize("form", DATA | HIDDEN)
def test_a_changed_amount_is_undone_and_charged_again(pay, form):
    assert len(pay(paying((DATA | HIDDEN)[form]), cents=200)) == 2


@pytest.mark.parametrize("form", sorted(DATA.keys() - {"function in a function"}))
def test_a_read_that_changes_no_bound_data_costs_no_second_charge(pay, form):
    assert len(pay(paying(DATA[form]), note="new")) == 1


client, clients = Basket(0), SimpleNamespace(payments=Basket(0))


def traced(function):
    state = []

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        state.append(None)
        return function(*args, **kwargs)

    return wrapper


@traced
def decorated(cents, *, idempotency_key):
    return charge(cents, idempotency_key=idempotency_key)


@pytest.mark.parametrize("which", range(4))
def test_nor_does_it_with_a_client_from_the_module(pay, which):
    def handler(message: dict, tx):
        item = tx.get(items["price"])
        item.get("note")
        function = (client.pay, clients.payments.pay, partial(Basket.pay, client), decorated)[which]
        tx.call("charge", function, item["cents"])
        tx.put(items["order"], {"paid": item["cents"]})

    assert len(pay(handler, note="new")) == 1


def test_a_decline_counts_as_a_read(pay):
    def handler(message: dict, tx):
        lines = [5]
        try:
            tx.add(items["price"], "cents", -100, floor=0)
            lines.append(100)
        except ConditionFailed:
            pass
        tx.call("charge", Basket(sum(lines)).pay)
        tx.put(items["order"], {"paid": sum(lines)})

    assert len(pay(handler, cents=0)) == 2


def test_so_does_the_result_of_a_call_that_was_made_again(onceward):
    consumer, shipped = Consumer("test"), {}
    consumer.undo("charge")(lambda key, idempotency_key: charged.pop(key))
    consumer.undo("ship")(lambda key, idempotency_key: shipped.pop(key))

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        paid = Basket(tx.call("charge", charge, tx.message.receive_count))

        def ship(*, idempotency_key):
            shipped[idempotency_key] = paid.cents
            return idempotency_key

        tx.call("ship", ship)
        assert tx.message.receive_count > 1

    stack = onceward(consumer)
    stack.send(*ids("a"))
    stack.drain()
    assert list(shipped.values()) == list(charged)


def twice(onceward, steps, *tables):
    """The handler fails after its first receive's charge. Returns the stack at that point."""
    consumer = Consumer("test")
    consumer.undo("charge")(lambda key, idempotency_key: charged.pop(key))

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        tx.call("charge", steps(tx, tx.message.receive_count))
        assert tx.message.receive_count > 1

    stack = onceward(consumer, *tables)
    stack.send(*ids("a"))
    stack.deliver()
    return stack


def test_a_dict_of_headers_may_differ_while_the_reads_do_not(onceward):
    twice(onceward, lambda tx, n: over({"token": n}, lambda it: it["token"])).drain()
    assert list(charged.values()) == [1]


class Coupons:
    def __init__(self, is_up):
        self.is_up = is_up

    def find(self, *, idempotency_key):
        if not self.is_up:
            raise NotMade
        return 20


def test_an_earlier_call_that_works_this_time_counts_as_a_read(onceward):
    def steps(tx, receive):
        try:
            return Basket(100 - tx.call("discount", Coupons(receive > 1).find)).pay
        except NotMade:
            return Basket(100).pay

    twice(onceward, steps).drain()
    assert list(charged.values()) == [80]


def test_so_does_a_query_of_a_read_only_table(onceward):
    prices = Table("prices", key="pk", sort_key="sk", queried=True, read_only=True)
    writable = Table("prices", key="pk", sort_key="sk", queried=True)
    stack = twice(onceward, lambda tx, _: Basket(len(tx.query(prices, "p"))).pay, prices)
    other = Consumer("other")

    @other.handler(key="id")
    def add_a_price(message: dict, tx):
        tx.put(writable["p", "1"], {})

    other.process({"id": "b"})
    stack.drain()
    assert list(charged.values()) == [1]
