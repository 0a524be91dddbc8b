"""Turns what a handler publishes into a message that its destination will accept."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import re
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from onceward._json import exact_json, plain
from onceward._outbox import hops, offloading, outgoing
from onceward._outbox.outgoing import Outgoing
from onceward.destinations import Bus, Destination, Queue, Topic
from onceward.errors import InvalidEffect, InvalidMessage, UsageError
from onceward.message import Message

MAX_MESSAGES = 1000
MAX_DELAY = timedelta(days=366)
# A loop that waits this long on each round is a timer, and its hops are counted from 1 again.
_TIMER_SECONDS = 60
_MAX_LAG_SECONDS = 30
_TRACE = re.compile(r"Root=1-[0-9a-f]{8}-[0-9a-f]{24}[ -~]{0,200}")


class Origin(NamedTuple):
    receipt_id: str
    message: Message
    earlier: list[str]  # what it has published so far, encoded

    @property
    def last(self) -> _Staged:
        return next((each for each in self.earlier[-1:] if isinstance(each, _Staged)), _Staged())


class _Staged(str):
    """A message as it is stored. The totals include the messages that were published before it."""

    number = -1  # among all that the run has staged, some of which a savepoint may have dropped
    stored_bytes = len(outgoing.join([])) - 1
    offloaded_bytes = 0
    payload: offloading.Upload | None = None


def seal(staged: list[str]) -> str:
    """The outbox of a handler that has returned. Its large payloads are put in S3 first.

    Uploading only now leaves nothing behind for a run that fails or a savepoint that is dropped,
    and keeps an async handler's event loop free.
    """
    if payloads := [each.payload for each in staged if isinstance(each, _Staged) and each.payload]:
        offloading.upload(payloads)
    return outgoing.join(staged)


def prepare(
    origin: Origin,
    destination: Destination,
    message: Any,
    group: str | None,
    attributes: Mapping[str, str],
    detail_type: str | None,
    after: timedelta | None,
    at: datetime | None,
) -> str:
    """The message as it is stored."""
    if not all(isinstance(text, str) for text in (*attributes, *attributes.values())):
        raise InvalidEffect("a published message's attributes must be strings")
    if not isinstance(group, str | None) or not isinstance(detail_type, str | None):
        raise InvalidEffect("group= and detail_type= must be strings")
    body = _body(message)
    typed = {name: {"DataType": "String", "StringValue": text} for name, text in attributes.items()}
    if isinstance(message, Message) and not isinstance(destination, Bus):
        typed = _forwarded(message) | typed
    typed.pop(outgoing.ID_ATTRIBUTE, None)
    typed.pop(outgoing.TRACE_ATTRIBUTE, None)
    # The message's id sets this commit apart from one under the same key after the receipt expires.
    identity = f"{origin.receipt_id}\n{origin.message.id}\n{origin.last.number + 1}"
    digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32]
    due, is_timer = _delay(after, at, origin.message)
    common: dict[str, Any] = {
        "id": digest if is_timer else hops.next_id(digest, origin.message),
        "due": due,
        "body": body,
        "group": group,
        "attributes": typed,
        "trace": _trace(origin.message),
    }
    match destination:
        case Queue(url):
            prepared = Outgoing(service="sqs", target=url, **common)
        case Topic(arn):
            prepared = Outgoing(service="sns", target=arn, **common)
        case Bus(name, source):
            _require_object(body)
            if plain.is_record(message):
                detail_type = detail_type or type(message).__name__
            source = source or origin.receipt_id.partition("#")[0]
            prepared = Outgoing(
                service="events", target=name, source=source, detail_type=detail_type, **common
            )
        case _:
            raise UsageError("a destination is a Queue(url), a Topic(arn) or a Bus(name)")
    if prepared.fifo and group is None:
        prepared = dataclasses.replace(prepared, group=origin.message.group)
    return _stage(prepared, getattr(destination, "payload_bucket", None), origin)


def _delay(after: object, at: object, received: Message) -> tuple[int | None, bool]:
    """When the message is due, or None for now, and whether it waits as long as a timer.

    `after` counts from this call. Only the run that commits is stored, so an earlier run, or the
    time that the received message spent in its queue, never shortens the wait.
    """
    if after is None and at is None:
        return None, False
    now = time.time()
    if isinstance(after, timedelta) and at is None:
        wait = waited = after.total_seconds()
        if wait < 0:
            raise InvalidEffect("after= is negative: for a time that may have passed, use at=")
    elif isinstance(at, datetime) and after is None:
        if at.utcoffset() is None:
            raise InvalidEffect("at= needs a time zone, as in datetime.now(UTC)")
        wait = at.timestamp() - now
        # `at=tx.time + timedelta(minutes=1)` is a little under a minute away by now.
        lag = now - received.sent_at.timestamp() if received.sent_at else 1
        waited = wait + min(max(lag, 0), _MAX_LAG_SECONDS)
    else:
        raise InvalidEffect("a delay is either after=timedelta(...) or at=datetime(...)")
    if wait > MAX_DELAY.total_seconds():
        raise InvalidEffect(f"a message can be delayed by at most {MAX_DELAY.days} days")
    return math.ceil((now + wait) * 1000) if wait > 0 else None, waited >= _TIMER_SECONDS


def _stage(message: Outgoing, bucket: str | None, origin: Origin) -> _Staged:
    if len(origin.earlier) == MAX_MESSAGES:
        raise InvalidEffect(f"a message can publish at most {MAX_MESSAGES} messages")
    last, payload = origin.last, None
    if bucket and (data := _too_large(message.body, last.stored_bytes)):
        if last.offloaded_bytes + len(data) > offloading.MAX_BYTES:
            raise InvalidEffect(
                f"a message can offload at most {offloading.MAX_BYTES} bytes in all"
            )
        place = f"{origin.receipt_id}\n{last.number + 1}"
        message, payload = offloading.offloaded(message, data, bucket, place)
    message.check()
    staged = _Staged(outgoing.encode_one(message))
    staged.number, staged.payload = last.number + 1, payload
    staged.stored_bytes = last.stored_bytes + len(staged.encode()) + 1
    staged.offloaded_bytes = last.offloaded_bytes + (len(payload.data) if payload else 0)
    if staged.stored_bytes > outgoing.MAX_STORED_BYTES:
        advice = (
            "" if bucket else ": a Queue or Topic with a payload_bucket puts large bodies in S3"
        )
        raise InvalidEffect(
            f"what this message publishes would take {staged.stored_bytes} bytes in its receipt, "
            f"and the limit is {outgoing.MAX_STORED_BYTES}{advice}"
        )
    return staged


def _too_large(body: str, stored_bytes: int) -> bytes | None:
    """The body's bytes, if they belong in S3 and not in a receipt that holds this much."""
    try:
        data = body.encode()
    except UnicodeEncodeError:
        raise InvalidEffect("the published message holds half of a surrogate pair") from None
    room = max(offloading.INLINE_BYTES - stored_bytes, offloading.MIN_BYTES)
    return data if len(data) > room else None


