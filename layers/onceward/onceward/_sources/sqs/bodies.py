"""The body and the attributes of one record of an SQS event."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onceward._core.decoding import envelopes
from onceward._core.decoding.envelopes import Payload
from onceward._outbox.publishing import is_binary
from onceward.errors import InvalidMessage

MAX_CHARACTERS = 1024 * 1024  # SQS allows as many bytes


def opened(record: Mapping[str, Any]) -> Payload:
    """What is inside its envelopes. It may be a pointer."""
    if len(record["body"]) > MAX_CHARACTERS:
        raise InvalidMessage("the body is larger than 1 MiB")
    payload = Payload(record["messageId"], envelopes=((envelopes.SQS_RECORD, record),))
    try:
        for name, value in (record.get("messageAttributes") or {}).items():
            binary = is_binary(value)
            payload.attributes[name] = (
                envelopes.binary(value.get("binaryValue")) if binary else value.get("stringValue")
            )
    except envelopes.MALFORMED:
        raise InvalidMessage(envelopes.IS_MALFORMED) from None
    envelopes.open_into(payload, record["body"])
    return payload


def unwrap(record: Mapping[str, Any]) -> list[Payload]:
    """For a body that needs neither S3 nor `decode`."""
    payload = opened(record)
    payload.pointer(())
    return envelopes.split(payload)
