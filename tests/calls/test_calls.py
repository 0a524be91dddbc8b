"""Rule 9: calls to the world outside."""

import pytest

from onceward import ConditionFailed
from tests.scenarios import test_making_calls as scenarios
from tests.support import count, ids, items, receipts, value

calls = scenarios.calls
remote = scenarios.remote


def test_earlier_mates_have_committed_first(consume, calls):
    def handler(message: dict, tx):
        if message["id"] == "caller":
            tx.call("look", lambda idempotency_key: calls.append(value(stack)))
        count(message, tx)

    stack = consume(handler)
    stack.inject("conflict", "TransactWriteItems")
    stack.send(*ids("a", "b", "caller"))
    stack.drain()
    assert calls == [2]


def test_a_calls_record_lasts_as_long_as_a_receipt(consume, remote):
    def handler(message: dict, tx):
        tx.call("charge", remote)

    stack = consume(handler)
    stack.send(*ids("a"))
    stack.drain()
    receipt, call = receipts(stack)
    assert call["id"].startswith(receipt["id"] + "#call#")
    assert abs(call["expiration"] - receipt["expiration"]) < 60


def test_a_fault_of_ours_cannot_pass_for_a_failed_call(consume, remote):
    def handler(message: dict, tx):
        try:
            tx.call("charge", remote)
        except Exception:
            tx.put(items["declined"], {})

    stack = consume(handler)
    stack.inject("server error", "UpdateItem", times=4)
    stack.send(*ids("a"))
    stack.drain()
    assert stack.items(items) == []


@pytest.mark.parametrize("reader", [None, "a"])
def test_staged_conditions_are_checked_before_a_call(consume, calls, remote, reader):
    def handler(message: dict, tx):
        if message["id"] == reader:
            tx.get(items["other"])  # b reaches its call a pass earlier, and must not get ahead
        try:
            tx.add(items["stock"], "n", -1, floor=0)
        except ConditionFailed:
            return
        tx.call("charge", remote, message["id"])

    stack = consume(handler)
    stack.seed(items, {"pk": "stock", "n": 1})
    stack.send(*ids("a", "b"))
    stack.drain()
    assert [call[0] for call in calls] == ["a"]


def test_a_throttled_mate_does_not_keep_a_call_waiting(consume, remote):
    def handler(message: dict, tx):
        if message["id"] == "caller":
            tx.call("charge", remote)
        count({"to": message["id"]}, tx)

    stack = consume(handler)
    stack.inject("throttled", times=None, when=lambda request: "'hot'" in str(request.params))
    stack.send(*ids("hot", "caller"))
    assert stack.deliver().outcomes == ["failed", "committed"]


def test_but_a_mate_is_not_given_up_after_a_few_conflicts(consume, remote):
    def handler(message: dict, tx):
        tx.call("charge", remote)

    stack = consume(handler, fifo=True)
    stack.inject("conflict", "TransactWriteItems", times=12)
    stack.send(*ids("a", "b"))
    assert stack.deliver().outcomes == ["committed"] * 2
