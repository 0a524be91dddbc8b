"""What one message's calls cost in the table."""

import pytest

from benchmarks import model
from onceward import Consumer
from tests.support import ids, requests


def write_units(onceward, calls, messages="a", **options):
    consumer = Consumer("test", **options)

    def mail(number, *, idempotency_key):
        return number

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        for number in range(calls):
            tx.call(f"mail {number}", mail, number)

    stack = onceward(consumer, timeout=900)
    stack.send(*ids(*messages))
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed"] * len(messages)
    sent = (each for each in requests(invocation) if each.service == "dynamodb")
    keys = {"idempotency": ("id",)}
    return sum(model.demand(each.operation, each.params, keys).write_units for each in sent)


def test_a_call_adds_two_units_to_a_receipt_or_three_where_claims_share_a_request(onceward):
    assert write_units(onceward, 1) == 2 + 2
    assert write_units(onceward, 1, "abcdef", concurrency=6) <= 6 * (2 + 3)


@pytest.mark.slow
def test_write_units_grow_in_proportion(onceward):
    few, many = write_units(onceward, 40), write_units(onceward, 240)
    assert 3 * 240 <= many <= 6.1 * few
