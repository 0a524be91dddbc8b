import json
import time

import pytest

from onceward import Queue
from onceward.local import StackError


def bodies(invocation):
    return [record["body"] for record in invocation.event["Records"]]


def accept(event, context):
    return None


def reject(*unwanted):
    def handler(event, context):
        failed = [record for record in event["Records"] if record["body"] in unwanted]
        return {"batchItemFailures": [{"itemIdentifier": each["messageId"]} for each in failed]}

    return handler


def test_batches_are_as_large_as_the_mapping_allows(onceward):
    stack = onceward(accept, batch_size=25)
    stack.send(*map(str, range(60)))
    assert [len(bodies(each)) for each in stack.drain()] == [25, 25, 10]
    assert stack.waiting() == []


def test_a_batch_stops_at_six_megabytes_and_the_rest_loses_no_receive(onceward):
    stack = onceward(accept)
    stack.send(*["x" * 1_000_000] * 8)
    first, second = stack.drain()
    assert (len(bodies(first)), len(bodies(second))) == (6, 2)
    assert second.event["Records"][0]["attributes"]["ApproximateReceiveCount"] == "1"


def test_a_reported_failure_comes_back_until_it_is_dead_and_a_redrive_renames_it(onceward):
    stack = onceward(reject("bad"), max_receives=3)
    _, bad = stack.send("good", "bad", attributes={"tenant": "t", "raw": b"\xff"})
    started = time.time()
    batches = [bodies(each) for each in stack.drain(dead_letters=1)]
    assert batches == [["good", "bad"], ["bad"], ["bad"]]
    assert time.time() - started > 3 * 180
    (letter,) = stack.dead_letters()
    assert (letter.id, letter.body, letter.receives) == (bad, "bad", 3)

    (new_id,) = stack.redrive()
    (record,) = stack.deliver().event["Records"]
    assert record["messageId"] == new_id != bad
    assert record["messageAttributes"]["tenant"]["stringValue"] == "t"
    assert record["messageAttributes"]["raw"]["binaryValue"] == "/w=="
    assert stack.dead_letters() == []


def test_without_partial_responses_a_reported_failure_is_deleted(onceward):
    stack = onceward(reject("bad"), partial_responses=False)
    stack.send("bad")
    stack.deliver()
    assert stack.waiting() == []


@pytest.mark.parametrize(
    ("response", "left"),
    [
        (None, 0),
        ({}, 0),
        ({"batchItemFailures": None}, 0),
        ({"batchItemFailures": []}, 0),
        ({"batchItemFailures": [{"itemIdentifier": ""}]}, 2),
        ({"batchItemFailures": [{"itemIdentifier": None}]}, 2),
        ({"batchItemFailures": [{"itemIdentifier": "unknown"}]}, 2),
        ({"batchItemFailures": [{"id": "wrong key"}]}, 2),
        ({"not json": {1}}, 2),
    ],
)
def test_a_response_deletes_all_or_nothing(onceward, response, left):
    stack = onceward(lambda event, context: response)
    stack.send("a", "b")
    stack.deliver()
    assert len(stack.waiting()) == left


def test_an_error_or_a_timeout_fails_the_batch(onceward):
    stack = onceward(lambda event, context: 1 / 0)
    stack.send("a")
    assert stack.deliver().error == "ZeroDivisionError: division by zero"
    assert stack.waiting() == ["a"]

    stack = onceward(lambda event, context: time.sleep(0.03), timeout=0.02)
    stack.send("a")
    assert "Timedout" in stack.deliver().error
    assert stack.waiting() == ["a"]


def test_a_fifo_group_waits_for_its_message_in_flight_and_keeps_its_order(onceward):
    stack = onceward(reject("a1", "a2"), fifo=True, batch_size=2, max_receives=2)
    stack.send("a1", "a2", "a3", group="a")
    stack.send("b1", group="b")
    batches = [bodies(each) for each in stack.drain(dead_letters=2)]
    assert batches == [["a1", "a2"], ["b1"], ["a1", "a2"], ["a3"]]


def test_fifo_drops_a_repeated_id_for_five_minutes_even_after_a_delete(onceward):
    stack = onceward(accept, fifo=True)

    def deliveries():
        stack.client("sqs").send_message(
            QueueUrl=stack.physical_id("Queue"),
            MessageBody="a",
            MessageGroupId="g",
            MessageDeduplicationId="same",
        )
        return len(stack.drain())

    assert (deliveries(), deliveries()) == (1, 0)
    stack.clock.advance(301)
    assert deliveries() == 1


def test_a_crash_before_the_acknowledgement_redelivers_the_same_batch(onceward):
    stack = onceward(accept)
    ids = stack.send(*"abcdefghij")
    stack.crash_before_ack()
    first, second = stack.drain()
    assert (first.deleted, second.deleted) == ([], ids)


def test_a_message_that_nothing_would_ever_remove_stops_the_drain(onceward):
    stack = onceward(reject("bad"), max_receives=None)
    stack.send("bad")
    with pytest.raises(StackError, match="still fails after 50 tries"):
        stack.drain()


def test_a_queue_reports_its_counts_and_forgets_what_is_past_retention(onceward):
    other = Queue("https://sqs.eu-west-1.amazonaws.com/111122223333/other")
    stack = onceward(accept, other)
    sqs = stack.client("sqs")
    stack.send("a", "b", "c", to=other)
    sqs.receive_message(QueueUrl=other.url)
    counts = sqs.get_queue_attributes(QueueUrl=other.url, AttributeNames=["All"])["Attributes"]
    assert counts["ApproximateNumberOfMessages"] == "2"
    assert counts["ApproximateNumberOfMessagesNotVisible"] == "1"
    stack.clock.advance(15 * 86400)
    assert "Messages" not in sqs.receive_message(QueueUrl=other.url, WaitTimeSeconds=20)


def test_a_filter_deletes_what_it_does_not_match(onceward, project):
    pattern = json.dumps({"body": {"kind": ["wanted"]}})
    more = f"            FilterCriteria: {{Filters: [{{Pattern: '{pattern}'}}]}}"
    stack = onceward(project(more, work="def handler(event, context): pass"))
    stack.send({"kind": "other"}, "text", {"kind": "wanted"})
    with pytest.warns(UserWarning, match="a filter removed"):
        assert [bodies(each) for each in stack.drain()] == [['{"kind":"wanted"}']]
    assert [message.body for message in stack.filtered()] == ['{"kind":"other"}', "text"]
    assert stack.waiting() == []


def test_groups_keep_their_order_behind_a_long_blocked_one(onceward):
    stack = onceward(accept, fifo=True)
    stack.send(*(f"a{n}" for n in range(120)), group="a")
    stack.send("b0", "b1", group="b")
    stack.crash_before_ack()
    delivered = [body for each in stack.drain()[1:] for body in bodies(each)]
    assert delivered == ["b0", "b1", *(f"a{n}" for n in range(120))]
