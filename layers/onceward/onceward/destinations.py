"""Where a handler can publish: a queue, a topic or an event bus."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

from onceward._naming import naming
from onceward.errors import SetupError


def _require(value: object, pattern: str, expected: str) -> None:
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise SetupError(naming("{expected}, not {!r}", value, expected=expected))
    # SQS goes by a URL's account and name alone, and could pick a namesake in this Region.
    region = re.search(r"(?:sqs\.|arn:[\w-]+:\w+:)([a-z]+(?:-[a-z]+)+-\d)", value)
    on_lambda = "AWS_LAMBDA_INITIALIZATION_TYPE" in os.environ
    if region and on_lambda and region[1] != os.environ.get("AWS_REGION"):
        raise SetupError(naming("a destination must be in the function's Region, unlike {}", value))


def _require_bucket(name: str | None) -> None:
    if name is not None:
        expected = "payload_bucket takes a bucket's name (!Ref in a template)"
        _require(name, r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", expected)


@dataclass(frozen=True, slots=True)
class Queue:
    """An SQS queue. With `payload_bucket`, a large body goes to S3 and a pointer is sent."""

    url: str
    payload_bucket: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _require(self.url, r"https?://\S+/\S+", "Queue takes a queue's URL (!Ref in a template)")
        _require_bucket(self.payload_bucket)


@dataclass(frozen=True, slots=True)
class Topic:
    """An SNS topic. With `payload_bucket`, a large body goes to S3 and a pointer is sent."""

    arn: str
    payload_bucket: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _require(self.arn, r"arn:[\w-]+:sns:\S+", "Topic takes a topic's ARN (!Ref in a template)")
        _require_bucket(self.payload_bucket)


@dataclass(frozen=True, slots=True)
class Bus:
    """An EventBridge bus. Events carry `source`, or else the consumer's name."""

    name: str
    source: str | None = None

    def __post_init__(self) -> None:
        _require(self.name, r"[\w./:-]+", "Bus takes an event bus's name or ARN")
        if self.source is not None:
            _require(self.source, r"(?!aws\.).{1,256}", "A source must not begin with 'aws.'")


Destination = Queue | Topic | Bus
