"""The records of how a consumer was deployed, as version-2.json pins them, and in version 3."""

import json
from pathlib import Path

import pytest
from pydantic import BaseModel

from onceward import Consumer

STORED = json.loads((Path(__file__).parent / "version-2.json").read_text())
KINDS = ("consumer record", "queue record")


class Job(BaseModel):
    id: int


def job(message: Job, tx): ...


def rest(message: dict, tx): ...


def pinned(name="pinned", key="id", kind="job"):
    consumer = Consumer(name)
    consumer.handler(type=kind, key=key)(job)
    consumer.handler(key="[tenant, id]")(rest)
    return consumer


def deliver(stack):
    stack.send({"type": "other", "tenant": "t", "id": 1})
    stack.deliver()
    return stack.invocations[-1]


def records(stack):
    found = stack.client("dynamodb").scan(TableName="idempotency")["Items"]
    return sorted((item for item in found if "entries" in item), key=lambda item: item["id"]["S"])


def restored(stack):
    for kind in KINDS:
        stack.client("dynamodb").put_item(TableName="idempotency", Item=STORED[kind])
    return stack


QUEUE = "arn:aws:sqs:us-east-1:123456789012:local-queue"
READER = {
    "queues": [QUEUE],
    "functions": ["local-pinnedFunction"],
    "schemes": {
        "job": [{"prefix": "pinned#job", "key": "id", "key_types": "int"}],
        "": [{"prefix": "pinned", "key": "[tenant, id]", "key_types": "as sent, as sent"}],
    },
    "prefixes": ["pinned", "pinned#job"],
    "type_fields": ["type"],
    "watched": "type",
}


def test_this_release_writes_them_as_pinned(onceward):
    stack = onceward(pinned())
    deliver(stack)
    found = [item | {"entries": json.loads(item["entries"]["S"])} for item in records(stack)]
    common = {"version": {"N": "3"}, "revision": {"N": "1"}}
    assert found == [
        common | {"id": {"S": "onceward:consumer#pinned"}, "entries": [READER]},
        common | {"id": {"S": f"onceward:queue#{QUEUE}"}, "entries": ["pinned"]},
    ]


def test_unchanged_code_accepts_version_2_and_keeps_all_that_it_holds(onceward):
    stack = restored(onceward(pinned()))
    assert deliver(stack).results[0].outcome == "committed"
    consumer, queue = records(stack)
    (before,) = json.loads(STORED["consumer record"]["entries"]["S"])
    added = {"functions": READER["functions"]}
    assert json.loads(consumer["entries"]["S"]) == [before | added]
    assert queue == STORED["queue record"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "new"}, "renamed from 'pinned'"),
        ({"key": "[id]"}, "changed from 'id'"),
        ({"kind": "other"}, "handled without a type"),
    ],
)
def test_changed_code_is_judged_by_them(onceward, change, words):
    assert words in deliver(restored(onceward(pinned(**change)))).results[0].reason
