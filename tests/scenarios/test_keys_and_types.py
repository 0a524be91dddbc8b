"""What makes two messages the same one, and which handler gets each."""

from decimal import Decimal

import pytest
from pydantic import BaseModel

from tests.scenarios.stores import store
from tests.support import count, items, value


class Payment(BaseModel):
    id: int
    amount: Decimal = Decimal(1)


def pay(payment: Payment, tx):
    store.add(tx, "total", payment.amount)


def test_a_message_without_its_key_is_poison(consume):
    stack = consume(count, key="order_id")
    stack.send({"amount": 5}, {"amount": 5})
    stack.drain(dead_letters=2)
    assert all("order_id" in letter.reason for letter in stack.dead_letters())
    assert value(stack) is None


def test_zero_and_false_are_keys(consume):
    stack = consume(count)
    stack.send({"id": 0}, {"id": False}, {"id": "0"})
    stack.drain()
    assert value(stack) == 3


@pytest.mark.parametrize("together", [True, False])
def test_a_reused_key_is_poison(consume, together):
    stack = consume(pay)
    stack.send({"id": 1, "amount": 10})
    if not together:
        stack.drain()
    stack.send({"id": 1, "amount": 99})
    stack.drain(dead_letters=1)
    assert "key reused" in stack.dead_letters()[0].reason
    assert value(stack) == 10


def test_one_body_however_it_is_written(consume):
    stack = consume(pay)
    stack.send(
        '{"id": 1, "amount": 10.5}',
        '{"amount":10.50,"id":1}',
        '{"id": "1", "amount": 1.05e1}',
        '\ufeff{\r\n  "id": 1.0,\r\n  "amount": 10.5\r\n}\r\n',
    )
    assert stack.drain()[0].outcomes == ["committed"] + ["duplicate"] * 3
    assert value(stack) == Decimal("10.5")


def test_numbers_that_a_float_cannot_tell_apart_differ(consume):
    stack = consume(pay)
    stack.send(
        *(f'{{"id": 1, "amount": 0.1000000000000000000000000000000{n}}}' for n in (1, "10", 2))
    )
    assert stack.deliver().outcomes == ["committed", "duplicate", "poison"]


def test_a_fingerprint_can_leave_fields_out(consume):
    stack = consume(pay, fingerprint="amount")
    stack.send(*({"id": 1, "amount": a, "sent": s} for a, s in [(5, "x"), (5, "y"), (6, "x")]))
    assert stack.deliver().outcomes == ["committed", "duplicate", "poison"]


def test_keying_on_the_message_id(consume):
    stack = consume(count, key="message_id()")
    stack.crash_before_ack()
    stack.send({}, {})
    stack.drain()
    assert value(stack) == 2


def test_a_type_chooses_the_handler_and_joins_the_key(onceward):
    consumer = store.consumer("test")
    assert consumer.handler(type="pay", key="id")(pay) is pay
    consumer.handler(type="count", key="id")(count)
    stack = onceward(consumer, items)
    stack.send(*({"type": kind, "id": 1} for kind in ("pay", "count", "secret")), {"id": 1}, "x")
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed"] * 2 + ["poison"] * 3
    assert [result.reason for result in invocation.results[2:]] == [
        "the type (type_field='type') is unknown; the types are: pay, count",
        "the type (type_field='type') is missing; the types are: pay, count",
        "the body is not JSON: Expecting value (line 1, column 1)",
    ]
    assert consumer.receipt_ids('{"type": "pay", "id": "1"}') == [invocation.results[0].key]
