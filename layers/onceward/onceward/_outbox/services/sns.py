"""Publishing to a `Topic`."""

from __future__ import annotations

from typing import Any

from onceward._aws import sdk
from onceward._outbox.carriers import Entry, size
from onceward._outbox.outgoing import TRACE_ATTRIBUTE, Outgoing, text_attribute
from onceward._outbox.services.base import present
from onceward._outbox.services.messaging import Messaging, attributes_of
from onceward.destinations import Topic

_MAX_MESSAGE_BYTES = 255 * 1024  # SNS's 256 KiB, less our id and trace
_MAX_RAW_ATTRIBUTES = 10


class _Sns(Messaging[Topic]):
    name = "sns"
    destination = Topic
    resource_type = "AWS::SNS::Topic"
    actions = ("Publish",)
    max_bytes = 256 * 1024
    passing = ("KMSThrottling", "KMSThrottlingException")
    closed = ("NotFound", "KMSNotFound")

    def target(self, destination: Topic) -> str:
        return destination.arn

    def problem(self, message: Outgoing) -> str | None:
        attributes = [[name, *value.values()] for name, value in message.attributes.items()]
        if (taken := size([message.body, attributes])) <= _MAX_MESSAGE_BYTES:
            return None
        limit = f"a topic takes {_MAX_MESSAGE_BYTES}"
        return f"it has {taken} bytes, and {limit}: give it a payload_bucket"

    def entry(self, message: Outgoing) -> Entry:
        attributes = attributes_of(message)
        # SNS has no field for an entry's trace. It drops a raw delivery with too many attributes,
        # which a pointer's own attribute could cause, and then the trace gives way.
        if message.trace and len(attributes) < _MAX_RAW_ATTRIBUTES:
            attributes[TRACE_ATTRIBUTE] = text_attribute(message.trace)
        return present(
            Message=message.body,
            MessageAttributes=attributes,
            MessageGroupId=message.group,
            MessageDeduplicationId=message.id if self.is_fifo(message.target) else None,
        )

    def request(self, target: str, entries: list[Entry]) -> Any:
        client = sdk.client(self.name)
        return client.publish_batch(TopicArn=target, PublishBatchRequestEntries=entries)


SNS = _Sns()
