"""Calls to the world outside."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pytest
from pydantic import BaseModel

from onceward import Retry
from tests.scenarios.stores import store
from tests.support import count, ids, value


class Status(Enum):
    OK = "ok"


class Charge(BaseModel):
    at: datetime
    status: Status


@dataclass
class Refund:
    cents: Decimal


@pytest.mark.parametrize(
    "result",
    [
        0,
        None,
        "",
        1.5,
        datetime(2027, 1, 1, 12, tzinfo=UTC),
        {"a": [(1, Decimal("1.50")), {2}], 3: b"\xff", "dict": {"tuple": []}},
        [date(2027, 1, 1), UUID(int=1), timedelta(microseconds=-3)],
        Charge(at=datetime(2027, 1, 1), status="ok"),
        Refund(Decimal("0.10")),
    ],
    ids=repr,
)
def test_called_once_with_the_same_value_back(consume, result):
    calls, seen = [], []

    def remote(idempotency_key) -> Charge | Refund:
        calls.append(idempotency_key)
        return result

    def handler(message: dict, tx):
        seen.append(repr(tx.call("remote", remote)))
        if tx.message.receive_count == 1:
            raise Retry(after=timedelta(hours=5))

    stack = consume(handler)
    stack.send(*ids("a"))
    stack.drain()
    assert (len(calls), seen) == (1, [repr(result)] * 2)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def remote(calls):
    return lambda *args, idempotency_key: calls.append((*args, idempotency_key))


def test_keys_differ_by_message_and_name_and_outlast_a_failure(consume, calls):
    def flaky(idempotency_key):
        calls.append(idempotency_key)
        if calls.count(idempotency_key) == 1:
            raise ConnectionError

    def handler(message: dict, tx):
        tx.call("charge", flaky)
        tx.call("mail", flaky)

    stack = consume(handler)
    stack.send(*ids("a", "b"))
    stack.drain()
    assert (len(calls), len(set(calls))) == (8, 4)


def test_a_message_with_a_receipt_makes_no_call(consume, calls, remote):
    def handler(message: dict, tx):
        if store.get(tx, "total"):
            tx.call("new", remote)
        count(message, tx)

    stack = consume(handler)
    for _ in range(2):
        stack.send(*ids("a"))
        stack.drain()
    assert (calls, value(stack)) == ([], 1)


@pytest.mark.parametrize(
    ("steps", "made", "reason"),
    [
        (lambda tx, f: [tx.call("x", f) for _ in "12"], 1, "used twice"),
        (lambda tx, f: (tx.call("x", f, tx.message.receive_count), 1 / 0), 1, "other arguments"),
        (lambda tx, f: tx.call("x", lambda: f()), 0, "idempotency_key="),
        (lambda tx, f: tx.call("x", f, object()), 0, "functools.partial"),
        (lambda tx, f: tx.call("x", lambda **k: f(**k) or object()), 1, "cannot be kept"),
        (lambda tx, f: tx.call("x", lambda **k: f(**k) or "x" * 400_000), 1, "larger than"),
    ],
)
def test_a_mistake_is_named_and_never_calls_under_another_key(
    consume, calls, remote, steps, made, reason
):
    def handler(message: dict, tx):
        steps(tx, remote)

    stack = consume(handler)
    stack.send(*ids("a"))
    stack.drain(dead_letters=1)
    assert reason in stack.dead_letters()[0].reason
    assert len(set(calls)) == made


def test_a_calling_handler_runs_once_and_finds_a_twins_receipt_first(consume, calls, remote):
    runs = []

    def handler(message: dict, tx):
        runs.append(message["id"])
        tx.call("charge", remote)
        store.get(tx, message["id"])

    stack = consume(handler)
    stack.send(*ids("a", "b"))
    stack.drain()
    assert runs == list("ab")
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, len(calls)) == (["duplicate"], 2)
