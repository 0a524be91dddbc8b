"""`decode=`, and messages that hold more records than the window."""

import pytest

from onceward.cli.dlq.letters import verdict_of
from tests.scenarios import test_decoded_records as scenarios
from tests.scenarios.test_decoded_records import ARRAY, failure, many
from tests.support import (
    count,
    delays,
    items,
    receipts,
    record,
    remember,
    value,
)

small_window = scenarios.small_window
with_time_for = scenarios.with_time_for


def test_a_handler_that_takes_a_list_gets_it_whole(consume):
    def whole(message: list[str], tx):
        tx.put(items["got"], {"n": message})

    stack = consume(whole, key="[0]", options={"decode": str.split})
    stack.send("a b")
    stack.drain()
    assert value(stack, "got") == ["a", "b"]


def test_a_convicted_message_is_not_decoded_again(consume):
    bodies = []
    stack = consume(count, options={"decode": bodies.append})
    remember(stack, "a", 3, deaths=3, receipts={"test#1": "f"})
    fourth = record(stack, "a", 4)
    assert (stack.invoke("test", {"Records": [fourth]}).outcomes, bodies) == (["poison"], [])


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


@pytest.mark.parametrize("options", [ARRAY, {}])
def test_an_event_whose_id_is_a_number_has_records_like_any_other(consume, options):
    stack = consume(count, key="event_id()", options=options)
    detail = {"Records": [{"eventSource": "aws:s3"}] * 2}
    stack.send({"id": 17, "source": "shop", "detail-type": "placed", "detail": detail})
    assert (stack.deliver().outcomes, value(stack)) == (["committed"], 2)
