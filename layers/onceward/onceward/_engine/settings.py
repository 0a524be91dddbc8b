"""What a consumer is set up with, and what it remembers between invocations."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta

from onceward._decode.routing import Handlers
from onceward.tables import Table


class Hunch:
    """Whether something has happened lately, so that reading ahead for it is likely to pay."""

    BATCHES = 3

    def __init__(self) -> None:
        self._left = 0

    def __bool__(self) -> bool:
        return self._left > 0

    def seen(self) -> None:
        self._left = self.BATCHES + 1

    def fade(self) -> None:
        self._left = max(self._left - 1, 0)


@dataclass(frozen=True)
class Settings:
    name: str
    table: Table
    handlers: Handlers
    poison: tuple[type[BaseException], ...]
    max_age: timedelta | None
    keep_seconds: int
    log_content: bool
    duplicates: Hunch
    declines: Hunch
