"""Puts a large body in S3, and publishes a pointer to it in the extended clients' format."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onceward._aws import pointers, sdk
from onceward._aws.error_codes import error_code
from onceward._concurrency import jobs
from onceward._outbox.outgoing import Outgoing
from onceward.errors import StoreError

# A receipt costs two write units for each KB, so with a bucket it is kept below this size.
INLINE_BYTES = 64 * 1024
MIN_BYTES = 512  # a shorter body takes no more room than its pointer
MAX_BYTES = 32 * 1024 * 1024  # for all that one message offloads; a consumer reads as much


class Upload(NamedTuple):
    bucket: str
    key: str
    data: bytes


def offloaded(message: Outgoing, data: bytes, bucket: str, place: str) -> tuple[Outgoing, Upload]:
    """The message with a pointer for its body, and what must be in S3 before it is committed.

    The key depends on the content, so a run that does not commit cannot overwrite the object of
    one that did. It also depends on the message's `place`, because an extended client may delete
    the object that it has read, and another message may have the same body.
    """
    digest = hashlib.sha256(f"{place}\n".encode(errors="replace"))
    digest.update(data)
    key = f"onceward/{digest.hexdigest()}"
    attributes = {k: v for k, v in message.attributes.items() if k not in pointers.SIZE_ATTRIBUTES}
    attributes[pointers.SIZE_ATTRIBUTES[0]] = {"DataType": "Number", "StringValue": str(len(data))}
    body = pointers.body_of(bucket, key)
    return replace(message, body=body, attributes=attributes), Upload(bucket, key, data)


def upload(payloads: Sequence[Upload]) -> None:
    put = partial(sdk.request, "s3", "put_object")
    puts = [partial(put, Bucket=each.bucket, Key=each.key, Body=each.data) for each in payloads]
    for result in jobs.parallel(puts):
        if isinstance(result, Exception):
            raise StoreError(f"S3 did not take the payload: {error_code(result)}") from result
