"""The records of how a consumer was deployed, as version-2.json pins them."""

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


def test_this_release_writes_them_as_pinned(onceward):
    stack = onceward(pinned())
    deliver(stack)
    assert records(stack) == [STORED[kind] for kind in KINDS]


def test_unchanged_code_accepts_them_without_a_write(onceward):
    invocation = deliver(restored(onceward(pinned())))
    assert invocation.results[0].outcome == "committed"
    assert "PutItem" not in [request.operation for request in invocation.requests]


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
