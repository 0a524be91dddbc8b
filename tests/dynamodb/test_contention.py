"""Who makes way, and who does not, when an item stays busy."""

import itertools

import pytest
from boto3.dynamodb.conditions import Attr

from onceward.local import faults
from tests.support import count, ids, items, pass_time, record, remember


def busy(stack, code, seconds, every=1, times=None):
    """Transactions on the item `hot` are slow, and meet `code`. It may name no item."""
    numbers = itertools.count(1)

    def hook(request, send):
        hot = ["'hot'" in str(action) for action in request.params["TransactItems"]]
        if not any(hot):
            return send()
        pass_time(seconds)
        if next(numbers) % every:
            return send()
        if code.endswith("Exception"):
            return faults.error(request, code)
        return faults.cancelled([code if named else "None" for named in hot])

    stack.inject(hook, "TransactWriteItems", times=times)


def last_receives_then(stack, number, other):
    for name in range(number):
        remember(stack, str(name), 4)
    records = [*(record(stack, str(name), 5) for name in range(number)), other]
    return stack.invoke("test", {"Records": records}).outcomes


def wide(message: dict, tx):
    """No two share a pack."""
    if message["id"] != "other":
        for line in range(50):
            tx.check(items[f"{message['id']}-{line}"], Attr("n").not_exists())
        count({"to": "hot"}, tx)


@pytest.mark.parametrize("receive", [1, 5])
@pytest.mark.parametrize("code", ["TransactionConflict", "ThrottlingError", "ThrottlingException"])
def test_messages_on_a_busy_item_make_way_together(consume, code, receive):
    def handler(message: dict, tx):
        if message["id"] == "other":
            tx.call("charge", lambda idempotency_key: None)
        count({"to": "other" if message["id"] == "other" else "hot"}, tx)

    stack = consume(handler, batch_size=100, timeout=60)
    busy(stack, code, 0.3)
    outcomes = last_receives_then(stack, 60, record(stack, "other", receive))
    assert outcomes == ["failed"] * 60 + ["committed"]


def test_a_lane_that_keeps_moving_is_not_given_up(consume):
    stack = consume(wide, batch_size=100, timeout=150)
    busy(stack, "TransactionConflict", 1.5, every=4)
    assert last_receives_then(stack, 50, record(stack, "other", 1)) == ["committed"] * 51


def test_mates_of_a_message_on_a_throttled_item_commit(consume):
    def handler(message: dict, tx):
        if message["id"] == "0":
            count({"to": "hot"}, tx)
        count(message, tx)

    stack = consume(handler, batch_size=100)
    busy(stack, "ThrottlingException", 0.1)
    outcomes = last_receives_then(stack, 40, record(stack, "other", 1))
    assert outcomes == ["failed"] + ["committed"] * 40


def test_messages_that_were_never_sent_are_deferred_and_not_failed(consume):
    stack = consume(wide, batch_size=100)
    busy(stack, "TransactionConflict", 2, every=2)
    stack.send(*ids(*range(30)))
    assert stack.deliver().outcomes.count("deferred") >= 20


@pytest.mark.parametrize("callers", [1, 2])
def test_with_nobody_waiting_a_busy_item_gets_all_the_time(consume, callers):
    def handler(message: dict, tx):
        if message["id"] < callers:
            tx.call("charge", lambda idempotency_key: None)
        count({"to": "hot" if message["id"] == 1 else "other"}, tx)

    stack = consume(handler, timeout=60)
    busy(stack, "TransactionConflict", 2, times=20)
    stack.send(*ids(0, 1))
    assert stack.deliver().outcomes == ["committed"] * 2
