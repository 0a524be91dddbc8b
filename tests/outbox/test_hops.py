"""A handler that feeds itself is stopped, by whichever road its messages come back."""

import json
from datetime import timedelta

import pytest

from onceward import Consumer, Queue, Relay, SetupError
from onceward._outbox import hops, outgoing
from onceward.message import Message

OWN = Queue("https://sqs.us-east-1.amazonaws.com/123456789012/local-queue")
ID, NEXT = "a" * 32, "b" * 32


@pytest.fixture
def looping(onceward):
    def start(options=lambda tx: {}, limit="3", end=99):
        consumer, seen = Consumer("loop"), set()

        @consumer.handler(key="n")
        def step(message: dict, tx):
            seen.add(message["n"])
            if message["n"] < end:
                tx.publish(OWN, {"n": message["n"] + 1}, **options(tx))

        stack = onceward(consumer, env={hops.VARIABLE: limit})
        stack.seen = seen
        stack.send({"n": 0})
        return stack

    return start


def test_the_seventeenth_hop_is_parked_and_counted(looping):
    stack = looping(lambda tx: {"attributes": dict.fromkeys("abcdefgh", "x")}, limit="")
    stack.drain(parked=1)
    assert max(stack.seen) == 16
    (parked,) = stack.parked()
    assert parked["reason"] == "TooManyHops"
    assert outgoing.decode(parked["messages"])[0].body == '{"n":17}'
    assert '"Looped":[1.0]' in stack.invocations[-1].output
    assert hops.VARIABLE in stack.invocations[-1].output


@pytest.mark.parametrize(
    ("options", "parked"),
    [
        (lambda tx: {"after": timedelta(seconds=59)}, 1),
        (lambda tx: {"after": timedelta(seconds=60)}, 0),
        (lambda tx: {"at": tx.time}, 1),
    ],
)
def test_a_delay_of_a_minute_starts_the_count_again(looping, options, parked):
    stack = looping(options, limit="2", end=4)
    stack.drain(parked=parked)
    assert max(stack.seen) == (2 if parked else 4)


def test_a_minute_from_the_time_of_the_message_counts_as_a_minute(onceward):
    consumer = Consumer("loop")

    @consumer.handler(key="n")
    def step(message: dict, tx):
        tx.publish(out, "x", at=tx.time + timedelta(minutes=1))

    stack = onceward(consumer, out := Queue(OWN.url + "-out"))
    stack.send({"n": 0}, attributes={"onceward-id": f"{ID}-16"})
    stack.drain()
    assert hops.count(stack.published()[0].id) == 1


def event(*resources, **more):
    return json.dumps({"resources": resources, "detail": more})


@pytest.mark.parametrize(
    ("body", "attribute", "expected"),
    [
        ("{}", None, ""),
        ("{}", ID, "-2"),
        ("{}", f"{ID}-7", "-8"),
        ("{}", "another-system-99", ""),
        ("{}", b"binary", ""),
        (event("arn:aws:s3:::bucket", f"onceward:{ID}-4"), None, "-5"),
        (json.dumps({"Message": event(f"onceward:{ID}")}), None, "-2"),
        (event(f"onceward:{ID}-9"), ID, "-2"),  # a forwarded event has a newer id
        (event(quoted=f"onceward:{ID}-9"), None, ""),
        (event(1, f"onceward:{ID}"), None, ""),
        ("onceward: not JSON", None, ""),
    ],
)
def test_the_count_is_read_from_the_id_that_came(body, attribute, expected):
    attributes = {"onceward-id": attribute} if attribute else {}
    received = Message("m", 1, None, None, body, {}, attributes, bool)
    assert hops.next_id(NEXT, received) == NEXT + expected


@pytest.mark.parametrize("limit", ["0", "-1", "many", "1.5"])
def test_a_limit_that_is_no_count_is_refused(monkeypatch, limit):
    monkeypatch.setenv("IDEMPOTENCY_TABLE", "idempotency")
    monkeypatch.setenv(hops.VARIABLE, limit)
    with pytest.raises(SetupError, match=hops.VARIABLE):
        Relay()
