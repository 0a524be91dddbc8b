"""The services that a handler can publish to, with one module for each.

To add one, write a `Service` here and put it in `ALL`. Give it a class in `onceward.destinations`,
add that to `Destination`, and export it from `onceward`. Publishing, the relay, `outbox replay`,
`check` and the test kit all go by this list. Only the deployed relay's role does not: allow it the
service's `actions` in `cli/starter/stacks/relay.yaml`.
"""

from typing import Any

from onceward._outbox.services.base import Service
from onceward._outbox.services.events import EVENTS
from onceward._outbox.services.sns import SNS
from onceward._outbox.services.sqs import SQS

ALL: tuple[Service[Any], ...] = (SQS, SNS, EVENTS)

BY_NAME = {service.name: service for service in ALL}
BY_RESOURCE_TYPE = {service.resource_type: service for service in ALL}
CLASS_NAMES = tuple(service.destination.__name__ for service in ALL)


def of(destination: object) -> Service[Any] | None:
    """None for anything but a destination."""
    for service in ALL:
        if isinstance(destination, service.destination):
            return service
    return None
