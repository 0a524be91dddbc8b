"""`decode=`, and messages that hold more records than the window."""

import json
import time
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, Field

from onceward import Discard, Pause, Poison
from onceward._core.stored.failure_records import FailureRecord
from onceward.decoders import json_array
from tests.scenarios.stores import store
from tests.support import (
    append,
    count,
    ids,
    pass_time,
    receipts,
    skip_to_the_alarm,
    time_left,
    value,
)

ARRAY = {"decode": json_array}


@pytest.fixture(autouse=True)
def small_window(shrink):
    shrink(window=8, sampled_receipts=2)


def many(count, prefix=""):
    return ids(*(f"{prefix}{n}" for n in range(count)))


def failure(stack):
    (item,) = (each for each in store.records(stack) if each["id"].startswith("onceward:fail"))
    return FailureRecord.from_item(item)


@pytest.fixture
def with_time_for(consume, quick):
    """A stack whose handlers run out of time once each receive has committed this many runs.

    Also returns the receive on which each run was made.
    """

    def start(runs, handler=count, **settings):
        made, commit_by = [], []

        def counted(message: dict, tx):
            made.append(tx.message.receive_count)
            commit_by[:] = [time.monotonic() + time_left()]
            handler(message, tx)

        def commit(request, send):
            response = send()
            if len(receipts(stack)) >= runs * made[-1]:
                # Handlers must stop a second before commits.
                pass_time(max(commit_by[0] - 0.9 - time.monotonic(), 0))
            return response

        stack = consume(counted, **settings)
        stack.inject(commit, store.COMMIT, times=None)
        return stack, made

    return start


class Stamped(BaseModel):
    id: str
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))


def reusing(body):
    message = {}
    for message["id"] in body:
        yield message


@pytest.mark.parametrize(
    ("decode", "total"),
    [
        (lambda body: {"id": body}, 1),
        (lambda body: json.dumps({"id": body}).encode(), 1),
        (lambda body: ids(*body), 3),
        (lambda body: (Stamped(id=name) for name in body), 3),
        (reusing, 3),
    ],
)
def test_each_record_takes_effect_once(consume, decode, total):
    stack = consume(count, options={"decode": decode})
    stack.send("abc", "abc")
    assert (stack.deliver().outcomes, value(stack)) == (["committed", "duplicate"], total)


def test_records_have_ids_of_their_own(consume):
    stack = consume(count, key="message_id()", options=ARRAY)
    stack.send([{}, {}, {}])
    stack.drain()
    assert value(stack) == 3


def raising(error):
    def decode(body):
        yield {"id": body}
        if body == "bad":
            raise error

    return decode


def returning(body):
    yield {"id": body}
    return {"id": "lost"} if body == "bad" else None


def endless(body):
    yield {"id": body}
    while body == "bad":
        yield {"id": body}


@pytest.mark.parametrize(
    ("decode", "outcome", "error_type"),
    [
        (raising(ValueError("secret")), "failed", "ValueError"),
        (raising(SystemExit("secret")), "failed", "SystemExit"),
        (raising(Pause()), "failed", "Pause"),
        (raising(KeyError("secret" * 2)), "poison", "KeyError"),
        (raising(Poison("no")), "poison", "Poison"),
        (raising(Discard("no")), "discarded", "Discard"),
        (returning, "failed", "UsageError"),
        (lambda body: None if body == "bad" else {"id": body}, "failed", "UsageError"),
        (lambda body: {"id": object() if body == "bad" else body}, "failed", "UsageError"),
        (lambda body: {"id": body, "pad": "x" * 999 * (body == "bad")}, "poison", "InvalidMessage"),
        (endless, "poison", "InvalidMessage"),
    ],
)
def test_a_body_that_does_not_decode_fails_alone_and_whole(
    consume, shrink, caplog, decode, outcome, error_type
):
    shrink(decoded_records=5)
    stack = consume(count, options={"decode": decode, "poison": KeyError, "max_payload_bytes": 999})
    stack.send("bad", "good")
    invocation = stack.deliver()
    assert (invocation.outcomes, value(stack)) == ([outcome, "committed"], 1)
    assert invocation.results[0].error_type == error_type
    assert "secret" not in str([vars(each) for each in caplog.records] + store.records(stack))


def test_a_decode_that_hangs_is_interrupted(consume):
    def decode(body):
        if body == "h":
            ring_soon = skip_to_the_alarm()
            ring_soon()
            time.sleep(60)
        return {"id": body}

    stack = consume(count, options={"decode": decode})
    stack.send("h", "a")
    hung, mate = stack.deliver().results
    assert (hung.error_type, mate.outcome) == ("HandlerTimeout", "committed")
    assert hung.where.endswith("in decode")


def test_a_body_with_no_record_gets_a_receipt(consume):
    stack = consume(count, options=ARRAY)
    stack.send([])
    assert stack.deliver().outcomes == ["discarded"]
    assert [each["discarded"] for each in receipts(stack)] == [True]


def test_progress_does_not_count_for_other_records(with_time_for):
    file = many(20)
    stack, _ = with_time_for(16, options={"decode": lambda body: file})
    stack.send("the file")
    stack.deliver()
    file[:4] = many(4, "new")
    stack.drain()
    assert value(stack) == 24


def test_progress_outlives_a_receive_that_could_not_decode(with_time_for):
    answers = [many(20), None]
    stack, _ = with_time_for(16, options={"decode": lambda body: answers.pop(0)})
    stack.send("the file")
    assert stack.deliver().outcomes + stack.deliver().outcomes == ["deferred", "failed"]
    assert failure(stack).done == 16


def test_a_long_message_does_not_starve_its_mates(with_time_for):
    stack, _ = with_time_for(16, options=ARRAY)
    stack.send(many(40), many(3, "a"), ids("b"))
    assert stack.deliver().outcomes == ["deferred", "committed", "committed"]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_fifo_records_stay_in_order_across_receives(with_time_for, concurrency):
    options = ARRAY | {"concurrency": concurrency}
    stack, _ = with_time_for(16, append, options=options, fifo=True, max_receives=10)
    stack.send(many(30), many(2, "a"), ids("b"))
    assert stack.deliver().outcomes == ["deferred", "held", "held"]
    stack.drain()
    assert value(stack, "log", "ids") == [*map(str, range(30)), "a0", "a1", "b"]


@pytest.mark.thorough
def test_a_fifo_message_stops_at_a_record_that_fails(consume):
    def handler(message: dict, tx):
        if message["id"] == "10" and tx.message.receive_count == 1:
            raise RuntimeError
        append(message, tx)

    stack = consume(handler, options=ARRAY, fifo=True)
    stack.send(many(30), ids("b"))
    assert stack.deliver().outcomes == ["failed", "held"]
    assert value(stack, "log", "ids") == [*map(str, range(10))]
    stack.drain()
    assert value(stack, "log", "ids") == [*map(str, range(30)), "b"]


@pytest.mark.thorough
def test_crashes_and_duplicates_change_nothing(consume):
    stack = consume(count, options=ARRAY)
    stack.inject("killed after", store.COMMIT, nth=2)
    stack.inject("reply lost", store.COMMIT, nth=3)
    stack.send(many(30), many(30))
    stack.drain()
    assert value(stack) == 30
