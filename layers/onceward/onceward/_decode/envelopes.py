"""Finds the messages inside what SNS, EventBridge and S3 put on a queue."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from aws_lambda_powertools.utilities.data_classes import EventBridgeEvent, S3Event
from aws_lambda_powertools.utilities.data_classes.sns_event import SNSMessage

from onceward._data import exact_json
from onceward._outbox import outgoing
from onceward._outbox.publishing import is_binary
from onceward.errors import InvalidMessage

MAX_BODY_CHARACTERS = 1024 * 1024  # SQS allows as many bytes
MAX_RECORDS = 1000
MAX_ENVELOPES = 4
_SNS_FIELDS = {"Type", "TopicArn", "MessageId", "Message"}
_EVENTBRIDGE_FIELDS = {"id", "source", "detail-type", "detail"}
# The extended clients put a large body in S3, and send one of these in its place.
_POINTER_CLASSES = (
    "software.amazon.payloadoffloading.PayloadS3Pointer",
    "com.amazon.sqs.javamessaging.MessageS3Pointer",
)
_POINTER_ATTRIBUTES = {"ExtendedPayloadSize", "SQSLargePayloadSize"}


@dataclass(slots=True)
class Payload:
    """One message for a handler, and what its envelopes said about it."""

    message_id: str
    attributes: dict[str, str | bytes] = field(default_factory=dict)
    value: Any = None
    text: str | None = None  # None where it was part of its envelope's JSON
    not_json: InvalidMessage | None = None
    event_id: str | None = None
    detail_type: str | None = None
    size: int = 0  # roughly, in characters

    def read(self, text: str) -> None:
        self.text, self.value = text, None
        try:
            self.value = exact_json.decode(text)
        except InvalidMessage as error:
            self.not_json = error  # no fault if the handler takes text


def unwrap(record: Mapping[str, Any]) -> list[Payload]:
    """Usually one payload. S3 can send several, and its test event has none."""
    if len(record["body"]) > MAX_BODY_CHARACTERS:
        raise InvalidMessage("the body is larger than 1 MiB")
    payload = Payload(record["messageId"], size=len(record["body"]))
    for name, value in (record.get("messageAttributes") or {}).items():
        payload.attributes[name] = (
            _decoded(value.get("binaryValue")) if is_binary(value) else value.get("stringValue")
        )
    payload.read(record["body"])
    for _ in range(MAX_ENVELOPES):
        if not (_open_sns(payload) or _open_eventbridge(payload)):
            break
    if _is_pointer(payload):
        raise InvalidMessage(
            "the body is an extended client's pointer to a payload in S3, which is not fetched"
        )
    if isinstance(published := payload.attributes.get(outgoing.ID_ATTRIBUTE), str):
        payload.event_id = published
    return _open_s3(payload)


def _decoded(text: Any) -> bytes:
    try:
        return base64.b64decode(text)
    except (TypeError, ValueError):
        raise InvalidMessage("a binary attribute is not Base64") from None


def _is_pointer(payload: Payload) -> bool:
    # The attribute alone proves nothing: a forwarder may have fetched the payload and kept it.
    match payload.value:
        case [str(name), {"s3BucketName": _, "s3Key": _}]:
            return name in _POINTER_CLASSES or _is_marked(payload)
        case {"s3BucketName": _, "s3Key": _}:
            return _is_marked(payload)
    return False


def _is_marked(payload: Payload) -> bool:
    return not _POINTER_ATTRIBUTES.isdisjoint(payload.attributes)


def _has(payload: Payload, names: set[str]) -> bool:
    return isinstance(payload.value, dict) and names <= payload.value.keys()


def _open_sns(payload: Payload) -> bool:
    if not _has(payload, _SNS_FIELDS):
        return False
    notification = SNSMessage(payload.value)
    if notification.get_type != "Notification" or not isinstance(notification.message, str):
        return False
    for name, value in (notification.get("MessageAttributes") or {}).items():
        binary = value["Type"] == "Binary"
        payload.attributes[name] = _decoded(value["Value"]) if binary else value["Value"]
    payload.event_id = notification.message_id
    payload.read(notification.message)
    return True


def _open_eventbridge(payload: Payload) -> bool:
    if not _has(payload, _EVENTBRIDGE_FIELDS):
        return False
    event = EventBridgeEvent(payload.value)
    payload.event_id, payload.detail_type = event.get_id, event.detail_type
    for resource in event.get("resources") or ():
        if str(resource).startswith(outgoing.ID_RESOURCE):
            payload.event_id = resource.removeprefix(outgoing.ID_RESOURCE)
    payload.value, payload.text = event.detail, None
    return True


def _open_s3(payload: Payload) -> list[Payload]:
    body = payload.value
    if not isinstance(body, dict):
        return [payload]
    if body.get("Event") == "s3:TestEvent" and body.get("Service") == "Amazon S3":
        return []
    records = body.get("Records")
    if not (isinstance(records, list) and records and all(map(_is_from_s3, records))):
        return [payload]
    if len(records) > MAX_RECORDS:
        raise InvalidMessage(f"the notification has more than {MAX_RECORDS} records")
    payloads = []
    for index, record in enumerate(S3Event(body).records):
        suffix = f"#{index}" if index else ""  # each record needs a receipt of its own
        event_id = payload.event_id and payload.event_id + suffix
        part = Payload(payload.message_id + suffix, payload.attributes, record.raw_event)
        part.event_id, part.size = event_id, payload.size // len(records)
        payloads.append(part)
    return payloads


def _is_from_s3(record: Any) -> bool:
    return isinstance(record, dict) and record.get("eventSource") == "aws:s3"
