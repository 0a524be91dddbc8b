"""What a message's failure record makes of its next receive."""

from types import SimpleNamespace

import pytest

from onceward import Retry
from onceward.local import Response
from onceward.local.faults import Killed
from tests.support import (
    FAILURE,
    VERDICT,
    append,
    count,
    ids,
    inject,
    operations,
    record,
    remember,
    value,
)


def recalled(stack, name):
    left_out = {"running": False, "deaths": 0}
    return SimpleNamespace(**left_out | stack.item("idempotency", FAILURE + name))


def deliver(stack, **receives):
    records = [record(stack, name, number) for name, number in receives.items()]
    return stack.invoke("test", {"Records": records})


@pytest.mark.parametrize("past", [{"deaths": 1}, {"overruns": 1}])
def test_no_history_lets_a_fifo_message_pass_its_head(consume, past):
    stack = consume(append, fifo=True)
    remember(stack, "a", 1, **past)
    deliver(stack, a=2, b=1, c=5)
    assert value(stack, "log", "ids") == list("abc")


def test_only_a_risk_of_death_makes_it_delete_messages_itself(consume):
    stack = consume(count, fifo=True)
    remember(stack, "slow", 1, overruns=1)
    remember(stack, "judged", 1, VERDICT, deaths=2, verdict=True, reason="why")
    invocation = deliver(stack, a=1, judged=2, slow=2)
    assert invocation.outcomes == ["committed", "poison", "committed"]
    assert invocation.results[1].reason == "why"
    assert operations(invocation).count("BatchWriteItem") == 1
    assert "DeleteMessageBatch" not in operations(invocation)


def test_a_suspect_is_marked_even_after_a_reported_receive(consume):
    def handler(message: dict, tx):
        raise Killed

    stack = consume(handler)
    remember(stack, "a", 2, deaths=1)
    deliver(stack, a=3)
    assert (recalled(stack, "a").running, recalled(stack, "a").deaths) == (True, 1)
    assert recalled(stack, "a").receipts


def test_a_mark_that_is_taken_back_keeps_the_count_and_explains_no_receive(consume):
    stack = consume(count)
    remember(stack, "a", 2, running=True)
    deliver(stack, a=3)
    after = recalled(stack, "a")
    assert (after.running, after.deaths, after.attempt) == (False, 1, 1)


@pytest.mark.parametrize(("outage", "deaths"), [(False, 0), (True, 1)])
def test_a_suspect_is_cleared_by_failing_in_its_own_handler(consume, outage, deaths):
    def handler(message: dict, tx):
        if not outage:
            raise Retry

    stack = consume(handler)
    stack.inject("server error", "TransactWriteItems", times=None)
    remember(stack, "a", 2, running=True)
    deliver(stack, a=3)
    assert recalled(stack, "a").deaths == deaths


def test_a_convicted_message_is_a_duplicate_if_its_key_has_committed(consume):
    stack = consume(count)
    (key,) = (result.key for result in deliver(stack, a=1).results)
    remember(stack, "a", 3, deaths=3, receipts={key: "any"})
    remember(stack, "b", 3, deaths=3)
    invocation = deliver(stack, a=4, b=4)
    assert invocation.outcomes == ["duplicate", "poison"]
    assert operations(invocation).count("BatchWriteItem") == 1  # no mark


def test_a_standard_message_runs_when_its_history_cannot_be_read(consume):
    stack = consume(count)
    inject(stack, "server error", "BatchGetItem", times=None)
    invocation = deliver(stack, a=2)
    assert invocation.outcomes == ["committed"]
    assert "BatchWriteItem" not in operations(invocation)
    assert VERDICT not in str([request.params for request in invocation.requests])


def unprocessed(request, send):
    return Response.of({"UnprocessedItems": request.params["RequestItems"]})


@pytest.mark.parametrize(("times", "follower"), [(3, "committed"), (None, "held")])
def test_a_verdict_counts_only_once_it_is_processed(consume, times, follower):
    stack = consume(count, fifo=True)
    stack.inject(unprocessed, "BatchWriteItem", times=times)
    stack.send("junk", *ids("a"))
    assert stack.deliver().outcomes == ["poison", follower]
    assert stack.clock.skipped > 0.08  # it paused between tries


def test_a_verdict_is_stored_only_for_a_follower_and_then_needs_no_policy(consume):
    stack = consume(count, fifo=True)
    (junk,) = stack.send("junk")
    stack.deliver()
    assert stack.item("idempotency", VERDICT + junk) is None
    remember(stack, "p", 1, VERDICT, verdict=True)
    stack.inject("server error", "GetQueueAttributes", times=None)
    assert deliver(stack, p=2, b=1).outcomes == ["poison", "committed"]
