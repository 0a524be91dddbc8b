"""What a service has to say about itself, so that messages can be published to it."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Generic, TypeVar

from onceward._outbox.carriers import Carrier, Entry, Failure
from onceward._outbox.outgoing import Outgoing

D = TypeVar("D")

UNANSWERED = Failure("MissingFromReply", lasting=False)


class Service(Carrier, Generic[D]):
    """Each `entry` must carry `message.id` where a receiver can read it.

    The relay may send a message twice, and only that id tells a receiver that it is a repeat.
    """

    name: str  # boto3's and IAM's. It is stored with each message, so it can never change.
    destination: type[D]  # the public class
    resource_type: str  # CloudFormation's
    actions: tuple[str, ...]  # what IAM must allow the relay on a destination
    takes_attributes = False  # so a forwarded message keeps those that it came with
    only_json_objects = False

    @abstractmethod
    def target(self, destination: D) -> str:
        """The URL, ARN or name that requests go to."""

    def completed(
        self, message: Outgoing, destination: D, consumer: str, detail_type: str | None
    ) -> Outgoing:
        """The message with the stored fields that only this service uses."""
        return message

    def problem(self, message: Outgoing) -> str | None:
        """Why the service would refuse the message. This is asked before anything commits."""
        return None

    def longest_wait(self, target: str) -> float:
        """For how many seconds the target itself can keep a message back."""
        return 0

    def delayed(self, entry: Entry, seconds: float) -> Entry:
        """The entry with a delay of no more than `longest_wait`."""
        raise NotImplementedError


def present(**fields: Any) -> Entry:
    return {name: value for name, value in fields.items() if value}
