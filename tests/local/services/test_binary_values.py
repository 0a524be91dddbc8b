"""Bytes are the same bytes, whether a test seeds them or a request writes them."""

import pytest
from botocore.exceptions import ClientError

from onceward import Table
from tests.support import items

RAW = b"\0\xffx"
SHAPES = [RAW, {RAW, b"y"}, [1, RAW], {"deep": [{"one": RAW, "set": {RAW}}]}]
BLOBS = Table("blobs", key="digest")


def copy(message: dict, tx):
    tx.put(items["copy"], {"value": tx.get(items["a"])["value"]})


def cancel_a_write(stack, table, key):
    """A transaction that changes the item and is then undone."""
    change = {"TableName": table, "Key": key, "UpdateExpression": "REMOVE #v"}
    change["ExpressionAttributeNames"] = {"#v": "value"}
    check = {"TableName": "items", "Key": {"pk": {"S": "absent"}}}
    check["ConditionExpression"] = "attribute_exists(pk)"
    with pytest.raises(ClientError, match="ConditionalCheckFailed"):
        stack.client("dynamodb").transact_write_items(
            TransactItems=[{"Update": change}, {"ConditionCheck": check}]
        )


@pytest.mark.parametrize("undone", [False, True])
@pytest.mark.parametrize("value", SHAPES)
def test_a_handler_reads_and_guards_seeded_bytes(consume, value, undone):
    stack = consume(copy)
    stack.seed(items, {"pk": "a", "value": value})
    if undone:
        cancel_a_write(stack, "items", {"pk": {"S": "a"}})
    stack.send({"id": "m"})
    assert stack.deliver().outcomes == ["committed"]
    assert stack.item(items, "copy")["value"] == value


@pytest.mark.parametrize("value", SHAPES)
def test_a_guard_notices_that_the_bytes_changed(consume, value):
    stack = consume(copy)
    stack.seed(items, {"pk": "a", "value": b"old"})

    def change_first(request, send):
        stack.seed(items, {"pk": "a", "value": value})
        return send()

    stack.inject(change_first, "TransactWriteItems")
    stack.send({"id": "m"})
    assert stack.deliver().outcomes == ["committed"]
    assert stack.item(items, "copy")["value"] == value


def test_an_item_with_a_binary_key_is_found_and_its_cancelled_write_is_undone(consume):
    stack = consume(copy, BLOBS, key_types={"digest": "B"})
    stack.seed(BLOBS, {"digest": RAW, "value": 1})
    key = {"digest": {"B": RAW}}
    cancel_a_write(stack, "blobs", key)
    assert stack.client("dynamodb").get_item(TableName="blobs", Key=key)["Item"]["value"]
    assert stack.items(BLOBS) == [stack.item(BLOBS, RAW)] == [{"digest": RAW, "value": 1}]
