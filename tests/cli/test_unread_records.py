"""A record that could not be read is never taken for one that does not exist."""

import json

import pytest

from onceward import Consumer, Poison
from onceward.local import Response
from onceward.local.faults import error

RECEIPT = "shop#" + "0" * 32


def refused(request, send):
    return error(request, "AccessDeniedException")


def unprocessed(request, send):
    reply = {"Responses": {}, "UnprocessedKeys": request.params["RequestItems"]}
    return Response(200, json.dumps(reply).encode())


@pytest.mark.parametrize("fault", [refused, unprocessed])
def test_each_command_stops(onceward, cli, fault):
    consumer = Consumer("shop")

    @consumer.handler(key="id")
    def refuse(message: dict, tx):
        raise Poison("no")

    stack = onceward(consumer, max_receives=1)
    stack.send({"id": 1})
    stack.drain(dead_letters=1)
    stack.inject(fault, "BatchGetItem", times=None, outside=True)
    for line in ("dlq redrive", "receipt shop 1", f"calls list --receipt {RECEIPT}"):
        ran = cli(line)
        assert (ran.code, ran.out) == (2, "")
        assert ran.err.startswith("onceward: cannot read the table")
    assert (stack.waiting(), len(stack.dead_letters())) == ([], 1)
