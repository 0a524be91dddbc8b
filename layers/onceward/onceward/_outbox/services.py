"""One batch request to SQS, SNS or EventBridge: its entries, its limits and its reply."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onceward._aws import sdk
from onceward._outbox import delays
from onceward._outbox.outgoing import ID_ATTRIBUTE, ID_RESOURCE, TRACE_ATTRIBUTE, Outgoing

Entry = dict[str, Any]

MAX_ENTRIES = 10
MAX_BYTES = {"sqs": 1024 * 1024, "sns": 256 * 1024, "events": 999_999}
MAX_ATTRIBUTES = 10
_PASSING = ("Throttl", "Internal", "Unavailable", "TransactionConflict")


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an entry was not accepted. The error's text is left out, as it can quote the message."""

    code: str
    lasting: bool  # sending it again would fail in the same way


def entry_of(message: Outgoing, wait: float = 0) -> Entry:
    """Only a standard queue can be asked to `wait`, in seconds."""
    if message.service == "events":
        return _present(
            EventBusName=message.target,
            Source=message.source,
            DetailType=message.detail_type,
            Detail=message.body,
            Resources=[ID_RESOURCE + message.id],
            TraceHeader=message.trace,
        )
    attributes = {name: _decoded(value) for name, value in message.attributes.items()}
    attributes[ID_ATTRIBUTE] = _text(message.id)
    if message.service == "sqs":
        return queue_entry(
            message.body,
            attributes=attributes,
            group=message.group,
            deduplication_id=message.id if message.fifo else None,
            trace=message.trace,
        ) | _present(DelaySeconds=math.ceil(wait))
    # SNS has no field for an entry's trace. It drops a raw delivery with too many attributes, which
    # a pointer's own attribute could cause, and then the trace gives way.
    if message.trace and len(attributes) < MAX_ATTRIBUTES:
        attributes[TRACE_ATTRIBUTE] = _text(message.trace)
    return _present(
        Message=message.body,
        MessageAttributes=attributes,
        MessageGroupId=message.group,
        MessageDeduplicationId=message.id if message.fifo else None,
    )


def queue_entry(
    body: str,
    *,
    attributes: Entry | None = None,
    group: str | None = None,
    deduplication_id: str | None = None,
    trace: str | None = None,
) -> Entry:
    return _present(
        MessageBody=body,
        MessageAttributes=attributes,
        MessageGroupId=group,
        MessageDeduplicationId=deduplication_id,
        MessageSystemAttributes=trace and {"AWSTraceHeader": _text(trace)},
    )


def size(value: Any) -> int:
    """An entry's size in bytes. Field names count too, so the service never counts more."""
    if isinstance(value, dict):
        return sum(size(k) + size(member) for k, member in value.items() if k != "DelaySeconds")
    if isinstance(value, list):
        return sum(map(size, value))
    return len(value if isinstance(value, bytes) else value.encode())


def confirm(service: str, target: str) -> None:
    """PutEvents reports success for a bus that does not exist, so look the bus up first."""
    if service == "events":
        sdk.client("events").describe_event_bus(Name=target)


def send(service: str, target: str, entries: Sequence[Entry]) -> list[str | Failure]:
    """One request. For each entry, the id that the service gave it, or why it gave none."""
    if service == delays.SERVICE:
        return [delays.schedule(entry) for entry in entries]
    client = sdk.client(service)
    results: dict[int, str | Failure] = {}
    if service == "events":
        for index, event in enumerate(client.put_events(Entries=list(entries))["Entries"]):
            if event.get("ErrorCode"):
                results[index] = _failure(event["ErrorCode"], senders_fault=True)
            elif event.get("EventId"):
                results[index] = event["EventId"]
    else:
        numbered = [{"Id": str(index), **entry} for index, entry in enumerate(entries)]
        if service == "sqs":
            reply = client.send_message_batch(QueueUrl=target, Entries=numbered)
        else:
            reply = client.publish_batch(TopicArn=target, PublishBatchRequestEntries=numbered)
        for sent in reply.get("Successful", ()):
            results[int(sent["Id"])] = sent["MessageId"]
        for failed in reply.get("Failed", ()):
            results[int(failed["Id"])] = _failure(failed["Code"], failed["SenderFault"])
    unanswered = Failure("MissingFromReply", lasting=False)
    return [results.get(index, unanswered) for index in range(len(entries))]


def _failure(code: str, senders_fault: bool) -> Failure:
    return Failure(code, lasting=senders_fault and not is_passing(code))


def is_passing(code: str) -> bool:
    """Whether an error is temporary.

    The services spell these codes differently, and mark some of them, such as KMSThrottling, as
    the sender's fault. So this looks for a word in the code.
    """
    return any(word in code for word in _PASSING)


def _present(**fields: Any) -> Entry:
    return {name: value for name, value in fields.items() if value}


def _text(value: str) -> Entry:
    return {"DataType": "String", "StringValue": value}


def _decoded(attribute: dict[str, str]) -> Entry:
    if "BinaryValue" in attribute:
        return {**attribute, "BinaryValue": base64.b64decode(attribute["BinaryValue"])}
    return attribute
