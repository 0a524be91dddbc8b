"""The consumer's own queue: its redrive policy, and when its messages come back.

All of it is best effort. A failure here never changes what is acknowledged.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from onceward._aws import sdk
from onceward._concurrency import jobs, resending

MAX_ENTRIES = 10


def _request(arn: str, operation: str, **parameters: Any) -> Any:
    *_, account, name = arn.split(":")
    url = f"{sdk.client('sqs').meta.endpoint_url.rstrip('/')}/{account}/{name}"
    return sdk.request("sqs", operation, QueueUrl=url, **parameters)


class Policies:
    """Each queue's maxReceiveCount, or None where it has none or it cannot be read.

    It is read again in each invocation that needs it. FIFO followers may pass a message on its
    last receive, so an outdated limit could break their order.
    """

    def __init__(self) -> None:
        self._limits: dict[str, int | None] = {}

    def max_receives(self, arn: str) -> int | None:
        if arn not in self._limits:
            # SQS may be unreachable, so most of the time left is kept for the messages.
            with jobs.deadline(time.monotonic() + jobs.time_left() / 4):
                (limit,) = jobs.parallel([partial(_max_receives, arn)])
            self._limits[arn] = None if isinstance(limit, Exception) else limit
        return self._limits[arn]

    def is_last(self, arn: str, receive_count: int) -> bool:
        limit = self.max_receives(arn)
        return limit is not None and receive_count >= limit


def _max_receives(arn: str) -> int:
    found = _request(arn, "get_queue_attributes", AttributeNames=["RedrivePolicy"])
    return int(json.loads(found["Attributes"]["RedrivePolicy"])["maxReceiveCount"])


class Batch:
    """A job that sends one batch request. `left` is what SQS has not accepted, however it ends."""

    def __init__(self, arn: str, operation: str, entries: list[dict[str, Any]]) -> None:
        self._arn, self._operation, self._entries = arn, operation, entries
        self.left = {entry["Id"]: "" for entry in entries}  # with SQS's error code, if it gave one

    def __call__(self) -> None:
        resending.until_done(self._send, self._entries)

    def _send(self, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the entries that failed through no fault of their own."""
        failed = _request(self._arn, self._operation, Entries=entries).get("Failed") or ()
        sent = {entry["Id"] for entry in entries}
        earlier = {id: code for id, code in self.left.items() if id not in sent}
        self.left = earlier | {entry["Id"]: entry.get("Code", "") for entry in failed}
        again = {entry["Id"] for entry in failed if not entry.get("SenderFault")}
        return [entry for entry in entries if entry["Id"] in again]


def requests(operation: str, entries: Sequence[tuple[str, dict[str, Any]]]) -> list[Batch]:
    """Jobs that apply a batch operation to entries, each given with its queue's ARN.

    An entry's id is its index in `entries`.
    """
    by_queue: dict[str, list[dict[str, Any]]] = {}
    for index, (arn, entry) in enumerate(entries):
        by_queue.setdefault(arn, []).append({"Id": str(index), **entry})
    return [
        Batch(arn, operation, found[at : at + MAX_ENTRIES])
        for arn, found in by_queue.items()
        for at in range(0, len(found), MAX_ENTRIES)
    ]
