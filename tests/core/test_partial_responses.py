"""A mapping without ReportBatchItemFailures, which is AWS's default, loses nothing."""

import time

import pytest

from onceward import Poison, Retry, SetupError
from onceward.local.runtime.worker import Context
from tests.support import append, count, delays, ids, operations, record, value

VARIABLE = "ONCEWARD_PARTIAL_RESPONSES"


def picky(message: dict, tx):
    if message["id"] == "poison":
        raise Poison("no")
    if message["id"] == "late" and tx.message.receive_count < 3:
        raise Retry(after=7)
    append(message, tx)


@pytest.mark.parametrize(
    "settings",
    [
        {"partial_responses": False},
        {"env": {VARIABLE: ""}},
        {"partial_responses": False, "env": {VARIABLE: "yes"}},
    ],
    ids=["off", "on and not declared", "misspelt"],
)
def test_a_batch_with_a_failure_deletes_what_is_finished_and_raises(consume, settings):
    stack = consume(picky, **settings)
    a, late, b = stack.send(*ids("a", "late", "b"))
    first = stack.deliver()
    assert first.outcomes == ["committed", "failed", "committed"]
    assert "ReportBatchItemFailures" in first.error and f"{VARIABLE}=true" in first.error
    assert (first.deleted, delays(first)) == ([a, b], [7])
    assert stack.item("idempotency", f"onceward:failure#{late}")["error_type"] == "Retry"
    assert [each.outcomes for each in stack.drain()] == [["failed"], ["committed"]]
    assert value(stack, "log", "ids") == ["a", "b", "late"]


def test_a_batch_with_no_failure_leaves_the_deleting_to_lambda(consume):
    stack = consume(count, partial_responses=False)
    stack.send(*ids("a", "a", "b"))
    invocation = stack.deliver()
    assert (invocation.error, stack.waiting()) == (None, [])
    assert "DeleteMessageBatch" not in operations(invocation)


@pytest.mark.parametrize("declared", ["true", "True"])
def test_a_declared_mapping_gets_its_list(consume, declared):
    stack = consume(picky, env={VARIABLE: declared})
    _, late = stack.send(*ids("a", "late"))
    invocation = stack.deliver()
    assert invocation.response == {"batchItemFailures": [{"itemIdentifier": late}]}
    assert "DeleteMessageBatch" not in operations(invocation)


def test_an_outage_of_dynamodb_loses_nothing(consume):
    stack = consume(count, partial_responses=False)
    stack.inject("server error", "TransactWriteItems", times=None)
    stack.send(*ids(*range(10)))
    stack.drain(dead_letters=10)


@pytest.mark.parametrize("deletes_fail", [False, True])
def test_a_fifo_group_keeps_its_order(consume, deletes_fail):
    stack = consume(picky, fifo=True, partial_responses=False)
    stack.inject("server error", "DeleteMessageBatch", times=4 * deletes_fail)
    stack.send(*ids("a", "late", "b", "poison", "c"))
    invocations = stack.drain(dead_letters=1)
    assert invocations[1].outcomes[0] == ("duplicate" if deletes_fail else "failed")
    assert value(stack, "log", "ids") == ["a", "late", "b", "c"]
    assert stack.dead_letters()[0].record["reason"] == "no"


def test_a_failure_that_was_reported_in_an_earlier_round_still_raises(consume):
    stack = consume(picky, partial_responses=False)
    event = {"Records": [record(stack, "poison", 5), record(stack, "a", 1)]}
    invocation = stack.invoke("test", event)
    assert invocation.outcomes == ["poison", "committed"]
    assert invocation.error.startswith("SetupError")
    assert operations(invocation)[-1] == "DeleteMessageBatch"


def test_a_direct_call_gets_the_list_unless_it_is_on_lambda(consume, monkeypatch):
    stack = consume(picky, partial_responses=False)
    spec = stack.blueprint.functions["testFunction"]
    event = {"Records": [record(stack, "poison", 1)]}

    def call():
        return spec.handler(event, Context(spec, time.monotonic() + 30))

    assert call() == {"batchItemFailures": [{"itemIdentifier": "poison"}]}
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "deployed")
    with pytest.raises(SetupError, match=VARIABLE):
        call()


def test_deletes_that_fail_are_logged(consume):
    stack = consume(picky, partial_responses=False)
    stack.inject("server error", "DeleteMessageBatch", times=None)
    _, a, b = stack.send(*ids("poison", "a", "b"))
    (line,) = (each for each in stack.deliver().logs if "not deleted" in each["message"])
    assert (line["level"], line["message_ids"]) == ("WARNING", [a, b])
    assert line["errors"]
