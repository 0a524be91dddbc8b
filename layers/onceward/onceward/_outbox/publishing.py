"""Turns what a handler publishes into a message that its destination will accept."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from onceward._data import exact_json, plain
from onceward._outbox import outgoing
from onceward._outbox.outgoing import Outgoing
from onceward.destinations import Bus, Destination, Queue, Topic
from onceward.errors import InvalidEffect, InvalidMessage, UsageError
from onceward.message import Message, system_attribute

MAX_MESSAGES = 1000
_TRACE = re.compile(r"Root=1-[0-9a-f]{8}-[0-9a-f]{24}[ -~]{0,200}")


class Origin(NamedTuple):
    receipt_id: str
    message: Message
    earlier: list[str]  # what it has published so far, encoded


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
    if after is not None or at is not None:
        raise InvalidEffect("this release cannot delay a message")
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
    identity = f"{origin.receipt_id}\n{origin.message.id}\n{len(origin.earlier)}"
    common: dict[str, Any] = {
        "id": hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32],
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
    try:
        prepared.check()
    except InvalidEffect as error:
        # A reply address comes from the message. Between backticks, a name is logged only if the
        # program or its environment spells it.
        text = str(error).replace(f" {prepared.target}:", f" `{prepared.target}`:", 1)
        raise InvalidEffect(text) from None
    return _within_limits(outgoing.encode_one(prepared), origin.earlier)


def _trace(message: Message) -> str | None:
    """Only a well-formed one: the destination would refuse the whole message for it."""
    for trace in (
        message.attributes.get(outgoing.TRACE_ATTRIBUTE),
        system_attribute(message.raw, "AWSTraceHeader"),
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


def _within_limits(encoded: str, earlier: list[str]) -> str:
    if len(earlier) == MAX_MESSAGES:
        raise InvalidEffect(f"a message can publish at most {MAX_MESSAGES} messages")
    size = len(outgoing.join([*earlier, encoded]).encode())
    if size > outgoing.MAX_STORED_BYTES:
        raise InvalidEffect(
            f"what this message publishes would take {size} bytes in its receipt, "
            f"and the limit is {outgoing.MAX_STORED_BYTES}"
        )
    return encoded