def _trace(message: Message) -> str | None:
    """Only a well-formed one: the destination would refuse the whole message for it."""
    for trace in (
        message.attributes.get(outgoing.TRACE_ATTRIBUTE),
        (message.raw.get("attributes") or {}).get("AWSTraceHeader"),
        os.environ.get("_X_AMZN_TRACE_ID"),
    ):
        if isinstance(trace, str) and _TRACE.fullmatch(trace):
            return trace
    return None


def _body(message: Any) -> str:
    if isinstance(message, Message):
        return message.body
    try:
        return message if isinstance(message, str) else exact_json.encode(message)
    except plain.Refused as error:
        raise InvalidEffect(f"the published message holds {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidEffect(f"this {type(message).__name__} cannot be written as JSON") from error


def is_binary(attribute: Mapping[str, Any]) -> bool:
    """Its type decides: sample events put a placeholder in the value that does not apply."""
    if data_type := attribute.get("dataType"):
        return str(data_type).startswith("Binary")
    return bool(attribute.get("binaryValue"))


def _forwarded(message: Message) -> dict[str, dict[str, str]]:
    attributes = {}
    for name, value in (message.raw.get("messageAttributes") or {}).items():
        kind = "Binary" if is_binary(value) else "String"
        attributes[name] = {
            "DataType": value["dataType"],
            f"{kind}Value": value[f"{kind.lower()}Value"],
        }
    return attributes


def _require_object(body: str) -> None:
    try:
        if body.lstrip().startswith("{") and isinstance(exact_json.decode(body), dict):
            return
    except InvalidMessage:
        pass
    raise InvalidEffect("a bus takes only JSON objects")
