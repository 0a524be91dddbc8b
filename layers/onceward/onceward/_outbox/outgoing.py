"""A published message, its limits, and the outbox: the JSON that holds it in its receipt."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field, replace
from typing import Literal

from onceward._naming import naming
from onceward.errors import InvalidEffect

ATTRIBUTE = "outbox"
VERSION = 1
DELAYED_VERSION = 2
ID_ATTRIBUTE = "onceward-id"
TRACE_ATTRIBUTE = "X-Amzn-Trace-Id"  # SNS can carry a message's trace only as an attribute
ID_RESOURCE = "onceward:"
# Leaves room in DynamoDB's 400 KB item for the rest of a receipt, or of a parked message.
MAX_STORED_BYTES = 350 * 1024
MAX_TOPIC_BYTES = 255 * 1024  # SNS's 256 KiB, less our id and trace
MAX_ATTRIBUTES = 8  # SQS's 10, less our id and trace
SIZE_ATTRIBUTES = ("ExtendedPayloadSize", "SQSLargePayloadSize")  # these mark a pointer to S3
# Release 1's relay knows nothing of delays, and parks a whole outbox if it cannot read one field.
# So a delayed message is stored as an ordinary one for this queue, which cannot exist, with its
# real address and its time in `source`. That relay parks it unchanged, and sends the others.
_NO_QUEUE = "onceward:delayed-message-needs-a-newer-relay"

_REFUSED_TEXT = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ATTRIBUTE_NAME = re.compile(r"(?!aws\.|amazon\.|.{257})[\w-]+(\.[\w-]+)*", re.ASCII | re.I)


@dataclass(frozen=True)
class Outgoing:
    """One published message. `attributes` are in SQS's shape, with binary values in base64."""

    id: str
    service: Literal["sqs", "sns", "events"]
    target: str
    body: str
    group: str | None = None
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)
    source: str | None = None
    detail_type: str | None = None
    trace: str | None = None
    due: int | None = None  # not to arrive before this time, in milliseconds since 1970

    @property
    def fifo(self) -> bool:
        return self.service != "events" and self.target.endswith(".fifo")

    @property
    def size(self) -> int:
        """Bytes of body and attributes, as SQS and SNS count them."""
        parts = [self.body]
        for name, value in self.attributes.items():
            parts += [name, *value.values()]
        return sum(len(part.encode()) for part in parts)

    def check(self) -> None:
        """Raise for a message that its destination would refuse, while nothing is committed yet."""
        texts = [
            self.body,
            *(text for value in self.attributes.values() for text in value.values()),
        ]
        if any(not text or _REFUSED_TEXT.search(text) for text in texts):
            problem = "its body or an attribute is empty or holds a control character"
        elif len(self.attributes) - any(map(self.attributes.get, SIZE_ATTRIBUTES)) > MAX_ATTRIBUTES:
            problem = f"it has more than {MAX_ATTRIBUTES} attributes"
        elif not all(map(_ATTRIBUTE_NAME.fullmatch, self.attributes)):
            problem = "attribute names take letters, digits, '_', '-' and '.', and no 'AWS.' prefix"
        elif self.service == "sns" and self.size > MAX_TOPIC_BYTES:
            problem = f"it has {self.size} bytes, and a topic takes {MAX_TOPIC_BYTES}"
            problem += ": give it a payload_bucket"
        elif self.fifo and self.group is None:
            problem = "a FIFO destination needs group="
        elif self.group is not None and not re.fullmatch(r"[!-~]{1,128}", self.group):
            problem = "a group has 1 to 128 ASCII characters and no space"
        elif self.service == "events" and (self.attributes or self.group):
            problem = "a bus takes no attributes and no group"
        elif self.service == "events" and not 0 < len(self.detail_type or "") <= 128:
            problem = "a bus needs detail_type=, of at most 128 characters"
        else:
            return
        raise InvalidEffect(naming("cannot publish to {}: {why}", self.target, why=problem))


def encode_one(message: Outgoing) -> str:
    if message.due is not None:
        real = {name: getattr(message, name) for name in ("service", "target", "source", "due")}
        source = json.dumps({"version": DELAYED_VERSION, **real}, separators=(",", ":"))
        message = replace(message, service="sqs", target=_NO_QUEUE, source=source, due=None)
    fields = {name: value for name, value in vars(message).items() if value}
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def join(encoded: list[str]) -> str:
    return f'{{"version":{VERSION},"messages":[{",".join(encoded)}]}}'


def encode(messages: list[Outgoing]) -> str:
    return join([encode_one(message) for message in messages])


def decode(stored: str) -> list[Outgoing]:
    """Raises ValueError for anything but a known version of the format."""
    try:
        outbox = json.loads(stored)
        if outbox["version"] == VERSION:
            return [_restored(Outgoing(**message)) for message in outbox["messages"]]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("the stored outbox is malformed") from error
    raise ValueError("the stored outbox is of a newer format than this release reads")


def _restored(message: Outgoing) -> Outgoing:
    if message.target != _NO_QUEUE:
        return message
    real = json.loads(message.source or "")
    if real.pop("version") != DELAYED_VERSION or type(real["due"]) is not int:
        raise ValueError("a delayed message is of a newer format than this release reads")
    return replace(message, **real)
