"""The pointers that AWS's extended clients send in place of a body that they have put in S3."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from onceward.errors import InvalidMessage

_CLASSES = (
    "software.amazon.payloadoffloading.PayloadS3Pointer",
    "com.amazon.sqs.javamessaging.MessageS3Pointer",
)
SIZE_ATTRIBUTES = ("ExtendedPayloadSize", "SQSLargePayloadSize")
BUCKET_FIELD = "s3BucketName"


class Pointer(NamedTuple):
    bucket: str
    key: str
    size: int | None  # in bytes, as the sender claims


def body_of(bucket: str, key: str) -> str:
    return json.dumps([_CLASSES[0], {BUCKET_FIELD: bucket, "s3Key": key}], separators=(",", ":"))


def find(value: Any, attributes: Mapping[str, Any], buckets: Collection[str]) -> Pointer | None:
    """None if this decoded body is no pointer. Raises for one that must not be followed."""
    if not isinstance(value, list) and not (isinstance(value, dict) and BUCKET_FIELD in value):
        return None
    # The attribute alone proves nothing: a forwarder may have fetched the payload and kept it.
    sizes = [str(attributes[name]) for name in SIZE_ATTRIBUTES if name in attributes]
    match value:
        case [str(name), {"s3BucketName": bucket, "s3Key": key}] if name in _CLASSES or sizes:
            pass
        case {"s3BucketName": bucket, "s3Key": key} if sizes:
            pass
        case _:
            return None
    if not (isinstance(bucket, str) and _is_key(key)):
        raise InvalidMessage("the body is a pointer to a payload in S3 that names no object")
    if bucket not in buckets:
        raise InvalidMessage(
            "the body is an extended client's pointer to a payload in S3, in a bucket that is not "
            "among the consumer's payload_buckets=",
            unrecognised=True,
        )
    claimed = sizes and sizes[0].isdecimal() and len(sizes[0]) < 20
    return Pointer(bucket, key, int(sizes[0]) if claimed else None)


def _is_key(key: Any) -> bool:
    """An empty key would list the bucket, and a proxy could resolve `..` to another bucket."""
    if not isinstance(key, str) or ".." in key.split("/"):
        return False
    encoded = key.encode(errors="replace")
    return 0 < len(encoded) <= 1024 and encoded.decode() == key
