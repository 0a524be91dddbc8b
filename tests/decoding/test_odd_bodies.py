"""Pointers, placeholders, and bodies that could cost far more than their size."""

import json
from collections.abc import Iterable

import pytest
from pydantic import BaseModel

from onceward import Message
from onceward._core.decoding.handlers import Handler
from onceward._outbox import publishing
from onceward._sources.sqs import bodies
from onceward.errors import InvalidMessage

PLACE = {"s3BucketName": "bucket", "s3Key": "key"}
SIZE = {"dataType": "Number", "stringValue": "300000", "binaryValue": "Base64Str"}


def unwrap(body, **attributes):
    text = body if isinstance(body, str) else json.dumps(body)
    return bodies.unwrap({"messageId": "m", "body": text, "messageAttributes": attributes})[0]


def in_sns(body, **attributes):
    typed = {name: {"Type": "Number", "Value": "300000"} for name in attributes}
    envelope = {"Type": "Notification", "TopicArn": "t", "MessageId": "m"}
    return unwrap(envelope | {"Message": json.dumps(body), "MessageAttributes": typed})


def parse(kind, body):
    def function(message, tx): ...

    function.__annotations__["message"] = kind
    return Handler(function, "test", "id", None).parse(unwrap(body))


@pytest.mark.parametrize("road", [unwrap, in_sns])
@pytest.mark.parametrize(
    ("body", "attributes"),
    [
        (["software.amazon.payloadoffloading.PayloadS3Pointer", PLACE], {}),
        (["com.amazon.sqs.javamessaging.MessageS3Pointer", PLACE], {}),
        (["another.Class", PLACE], {"ExtendedPayloadSize": SIZE}),
        (PLACE, {"SQSLargePayloadSize": SIZE}),
    ],
)
def test_a_pointer_is_not_the_payload(road, body, attributes):
    with pytest.raises(InvalidMessage, match="pointer to a payload in S3"):
        road(body, **attributes)


def test_a_message_about_an_object_is_no_pointer():
    assert unwrap(PLACE).value == PLACE
    assert unwrap({"id": 1}, ExtendedPayloadSize=SIZE).value == {"id": 1}


def test_an_attributes_type_decides_which_value_counts():
    raw = {"dataType": "Binary.gzip", "stringValue": "unused", "binaryValue": "YQ=="}
    assert unwrap("text", n=SIZE, raw=raw).attributes == {"n": "300000", "raw": b"a"}
    message = Message(
        "m", 1, None, None, "", {"messageAttributes": {"n": SIZE, "raw": raw}}, {}, bool
    )
    assert publishing._forwarded(message) == {
        "n": {"DataType": "Number", "StringValue": "300000"},
        "raw": {"DataType": "Binary.gzip", "BinaryValue": "YQ=="},
    }


class Line(BaseModel):
    sku: str
    qty: int


class Order(BaseModel, extra="forbid"):
    id: str
    lines: list[Line] = []
    default: dict[str, Line] = {}
    parts: list["Order"] = []
    settings: dict = {"type": "list"}


@pytest.mark.parametrize(
    "part", [{"lines": [{}] * 2000}, {"default": {str(n): {} for n in range(2000)}}]
)
def test_a_large_body_is_judged_by_its_first_bad_member(part):
    with pytest.raises(InvalidMessage, match="sku: Field required") as caught:
        parse(Order, {"id": "a", "parts": [{"id": "b", **part}]})
    assert caught.value.__cause__.error_count() == 2


def test_a_large_valid_body_is_parsed_as_a_small_one():
    body = {"id": "a", "lines": [{"sku": "a", "qty": "1"}] * 500}
    assert parse(Order, body).message() == Order(**body)


def test_very_many_problems_are_counted_and_not_kept():
    with pytest.raises(InvalidMessage, match="2000 fields") as caught:
        parse(Order, {"id": "a"} | {str(n): 0 for n in range(2000)})
    assert caught.value.__cause__ is caught.value.__context__ is None


def test_exponents_cannot_blow_a_body_up():
    assert parse(dict, '{"id": 1, "n": 1e400}').fingerprint["n"] == 10**400
    with pytest.raises(InvalidMessage, match="exponents"):
        parse(dict, '{"id": 1, "n": [' + ",".join(["1e400"] * 6000) + "]}")


def test_finding_the_key_leaves_other_fields_alone():
    parsed = parse(dict[str, int | Iterable[int]], {"id": 1, "numbers": [1, 2]})
    assert (parsed.key, list(parsed.message()["numbers"])) == (1, [1, 2])
