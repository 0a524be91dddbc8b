"""Rules 7 and 10: when a failed message comes back, and what is said about it."""

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from onceward._sources.sqs import budget
from tests.scenarios.test_backoff import SECRET, raising
from tests.support import count, delays, ids, items


def test_backoff_grows_and_has_a_floor():
    assert [budget.usual(n, 0) for n in range(1, 7)] == [15, 60, 240, 900, 900, 900]
    assert [budget.usual(n, 1) for n in (1, 1000)] == [22, 1350]


def test_delays_have_jitter(consume):
    stack = consume(raising(RuntimeError()), batch_size=30)
    stack.send(*ids(*range(30)))
    found = delays(stack.deliver())
    assert len(found) == 30 and len(set(found)) > 1 and min(found) >= 15


def test_sys_exit_is_an_ordinary_failure(consume):
    stack = consume(raising(SystemExit(0)))
    stack.send(*ids("a"))
    assert stack.deliver().outcomes == ["failed"]


@pytest.mark.parametrize(
    "operation", ["BatchWriteItem", "ChangeMessageVisibilityBatch", "GetQueueAttributes"]
)
def test_best_effort_requests_change_no_outcome(consume, operation):
    stack = consume(count)
    stack.inject("server error", operation, times=None)
    stack.send(*ids("a"), "junk")
    assert stack.drain(dead_letters=1)[0].outcomes == ["committed", "poison"]


class Card(BaseModel):
    model_config = ConfigDict(extra="forbid")
    id: str
    cents: int = Field(default=1, gt=0)
    limits: dict[str, int] = {}
    number: str = ""

    @field_validator("number")
    @classmethod
    def _refuse(cls, number):
        raise ValueError(f"{number} is not a card")


def charge(card: Card, tx):
    tx.add(items[card.id], "n", 1)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"cents": SECRET + "x"}, "cents: Input should be a valid integer"),
        ({"cents": -int(SECRET)}, "cents: Input should be greater than 0"),
        ({"number": SECRET}, "number: value_error"),
        ({SECRET: 1}, "*: Extra inputs are not permitted"),
        ({"limits": {SECRET: "x"}}, "limits.*: Input should be a valid integer"),
        ({"id": SECRET}, "the item does not exist in table *"),
    ],
)
def test_a_reason_names_the_field_and_quotes_nothing(consume, body, reason):
    stack = consume(charge, max_receives=1)
    stack.send({"id": "a", **body})
    (invocation,) = stack.drain(dead_letters=1)
    assert reason in stack.dead_letters()[0].reason
    assert SECRET not in invocation.output + str(stack.items("idempotency"))


def test_an_attribute_is_named_only_if_the_code_names_it(consume):
    def handler(message: dict, tx):
        tx.add(items["a"], message.get("name", "balance"), -1, floor=0, create=True)

    stack = consume(handler)
    stack.send({"id": 1, "name": f"x` {SECRET}"}, {"id": 2})
    assert [result.reason for result in stack.deliver().results] == [
        "* would fall below its floor in table *",
        "balance would fall below its floor in table *",
    ]


def test_a_field_of_the_model_is_named_too(consume):
    class Price(BaseModel):
        id: str
        ratio: float

    def handler(price: Price, tx):
        tx.put(items[price.id], price)

    stack = consume(handler)
    stack.send({"id": "a", "ratio": 1e300})
    assert stack.deliver().results[0].reason.startswith("ratio is not a number")
