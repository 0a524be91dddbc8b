"""What a consumer is set up with, and what it remembers from one invocation to the next."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from onceward._core.calls.call_checks import Undo
from onceward._core.decoding.records import MAX_PAYLOAD_BYTES, Decode
from onceward._core.decoding.routing import Handlers
from onceward._stores.dynamodb.algebra.items import Table
from onceward._stores.dynamodb.batching.habits import Habits

ASYNC_CONCURRENCY = 32
_REMEMBERED_BATCHES = 4


@dataclass
class Recent:
    """What the last few batches were like. It only affects speed."""

    # For how many more batches it is worth reading ahead, because we have seen one of these.
    duplicates: int = 0
    declines: int = 0
    quick: set[object] = field(default_factory=set)  # handlers whose last run took no time
    habits: defaultdict[object, Habits] = field(default_factory=lambda: defaultdict(Habits))

    @property
    def cancellations(self) -> bool:
        """Whether a commit is likely to be cancelled, unless its items are read first."""
        return bool(self.duplicates or self.declines)

    def saw_duplicate(self) -> None:
        self.duplicates = _REMEMBERED_BATCHES

    def saw_decline(self) -> None:
        self.declines = _REMEMBERED_BATCHES

    def fade(self) -> None:
        self.duplicates = max(self.duplicates - 1, 0)
        self.declines = max(self.declines - 1, 0)


@dataclass
class Settings:
    name: str
    table: Table
    handlers: Handlers
    poison: tuple[type[BaseException], ...]
    max_age: timedelta | None
    keep_seconds: int
    log_content: bool
    concurrency: int | None = None
    calls_per_second: float | None = None
    decode: Decode | None = None
    payload_buckets: frozenset[str] = frozenset()
    max_payload_bytes: int = MAX_PAYLOAD_BYTES
    threaded: bool = False  # even a single plain handler gets a thread of its own
    not_made: tuple[type[Exception], ...] = ()
    undos: dict[str, Undo] = field(default_factory=dict)
    async_handlers: set[Callable[..., Any]] = field(default_factory=set)
    # Plain handlers whose own threads have been seen to read or call. See `Workers.ask`.
    threading_handlers: set[Callable[..., Any]] = field(default_factory=set)
    # Background threads that libraries started at import. A pool's threads are not daemons.
    older_threads: set[threading.Thread] = field(
        default_factory=lambda: {thread for thread in threading.enumerate() if thread.daemon}
    )
    recent: Recent = field(default_factory=Recent)

    def slots(self, *, is_async: bool) -> int:
        """How many handlers of this kind may run at once."""
        return self.concurrency or (ASYNC_CONCURRENCY if is_async else 1)

    @property
    def inline(self) -> bool:
        """Whether handlers run on the thread that Lambda called, one after another."""
        need_threads = self.threaded or self.async_handlers or self.threading_handlers
        return not need_threads and self.slots(is_async=False) == 1
