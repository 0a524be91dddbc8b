"""What format version 3 stores about a message that is given up, or that paused its batch."""

from datetime import UTC, datetime

import pytest
import time_machine

from onceward import Consumer, Pause

QUEUE = "arn:aws:sqs:us-east-1:123456789012:local-queue.fifo"
RECEIPT = "pinned#6067924ae1b1832abce3d12fe83755a9"
FENCE = {
    "id": {"S": RECEIPT},
    "status": {"S": "INPROGRESS"},
    "in_progress_expiration": {"N": "1"},
    "expiration": {"N": "1803945600"},
    "calls": {"M": {}},
    "time": {"N": "1798000000123"},
    "fingerprint": {"S": "9695a237edd5790f7f56b75a034e7fe4"},
    "given_up": {"S": f"{QUEUE} m"},
}


@pytest.fixture
def stack(onceward):
    consumer = Consumer("pinned")

    @consumer.handler(key="id")
    def run(message: dict, tx):
        raise Pause(after=600)

    with time_machine.travel(datetime(2027, 1, 1, tzinfo=UTC), tick=False):
        yield onceward(consumer, fifo=True, max_receives=1)


def fail(stack, name):
    attributes = {"SentTimestamp": "1798000000123", "MessageGroupId": "g"}
    record = {"messageId": name, "eventSourceARN": QUEUE, "body": '{"id": "a"}'}
    stack.invoke("pinned", {"Records": [record | {"attributes": attributes}]})


def get(stack, id):
    key = {"id": {"S": id}}
    return stack.client("dynamodb").get_item(TableName="idempotency", Key=key)["Item"]


def test_this_release_writes_them_as_pinned(stack):
    fail(stack, "m")
    fence = get(stack, RECEIPT)
    assert fence.pop("revision")["S"]
    assert fence == FENCE
    assert get(stack, "onceward:failure#m")["paused"] == {"BOOL": True}


def test_a_fence_of_two_messages_is_written_as_pinned(stack):
    fail(stack, "earlier")
    fail(stack, "m")
    fence = get(stack, RECEIPT)
    assert fence.pop("revision")["S"]
    assert fence == FENCE | {"given_up_earlier": {"M": {"d111508cd6a1ea19": {"N": "1798761600"}}}}
