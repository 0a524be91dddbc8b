"""How delays, hops and pointers are stored, and what the relay of release 1 needs of them."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import time_machine

from onceward import Bus, Consumer, Queue, Topic

ADDED = json.loads((Path(__file__).parent / "version-2.json").read_text())
QUEUE = Queue("https://sqs.us-east-1.amazonaws.com/123456789012/out", payload_bucket="payloads")
TOPIC = Topic("arn:aws:sns:us-east-1:123456789012:news")
# Release 1 reads an outbox only if it has this version and its messages have no other field.
FIELDS = {
    "id",
    "service",
    "target",
    "body",
    "group",
    "attributes",
    "source",
    "detail_type",
    "trace",
}


@pytest.fixture
def stack(onceward):
    consumer = Consumer("pinned")

    @consumer.handler(key="id")
    def run(job: dict, tx):
        tx.publish(TOPIC, "now")
        tx.publish(QUEUE, "é" * 40_000)
        tx.publish(Bus("events"), job, detail_type="Job", after=timedelta(minutes=30))

    with time_machine.travel(datetime(2027, 1, 1, tzinfo=UTC), tick=False):
        yield onceward(consumer, QUEUE, TOPIC, Bus("events"))


def write(stack):
    record = {
        "messageId": "m",
        "eventSourceARN": stack.blueprint.find("Queue").arn,
        "body": '{"id": "a"}',
        "messageAttributes": {"onceward-id": {"dataType": "String", "stringValue": "0" * 32}},
    }
    stack.invoke("pinned", {"Records": [record]})
    stack.drain()
    items = stack.client("dynamodb").scan(TableName="idempotency")["Items"]
    (schedule,) = (json.loads(each.body) for each in stack.requests if each.service == "scheduler")
    return {
        "outbox with a hop, a pointer and a delay": next(
            i["outbox"] for i in items if "outbox" in i
        ),
        "delayed message": next(item for item in items if "due_at" in item),
        "its schedule's update": json.loads(schedule["Target"]["Input"]),
    }


def test_this_release_writes_what_is_pinned(stack):
    written = write(stack)
    assert written == {name: ADDED[name] for name in written}


def test_release_1_can_read_every_message_and_has_nowhere_to_send_the_delayed_one():
    outbox = json.loads(ADDED["outbox with a hop, a pointer and a delay"]["S"])
    waiting = json.loads(ADDED["delayed message"]["messages"]["S"])
    assert outbox["version"] == waiting["version"] == 1
    assert all(each.keys() <= FIELDS for each in outbox["messages"] + waiting["messages"])
    nowhere = "onceward:delayed-message-needs-a-newer-relay"
    assert [each["target"] for each in outbox["messages"]] == [TOPIC.arn, QUEUE.url, nowhere]


def test_a_stored_delay_is_honoured(stack):
    item = {"id": {"S": "pinned#a"}, "outbox": ADDED["outbox with a hop, a pointer and a delay"]}
    stack.client("dynamodb").put_item(TableName="idempotency", Item=item)
    stack.drain()
    assert [each.id[32:] for each in stack.published()] == ["-2", "-2"]
    stack.clock.advance(timedelta(minutes=30))
    stack.drain()
    assert [each.body for each in stack.published(Bus("events"))] == ['{"id":"a"}']


def test_a_stored_delayed_message_is_sent_when_its_schedule_fires(stack):
    stack.client("dynamodb").put_item(TableName="idempotency", Item=ADDED["delayed message"])
    stack.drain()
    assert stack.published() == []
    stack.client("dynamodb").update_item(**ADDED["its schedule's update"])
    stack.drain()
    assert [(each.destination, each.detail_type) for each in stack.published()] == [
        ("events", "Job")
    ]
