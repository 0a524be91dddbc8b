"""The shortcut sends and returns just what botocore would."""

import boto3
import pytest
from boto3.dynamodb.conditions import Attr
from boto3.dynamodb.types import TypeSerializer

from onceward._aws import sdk
from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.api import wire
from tests.support import count, items

# In Base64, these bytes have both characters in which the standard and URL alphabets differ.
BYTES = b"\xfb\xff"
ITEM = values.stored({"pk": "é\n", "B": BYTES, "BS": {b"a"}, "m": {"B": [b"b", None, 1]}}, "item")


@pytest.fixture
def both(consume):
    """Makes a request with our client and with a plain one. Both must send the same."""
    stack = consume(count)
    ours = {name: wire.to_wire(value) for name, value in ITEM.items()}
    forms = (
        (sdk.client("dynamodb"), ours),
        (boto3.client("dynamodb"), TypeSerializer().serialize(ITEM)["M"]),
    )

    def make(operation, parameters):
        replies = [getattr(client, operation)(**parameters(item)) for client, item in forms]
        sent = [dict(request.params) for request in stack.requests[-2:]]
        tokens = [each.pop("ClientRequestToken", None) for each in sent]
        assert all(tokens) == (operation == "transact_write_items")
        assert sent[0] == sent[1]
        return replies

    return make


def test_binary_values_and_attributes_named_like_them(both):
    def key(item):
        return {"pk": item["pk"]}

    both(
        "transact_write_items",
        lambda item: {"TransactItems": [{"Put": {"TableName": "items", "Item": item}}]},
    )
    many = both("batch_get_item", lambda item: {"RequestItems": {"items": {"Keys": [key(item)]}}})
    one = both("get_item", lambda item: {"TableName": "items", "Key": key(item)})
    found = [reply["Responses"]["items"][0] for reply in many] + [reply["Item"] for reply in one]
    assert list(map(wire.from_wire, found)) == [ITEM] * 4


def test_single_and_batched_writes(both):
    def if_not(item):
        return {"ConditionExpression": "pk <> :b", "ExpressionAttributeValues": {":b": item["B"]}}

    both("put_item", lambda item: {"TableName": "items", "Item": item, **if_not(item)})
    both(
        "batch_write_item",
        lambda item: {"RequestItems": {"items": [{"PutRequest": {"Item": item}}]}},
    )
    both(
        "delete_item",
        lambda item: {
            "TableName": "items",
            "Key": {"pk": item["pk"]},
            "ConditionExpression": "attribute_not_exists(B) OR B = :b",
            "ExpressionAttributeValues": {":b": item["B"]},
        },
    )
    assert wire.to_wire(ITEM["B"]) == {"B": "+/8="}


def test_text_that_cannot_be_sent_fails_only_its_own_message(consume):
    def check(message: dict, tx):
        tx.put(items[message["id"]], {}, condition=Attr(message["name"]).not_exists())

    stack = consume(check)
    stack.send('{"id": "a", "name": "\\ud800"}', {"id": "b", "name": "n"})
    invocation = stack.deliver()
    assert invocation.outcomes == ["poison", "committed"]
    assert "Unicode" in invocation.results[0].reason
