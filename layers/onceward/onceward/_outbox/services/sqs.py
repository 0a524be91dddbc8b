"""Publishing to a `Queue`."""

from __future__ import annotations

import math
from typing import Any

from onceward._aws import sdk
from onceward._outbox.carriers import Entry
from onceward._outbox.outgoing import Outgoing, text_attribute
from onceward._outbox.services.base import present
from onceward._outbox.services.messaging import Messaging, attributes_of
from onceward.destinations import Queue

MAX_DELAY_SECONDS = 900


class _Sqs(Messaging[Queue]):
    name = "sqs"
    destination = Queue
    resource_type = "AWS::SQS::Queue"
    actions = ("SendMessage",)
    max_bytes = 1024 * 1024
    # SQS has two spellings for most errors, one for each of its protocols.
    passing = ("KmsThrottled", "KMS.ThrottlingException")
    closed = ("QueueDoesNotExist", "AWS.SimpleQueueService.NonExistentQueue", "KmsNotFound")

    def target(self, destination: Queue) -> str:
        return destination.url

    def entry(self, message: Outgoing) -> Entry:
        return queue_entry(
            message.body,
            attributes=attributes_of(message),
            group=message.group,
            deduplication_id=message.id if self.is_fifo(message.target) else None,
            trace=message.trace,
        )

    def longest_wait(self, target: str) -> float:
        return 0 if self.is_fifo(target) else MAX_DELAY_SECONDS

    def delayed(self, entry: Entry, seconds: float) -> Entry:
        return entry | {"DelaySeconds": math.ceil(seconds)}

    def size(self, entry: Entry) -> int:
        return super().size({name: part for name, part in entry.items() if name != "DelaySeconds"})

    def request(self, target: str, entries: list[Entry]) -> Any:
        return sdk.client(self.name).send_message_batch(QueueUrl=target, Entries=entries)


SQS = _Sqs()


def queue_entry(
    body: str,
    *,
    attributes: Entry | None = None,
    group: str | None = None,
    deduplication_id: str | None = None,
    trace: str | None = None,
) -> Entry:
    return present(
        MessageBody=body,
        MessageAttributes=attributes,
        MessageGroupId=group,
        MessageDeduplicationId=deduplication_id,
        MessageSystemAttributes=trace and {"AWSTraceHeader": text_attribute(trace)},
    )
