"""Several handlers in flight, plain and async, under the same rules."""

import itertools
import threading
from collections import Counter

import pytest

from onceward import ConditionFailed, Consumer, SetupError, Table
from tests.scenarios.test_handlers_at_once import MANY, Remote
from tests.support import (
    append,
    commit_of,
    ids,
    items,
    operations,
    pass_time,
    value,
)


def test_callers_run_once_and_share_their_requests(consume, punctual):
    remote, runs = Remote(together=10), Counter()

    def handler(message: dict, tx):
        runs[message["id"]] += 1
        tx.get(items[f"customer {message['id']}"])
        tx.add(items["total"], "n", 1)
        tx.call("charge", remote, message["id"])

    stack = consume(handler, options=MANY)
    stack.seed(items, {"pk": "total", "n": 0})
    stack.send(*ids(*range(10)))
    (invocation,) = stack.drain()
    assert (value(stack), set(runs.values())) == (10, {1})
    assert len(operations(invocation)) < 10


def reserve_then_call(tx, call):
    try:
        tx.add(items["stock"], "n", -1, floor=0)
    except ConditionFailed:
        return
    call()


def read_call_write(tx, call):
    if (left := tx.get(items["stock"])["n"]) > 0:
        call()
        tx.update(items["stock"], {"n": left - 1})


def take_a_token(tx, call):
    for name in ("token 1", "token 2"):
        if tx.get(items[name]):
            call()
            return tx.delete(items[name])
    return None


@pytest.mark.parametrize("buy", [reserve_then_call, read_call_write, take_a_token])
def test_of_those_that_compete_for_the_last_units_only_the_winners_call(consume, buy):
    calls, arrivals, all_decided = [], itertools.count(), threading.Barrier(8, timeout=10)

    def charge(tx):
        if next(arrivals) < 8:  # each has seen units left before any makes its call
            all_decided.wait()
        tx.call("charge", lambda idempotency_key: calls.append(idempotency_key))

    def handler(message: dict, tx):
        buy(tx, lambda: charge(tx))

    stack = consume(handler, options=MANY)
    stack.seed(items, {"pk": "stock", "n": 2}, {"pk": "token 1"}, {"pk": "token 2"})
    stack.send(*ids(*range(8)))
    assert (stack.deliver().outcomes, len(calls)) == (["committed"] * 8, 2)


def test_debits_call_together_while_there_is_room_for_all(consume):
    remote = Remote(together=5)

    def handler(message: dict, tx):
        reserve_then_call(tx, lambda: tx.call("charge", remote, message["id"]))

    stack = consume(handler, options=MANY)
    stack.seed(items, {"pk": "stock", "n": 5})
    stack.send(*ids(*range(5)))
    assert (stack.deliver().outcomes, value(stack, "stock")) == (["committed"] * 5, 0)


def test_readers_of_a_read_only_table_call_together_and_cannot_write_it(consume):
    remote, prices = Remote(together=3), Table("items", key="pk", read_only=True)

    def handler(message: dict, tx):
        tx.call("charge", remote, tx.get(prices["price"])["n"])
        if message["id"] == "writer":
            tx.delete(prices["price"])

    stack = consume(handler, options=MANY)
    stack.seed(items, {"pk": "price", "n": 5})
    stack.send(*ids("a", "b", "writer"))
    assert stack.deliver().outcomes == ["committed", "committed", "failed"]


def test_a_message_that_makes_no_call_cannot_take_what_a_caller_has_reserved(consume):
    """The witness gets the thief's place, so the thief has had its chance when that commits."""
    calling = threading.Event()

    def charge(*, idempotency_key):
        calling.set()
        assert witnessed.wait(10)

    def handler(message: dict, tx):
        if message["id"] == "caller":
            reserve_then_call(tx, lambda: tx.call("charge", charge))
        elif message["id"] == "thief":
            assert calling.wait(10)
            reserve_then_call(tx, lambda: tx.put(items["stolen"], {}))
        else:
            tx.put(items["witness"], {})

    stack = consume(handler, options={"concurrency": 2})
    witnessed = commit_of(stack, "witness")
    stack.seed(items, {"pk": "stock", "n": 1})
    stack.send(*ids("thief", "caller", "witness"))
    assert (stack.deliver().outcomes, stack.item(items, "stolen")) == (["committed"] * 3, None)


def test_two_callers_that_wait_for_each_other_do_not_wait_for_ever(consume):
    remote = Remote(together=2)

    def handler(message: dict, tx):
        tx.get(items[message["id"][0]])
        tx.call("first", remote, 1)
        tx.get(items[message["id"][1]])
        tx.call("second", lambda idempotency_key: None)

    stack = consume(handler, options=MANY)
    stack.send(*ids("xy", "yx"))
    assert stack.deliver().outcomes == ["committed"] * 2


def test_read_modify_write_equals_one_at_a_time_without_endless_reruns(consume):
    runs = []

    def handler(message: dict, tx):
        runs.append(1)
        append(message, tx)

    stack = consume(handler, options={"concurrency": 30}, batch_size=30)
    stack.send(*ids(*range(30)))
    assert len(stack.drain()) == 1
    assert (sorted(value(stack, "log", "ids")), len(runs) <= 90) == (list(range(30)), True)


def test_a_slow_reader_is_not_run_twice_even_one_at_a_time(consume):
    runs = []

    def handler(message: dict, tx):
        runs.append(message["id"])
        tx.get(items[message["id"]])
        pass_time(2)

    stack = consume(handler)
    stack.send(*ids(*"abc"))
    stack.drain()
    assert runs == list("abc")


@pytest.mark.parametrize(
    "options", [{"concurrency": n} for n in (0, 501, "4", True)] + [{"calls_per_second": 0}]
)
def test_a_bad_setting_is_named(onceward, options):
    with pytest.raises(SetupError, match=next(iter(options))):
        Consumer("test", **options)
