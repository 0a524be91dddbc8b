"""Keeps a delayed message back until it is due.

A standard queue does that itself, for up to 15 minutes. Any other message waits in an item of the
idempotency table. When it is due, a schedule of EventBridge Scheduler renames the item's
`messages` to `outbox`, and the table's stream brings it back to the relay as an ordinary message.

So the schedule holds no content and sets no limit of size, a relay of any release can send what
comes due, and a schedule that never fires leaves its message where a replay finds it.
"""

from __future__ import annotations

import hashlib
import math
import os
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from botocore.exceptions import ClientError

from onceward._aws import sdk
from onceward._aws.error_codes import error_code
from onceward._outbox import outgoing
from onceward._outbox.outgoing import Outgoing
from onceward._stores.dynamodb.api import relay_items
from onceward._stores.dynamodb.api.layout import DEFAULT, Layout

SERVICE = "scheduler"
PREFIX = "onceward:delayed#"
ROLE_VARIABLE = "ONCEWARD_SCHEDULER_ROLE_ARN"
NO_ROLE = "NoSchedulerRole"
MAX_QUEUE_SECONDS = 900
OVERDUE_SECONDS = 300  # a schedule fires within two minutes of the time that its message is due
_KEPT_SECONDS = 60 * 86400  # after it is due: as long as a usual receipt, for `replay --since`


class Scheduler(NamedTuple):
    table: str
    role: str | None  # what Scheduler assumes to update the table
    layout: Layout = DEFAULT

    @classmethod
    def from_environment(cls, table: str, layout: Layout) -> Scheduler:
        return cls(table, os.environ.get(ROLE_VARIABLE, "").strip() or None, layout)


def needs_schedule(message: Outgoing, seconds: float) -> bool:
    return message.service != "sqs" or message.fifo or seconds > MAX_QUEUE_SECONDS


def entry_of(message: Outgoing, scheduler: Scheduler) -> dict[str, Any]:
    """What `schedule` takes. It is the same whenever it is made, so a repeat finds the first."""
    assert message.due is not None
    # An account's stacks share the names of schedules.
    digest = hashlib.sha256(f"{scheduler.table} {message.due}".encode()).hexdigest()[:8]
    name = f"{message.id}.{digest}"
    # Scheduler promises only the minute, so a time within one could fire up to 59 seconds early.
    minute = datetime.fromtimestamp(math.ceil(message.due / 60_000) * 60, UTC)
    return {
        "table": scheduler.table,
        "layout": scheduler.layout,
        "role": scheduler.role or "",
        "name": f"onceward-{name}",
        "at": minute.strftime("at(%Y-%m-%dT%H:%M:%S)"),
        "item": {
            "id": PREFIX + name,
            "version": outgoing.DELAYED_VERSION,
            "due_at": math.ceil(message.due / 1000),
            "messages": outgoing.encode([replace(message, due=None)]),
        },
    }


def schedule(entry: dict[str, Any]) -> str:
    """Store the message, then make its schedule. Returns the schedule's name."""
    table, layout, item = entry["table"], entry["layout"], entry["item"]
    relay_items.put(table, layout, item)
    release = relay_items.release(
        table, layout, item["id"], outgoing.ATTRIBUTE, item["due_at"] + _KEPT_SECONDS
    )
    partition = entry["role"].removeprefix("arn:").partition(":")[0]
    try:
        sdk.client(SERVICE).create_schedule(
            Name=entry["name"],
            ScheduleExpression=entry["at"],
            FlexibleTimeWindow={"Mode": "OFF"},
            ActionAfterCompletion="DELETE",
            Target={
                "Arn": f"arn:{partition}:scheduler:::aws-sdk:dynamodb:updateItem",
                "RoleArn": entry["role"],
                "Input": release,
                "RetryPolicy": {"MaximumEventAgeInSeconds": 86400, "MaximumRetryAttempts": 185},
            },
        )
    except ClientError as error:
        if error_code(error) != "ConflictException":  # an earlier try has made it
            raise
    return str(entry["name"])
