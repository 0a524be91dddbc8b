"""The Lambda handler that sends what was published."""

from __future__ import annotations

from typing import Any

from onceward._stores.dynamodb.relay import StreamRelay


class Relay:
    """Sends each published message at least once, or parks it for `onceward outbox replay`."""

    def __init__(self) -> None:
        self._relay = StreamRelay()

    def __call__(self, event: Any, context: Any) -> dict[str, list[dict[str, str]]]:
        return self._relay(event, context)
