"""The shortcut sends and returns just what botocore would."""

import boto3

from onceward._aws import sdk
from onceward._data import values
from onceward._dynamodb import wire
from tests.support import count

ITEM = values.stored(
    {"pk": "é\n", "B": b"\0\xff", "BS": {b"a"}, "m": {"B": [b"b", None, 1]}}, "item"
)
WIRE = {name: wire.to_wire(value) for name, value in ITEM.items()}


def test_binary_values_and_attributes_named_like_them(consume):
    stack = consume(count)
    writes = [{"Put": {"TableName": "items", "Item": WIRE}}]
    reads = {"items": {"Keys": [{"pk": WIRE["pk"]}], "ConsistentRead": True}}
    found = []
    for client in (sdk.client("dynamodb"), boto3.client("dynamodb")):
        client.transact_write_items(TransactItems=writes)
        reply = client.batch_get_item(RequestItems=reads)
        write, read = (dict(request.params) for request in stack.requests[-2:])
        assert write.pop("ClientRequestToken")
        found.append((write, read, reply["Responses"], reply["UnprocessedKeys"]))
    assert found[0] == found[1]
    assert wire.from_wire(found[0][2]["items"][0]) == ITEM


def test_single_and_batched_puts(consume):
    stack = consume(count)
    condition = {"ConditionExpression": "pk <> :b", "ExpressionAttributeValues": {":b": WIRE["B"]}}
    for client in (sdk.client("dynamodb"), boto3.client("dynamodb")):
        client.put_item(TableName="items", Item=WIRE, **condition)
        client.batch_write_item(RequestItems={"items": [{"PutRequest": {"Item": WIRE}}]})
    sent = [dict(request.params) for request in stack.requests[-4:]]
    assert sent[:2] == sent[2:]
    assert sent[0]["Item"]["B"] == {"B": "AP8="}
