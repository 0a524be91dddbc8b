"""Rules 7 and 10: when a failed message comes back, and what is said about it."""

import time
import weakref
from datetime import timedelta

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from onceward import Discard, Poison, Retry
from onceward._sources.sqs import budget
from tests.support import count, delays, ids, items, receipts, value

SECRET = str(4111111111111111)  # in quotes, it would count as text that the program spells


def raising(error):
    def handler(message: dict, tx):
        count(message, tx)
        raise error

    return handler


@pytest.mark.parametrize("max_receives", [5, 10])
@pytest.mark.parametrize("fifo", [False, True])
def test_an_outage_of_fifteen_minutes_dead_letters_nothing(consume, max_receives, fifo):
    up_at = time.time() + 15 * 60

    def handler(message: dict, tx):
        if time.time() < up_at:
            raise ConnectionError
        count(message, tx)

    stack = consume(handler, max_receives=max_receives, fifo=fifo)
    stack.send(*ids(*"abc"))
    stack.drain()
    assert value(stack) == 3


def test_so_does_one_of_dynamodb(consume):
    stack = consume(count)
    up_at = time.time() + 15 * 60
    down = lambda request: request.service == "dynamodb" and time.time() < up_at  # noqa: E731
    stack.inject("server error", times=None, when=down)
    stack.send(*ids(*"abc"))
    stack.drain()
    assert value(stack) == 3


def test_backoff_grows_and_has_a_floor():
    assert [budget.usual(n, 0) for n in range(1, 7)] == [15, 60, 240, 900, 900, 900]
    assert [budget.usual(n, 1) for n in (1, 1000)] == [22, 1350]


def test_delays_have_jitter(consume):
    stack = consume(raising(RuntimeError()), batch_size=30)
    stack.send(*ids(*range(30)))
    found = delays(stack.deliver())
    assert len(found) == 30 and len(set(found)) > 1 and min(found) >= 15


@pytest.mark.parametrize(
    ("after", "delay"), [(timedelta(minutes=2), 120), (0.2, 1), (-5, 0), (timedelta.max, 39600)]
)
def test_retry_chooses_the_delay(consume, after, delay):
    stack = consume(raising(Retry(after=after)), options={"poison": Exception})
    stack.send(*ids("a"))
    assert delays(stack.deliver()) == [delay]


@pytest.mark.parametrize("error", [Poison("no"), KeyError("k")])
def test_poison_reaches_the_dead_letter_queue_in_seconds(consume, error):
    stack = consume(raising(error), options={"poison": [LookupError]})
    stack.send(*ids("a"))
    assert [delays(each) for each in stack.drain(dead_letters=1)] == [[1]] * 5


def test_a_discarded_message_has_a_receipt_and_no_effect(consume):
    stack = consume(raising(Discard("not ours")))
    stack.send(*ids("a"))
    (invocation,) = stack.drain()
    assert (value(stack), receipts(stack)[0]["discarded"]) == (None, True)
    assert (invocation.metrics["Discarded"], invocation.logs[-1]["reason"]) == (1, "not ours")


def test_a_handler_can_commit_something_else_on_its_last_attempt(consume):
    def handler(message: dict, tx):
        if not tx.message.last_attempt:
            raise Retry
        tx.put(items["gave up"], {"n": tx.message.receive_count})

    stack = consume(handler)
    stack.send(*ids("a"))
    stack.drain()
    assert value(stack, "gave up") == 5


def test_a_stale_message_is_poison_unless_it_has_a_receipt(consume):
    stack = consume(count, options={"max_age": timedelta(hours=1)})
    stack.send(*ids("a"))
    stack.drain()
    stack.send(*ids("a", "b"))
    stack.clock.advance(timedelta(minutes=61))
    stack.send(*ids("c"))
    assert stack.drain(dead_letters=1)[0].outcomes == ["duplicate", "poison", "committed"]
    assert "max_age" in stack.dead_letters()[0].reason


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


def test_good_malformed_good(consume):
    stack = consume(count)
    sent = stack.send(*ids("a"), '{"id": ', *ids("b"))
    stack.clock.advance(100)
    invocation = stack.deliver()
    assert invocation.response == {"batchItemFailures": [{"itemIdentifier": sent[1]}]}
    batch, failure = invocation.logs
    assert batch["outcomes"] == {"committed": 2, "poison": 1}
    assert (failure["message_id"], failure["outcome"]) == (sent[1], "poison")
    assert "not JSON" in failure["reason"]
    assert (invocation.metrics["Committed"], invocation.metrics["Poison"]) == (2, 1)
    assert invocation.metrics["MessageAge"] >= 100


def test_the_failure_record(consume):
    def handler(message: dict, tx):
        int(message["card"] + "x")

    stack = consume(handler)
    (sent,) = stack.send({"id": "a", "card": SECRET})
    result = stack.drain(dead_letters=1)[-1].results[0]
    record = stack.dead_letters()[0].record
    assert record["id"] == f"onceward:failure#{sent}"
    assert (record["error_type"], record["attempt"], record["key"]) == ("ValueError", 5, result.key)
    assert record["where"] == f"test_failures.py:{handler.__code__.co_firstlineno + 1} in handler"
    assert record["expiration"] - record["time"] > 28 * 86400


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


@pytest.mark.parametrize("log_content", [False, True])
def test_an_exceptions_text_is_shown_only_on_request(consume, log_content):
    stack = consume(raising(KeyError(SECRET)), options={"log_content": log_content})
    stack.send(*ids("a"))
    assert (SECRET in stack.deliver().output) is log_content
    assert (SECRET in str(stack.items("idempotency"))) is log_content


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


def test_a_failure_does_not_keep_its_run_in_memory(consume):
    class Big:
        pass

    alive = weakref.WeakSet()

    def handler(message: dict, tx):
        alive.add(big := Big())
        raise RuntimeError(type(big))

    stack = consume(handler)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, len(alive)) == (["failed"], 0)
