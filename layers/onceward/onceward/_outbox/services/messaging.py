"""What SQS and SNS have in common: attributes, FIFO names, and the shape of a batch."""

from __future__ import annotations

import base64
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from onceward._outbox.carriers import Entry, Failure
from onceward._outbox.outgoing import ID_ATTRIBUTE, Outgoing, text_attribute
from onceward._outbox.services.base import UNANSWERED, D, Service


class Messaging(Service[D]):
    max_entries = 10
    takes_attributes = True

    @abstractmethod
    def request(self, target: str, entries: list[Entry]) -> Any: ...

    def is_fifo(self, target: str) -> bool:
        return target.endswith(".fifo")

    def send(self, target: str, entries: Sequence[Entry]) -> list[str | Failure]:
        reply = self.request(target, [{"Id": str(n), **entry} for n, entry in enumerate(entries)])
        results: dict[int, str | Failure] = {}
        for sent in reply.get("Successful", ()):
            results[int(sent["Id"])] = sent["MessageId"]
        for failed in reply.get("Failed", ()):
            results[int(failed["Id"])] = self.failure(failed["Code"], failed["SenderFault"])
        return [results.get(index, UNANSWERED) for index in range(len(entries))]


def attributes_of(message: Outgoing) -> Entry:
    """Its own attributes and its id, as boto3 takes them."""
    attributes = {name: _decoded(value) for name, value in message.attributes.items()}
    return attributes | {ID_ATTRIBUTE: text_attribute(message.id)}


def _decoded(attribute: dict[str, str]) -> Entry:
    if "BinaryValue" in attribute:
        return {**attribute, "BinaryValue": base64.b64decode(attribute["BinaryValue"])}
    return attribute
