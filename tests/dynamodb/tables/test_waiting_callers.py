"""A run that has to wait for another's call is not started again and again meanwhile."""

import asyncio
from collections import Counter

import boto3
import pytest

from tests.support import ids, items


async def take(seconds, idempotency_key):
    await asyncio.sleep(seconds)


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
@pytest.mark.parametrize("writes", [False, True])
def test_behind_a_caller_that_read_its_item_with_boto3(consume, writes):
    runs, is_calling = Counter(), asyncio.Event()

    async def slow(idempotency_key):
        is_calling.set()
        await asyncio.sleep(0.3)

    async def handler(message: dict, tx):
        runs[message["id"]] += 1
        if message["id"] == "slow":
            await asyncio.to_thread(client.get_item, TableName="items", Key={"pk": {"S": "z"}})
            return await tx.call("charge", slow)
        await is_calling.wait()
        if writes:
            tx.put(items["z"], {})
        else:
            await tx.get(items["z"])
        return await tx.call("charge", take, 0)

    stack, client = consume(handler), boto3.client("dynamodb")
    stack.send(*ids("slow", "other"))
    assert stack.deliver().outcomes == ["committed"] * 2
    assert runs["other"] <= 3


def test_while_two_others_wait_for_each_other(consume):
    runs = Counter()

    async def handler(message: dict, tx):
        runs[name := message["id"]] += 1
        if name == "rival":
            await tx.call("first", take, 0.1)
        await tx.get(items[{"a": "x", "b": "y"}.get(name, "shared")])
        await tx.call("charge", take, {"slow": 0.7, "a": 0.15, "b": 0.25, "rival": 0}[name])
        for written in {"a": ["y"], "b": ["x", "shared"]}.get(name, []):
            tx.put(items[written], {"n": 1})

    stack = consume(handler)
    stack.send(*ids("slow", "a", "b", "rival"))
    assert stack.deliver().outcomes[3] == "committed"
    assert runs["rival"] <= 5
