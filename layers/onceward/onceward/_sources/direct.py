"""One message that came by no queue: it goes through the same loop, and its failure is raised."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onceward._aws import telemetry
from onceward._concurrency import jobs
from onceward._core.deadlines import Deadlines
from onceward._core.decoding import records
from onceward._core.decoding.envelopes import Payload
from onceward._core.deliveries import Delivery
from onceward._core.loop import Loop
from onceward._core.outcomes.history import History
from onceward._core.outcomes.settling import Settler
from onceward._core.settings import Settings
from onceward._core.stored import receipts
from onceward._core.tasks import Task
from onceward._sources.sqs.queue import Policies
from onceward.errors import InvalidMessage, OutcomeUnknown, Retry, UsageError
from onceward.outcomes import Outcome

DEFAULT_SECONDS = 30


class Allowance:
    """Stands in for a Lambda context that the caller did not give."""

    def __init__(self) -> None:
        self._end = time.monotonic() + DEFAULT_SECONDS

    def get_remaining_time_in_millis(self) -> int:
        return max(int((self._end - time.monotonic()) * 1000), 0)


class _NoPolicy(Policies):
    def max_receives(self, arn: str) -> None:
        return None


def received(message: Any, offered: Mapping[str, str | None], limit: int) -> Delivery:
    """The message often comes from a client, so no envelope is opened and no pointer followed."""
    # A client that leaves out a header or the body has sent a bad message. The caller is not wrong.
    attributes = {name: text for name, text in offered.items() if text is not None}
    if message is None:
        raise InvalidMessage("the message is missing")
    if not all(isinstance(part, str) for pair in attributes.items() for part in pair):
        raise UsageError("attributes= takes a mapping of strings to strings")
    written = records.written(message, "the caller")
    if len(written.text) > limit:
        raise InvalidMessage(f"the message is larger than max_payload_bytes ({limit})")
    # Its id is new on each retry. So message_id() finds nothing, and cannot serve as a key.
    payload = Payload("", dict(attributes))
    records.fill(payload, written)
    now = time.time()
    record = {
        "messageId": str(uuid.uuid4()),
        "eventSourceARN": "",
        "body": written.text,
        "attributes": {"SentTimestamp": str(int(now * 1000))},
        "messageAttributes": {
            name: {"dataType": "String", "stringValue": text} for name, text in attributes.items()
        },
    }
    return replace(Delivery.of(record, now), given=payload)


def process(settings: Settings, message: Delivery, context: Any) -> Outcome:
    # Only the main thread can be interrupted. From any other, the handler gets a thread of its
    # own, so that the caller has an answer by the deadline even if the handler hangs.
    if threading.current_thread() is not threading.main_thread():
        settings = replace(settings, threaded=True)
    remaining = context.get_remaining_time_in_millis() / 1000
    deadlines, history = Deadlines.of(time.monotonic(), remaining, 1), History(settings)
    settler = Settler(settings, [message], history, _NoPolicy())
    loop = Loop(settings, context, deadlines, history, settler)
    with jobs.deadline(deadlines.commit_by), receipts.always_enabled(), loop.running():
        loop.process([message], last=True, patient=True)
    settings.recent.fade()
    result = message.result
    if result.outcome.acknowledged:
        return result.outcome
    _report_calls(settings, message.tasks[0])
    if result.outcome is Outcome.UNKNOWN:
        raise OutcomeUnknown from result.error
    raise result.error or Retry("time ran out before the message was committed")


def _report_calls(settings: Settings, task: Task) -> None:
    """There is no dead letter to show a call that stands, so an operator has to be told.

    A caller who only ran into another caller's call leaves that to the other one.
    """
    calls = task.calls
    if calls and (calls.claims or task.tries.refusal) and (left := len(calls.standing())):
        details = {"consumer": settings.name, "receipt_id": calls.receipt.key["id"], "count": left}
        telemetry.logger(settings.name).error(
            "Calls left unsettled: see `onceward calls list`", extra=details
        )
        telemetry.emit(settings.name, {"UnsettledCalls": left})
