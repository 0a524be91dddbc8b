"""A message as its handler sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(frozen=True, slots=True)
class Message:
    id: str
    receive_count: int
    # A FIFO queue's group orders messages. A standard queue's only names a tenant.
    group: str | None
    sent_at: datetime | None = field(repr=False)
    body: str = field(repr=False)  # as it arrived, in its envelope if it has one
    raw: Mapping[str, Any] = field(repr=False)
    attributes: Mapping[str, str | bytes] = field(repr=False)
    _is_last: Callable[[], bool] = field(repr=False)

    @property
    def last_attempt(self) -> bool:
        """Whether a failure now dead-letters it. False if the redrive policy is not known."""
        return self._is_last()
