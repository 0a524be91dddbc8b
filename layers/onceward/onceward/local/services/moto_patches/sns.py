"""Changes to moto's SNS topics."""

from typing import Any

from moto.sns.models import sns_backends

from onceward.local.names import ACCOUNT, REGION


def backend(account: str = ACCOUNT) -> Any:
    return sns_backends[account][REGION]


def add_alias(topic: Any, arn: str) -> None:
    """A test may name a topic in any account and region, but moto finds it only by its own ARN."""
    backend(arn.split(":")[4]).topics[arn] = topic


def forget() -> None:
    """moto keeps every message that was ever published, so a long run would keep growing."""
    for topic in backend().topics.values():
        topic.sent_notifications.clear()
