"""`decode=`, and messages that hold more records than the window."""

import json
import time
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, Field

from onceward import Discard, Pause, Poison
from onceward._core.stored.failure_records import FailureRecord
from onceward.cli.dlq.letters import verdict_of
from onceward.decoders import json_array
from tests.support import (
    append,
    count,
    delays,
    ids,
    items,
    pass_time,
    receipts,
    record,
    remember,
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
    (item,) = (
        each for each in stack.items("idempotency") if each["id"].startswith("onceward:fail")
    )
    return FailureRecord.from_item(item)


@pytest.fixture
def with_time_for(consume, quick):
    """A stack whose handlers run out of time at the first commit after this many runs.

    Also returns the receive on which each run was made.
    """

    def start(runs, handler=count, **settings):
        made = []

        def counted(message: dict, tx):
            made.append(tx.message.receive_count)
            handler(message, tx)

        def commit(request, send):
            response = send()
            if made.count(made[-1]) >= runs:
                pass_time(time_left() - 0.9)  # handlers must stop a second before commits
            return response

        stack = consume(counted, **settings)
        stack.inject(commit, "TransactWriteItems", times=None)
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


def test_a_handler_that_takes_a_list_gets_it_whole(consume):
    def whole(message: list[str], tx):
        tx.put(items["got"], {"n": message})

    stack = consume(whole, key="[0]", options={"decode": str.split})
    stack.send("a b")
    stack.drain()
    assert value(stack, "got") == ["a", "b"]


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
    assert "secret" not in str([vars(each) for each in caplog.records] + stack.items("idempotency"))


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


def test_a_convicted_message_is_not_decoded_again(consume):
    bodies = []
    stack = consume(count, options={"decode": bodies.append})
    remember(stack, "a", 3, deaths=3, receipts={"test#1": "f"})
    fourth = record(stack, "a", 4)
    assert (stack.invoke("test", {"Records": [fourth]}).outcomes, bodies) == (["poison"], [])


def test_a_body_with_no_record_gets_a_receipt(consume):
    stack = consume(count, options=ARRAY)
    stack.send([])
    assert stack.deliver().outcomes == ["discarded"]
    assert [each["discarded"] for each in receipts(stack)] == [True]


@pytest.mark.parametrize("concurrency", [1, 4])
def test_the_window_and_the_failure_record_stay_small(consume, windows, concurrency):
    stack = consume(count, options=ARRAY | {"concurrency": concurrency})
    stack.send([*many(30), {"no": "key"}, *many(9, "x")])
    (result,) = stack.deliver().results
    assert (result.outcome, value(stack), max(windows)[0]) == ("poison", 39, 8)
    assert result.reason.startswith("record 31 of 40: the message lacks its key")
    stored = failure(stack)
    assert (stored.records, stored.done, len(stored.receipts)) == (40, 39, 2)
    verdict = verdict_of(stored, {each["id"]: each for each in receipts(stack)})
    assert verdict.committed == "partly" and verdict.why.startswith("39 of its 40")


def test_progress_is_kept_without_reading_what_is_done(with_time_for):
    stack, made = with_time_for(16, options=ARRAY)
    stack.send(many(40))
    first = stack.deliver()
    assert (first.outcomes, delays(first), failure(stack).done) == (["deferred"], [0], 16)
    done = [each["id"] for each in receipts(stack)]
    assert (
        verdict_of(failure(stack), {each["id"]: each for each in receipts(stack)}).committed
        == "partly"
    )
    sample = failure(stack).receipts.keys() & done  # the next failure record names it again
    later = stack.drain()
    assert [each.outcomes for each in later if each.outcomes] == [["deferred"], ["committed"]]
    assert value(stack) == len(made) == 40
    asked = b"".join(r.body for each in later for r in each.requests if r.service == "dynamodb")
    assert len(sample) == 2
    assert [one for one in done if asked.count(one.encode()) != (one in sample)] == []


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


def test_crashes_and_duplicates_change_nothing(consume):
    stack = consume(count, options=ARRAY)
    stack.inject("killed after", "TransactWriteItems", nth=2)
    stack.inject("reply lost", "TransactWriteItems", nth=3)
    stack.send(many(30), many(30))
    stack.drain()
    assert value(stack) == 30


@pytest.mark.parametrize("options", [ARRAY, {}])
def test_an_event_whose_id_is_a_number_has_records_like_any_other(consume, options):
    stack = consume(count, key="event_id()", options=options)
    detail = {"Records": [{"eventSource": "aws:s3"}] * 2}
    stack.send({"id": 17, "source": "shop", "detail-type": "placed", "detail": detail})
    assert (stack.deliver().outcomes, value(stack)) == (["committed"], 2)
