"""Requests to the consumer's own queue: its redrive policy, and when its messages come back.

All of it is best effort. A failure here never changes what is acknowledged.
"""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from onceward._aws import sdk
from onceward._aws.error_codes import error_code
from onceward._concurrency import jobs, resending
from onceward._core.deliveries import Delivery

MAX_ENTRIES = 10

ErrorCodes = dict[Delivery, str]


def _request(arn: str, operation: str, **parameters: Any) -> Any:
    *_, account, name = arn.split(":")
    url = f"{sdk.client('sqs').meta.endpoint_url.rstrip('/')}/{account}/{name}"
    return sdk.request("sqs", operation, QueueUrl=url, **parameters)


def max_receives(arn: str) -> int | None:
    """The queue's maxReceiveCount, or None if it has none or it cannot be read."""

    def read() -> int:
        found = _request(arn, "get_queue_attributes", AttributeNames=["RedrivePolicy"])
        return int(json.loads(found["Attributes"]["RedrivePolicy"])["maxReceiveCount"])

    # SQS may be unreachable, so most of the time left is kept for the messages.
    with jobs.deadline(time.monotonic() + jobs.time_left() / 4):
        (limit,) = jobs.parallel([read])
    return None if isinstance(limit, Exception) else limit


def update(
    delays: Mapping[Delivery, int], done: Sequence[Delivery]
) -> tuple[ErrorCodes, ErrorCodes]:
    """Set when messages come back, and delete those that are done. Returns what failed of each."""
    timeouts = {message: {"VisibilityTimeout": delay} for message, delay in delays.items()}
    # A message whose delete fails comes back at worst as a duplicate, so the deletes go last.
    batches = [
        *_batches("change_message_visibility_batch", timeouts),
        *_batches("delete_message_batch", {message: {} for message in done}),
    ]
    unset, undeleted = ErrorCodes(), ErrorCodes()
    ends = jobs.parallel([partial(resending.until_done, b.send, b.entries) for b in batches])
    for batch, end in zip(batches, ends, strict=True):
        why = error_code(end) if isinstance(end, Exception) else "Unprocessed"
        for message, code in batch.left.items():
            (unset if message in delays else undeleted)[message] = code or why
    return unset, undeleted


class _Batch:
    """One batch request. `left` is what SQS has not accepted, however the request ends."""

    def __init__(self, operation: str, entries: dict[Delivery, dict[str, Any]]) -> None:
        self._operation, self.entries = operation, entries
        self.left = dict.fromkeys(entries, "")  # with SQS's error code, if it gave one

    def send(self, messages: list[Delivery]) -> list[Delivery]:
        """Returns those that failed through no fault of their own."""
        entries = [
            {"Id": str(at), "ReceiptHandle": each.raw.get("receiptHandle"), **self.entries[each]}
            for at, each in enumerate(messages)
        ]
        reply = _request(messages[0].origin, self._operation, Entries=entries)
        failed = {messages[int(entry["Id"])]: entry for entry in reply.get("Failed") or ()}
        earlier = {each: code for each, code in self.left.items() if each not in messages}
        self.left = earlier | {each: entry.get("Code", "") for each, entry in failed.items()}
        return [each for each, entry in failed.items() if not entry.get("SenderFault")]


def _batches(operation: str, entries: Mapping[Delivery, dict[str, Any]]) -> list[_Batch]:
    by_queue: dict[str, list[tuple[Delivery, dict[str, Any]]]] = {}
    for pair in entries.items():
        by_queue.setdefault(pair[0].origin, []).append(pair)
    return [
        _Batch(operation, dict(pairs[at : at + MAX_ENTRIES]))
        for pairs in by_queue.values()
        for at in range(0, len(pairs), MAX_ENTRIES)
    ]
