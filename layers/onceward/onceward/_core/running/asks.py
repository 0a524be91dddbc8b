"""Something that a running handler asks of the store, and waits for."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, ClassVar

from onceward._concurrency import threads
from onceward._core.running.timer import Watch


@dataclass(eq=False)
class Ask:
    """Each store derives its own kinds. It finds them in `Workers.asks`."""

    awaits_commits: ClassVar[bool] = True  # other tasks may have to commit before it is answered
    watch: Watch
    since: float = field(default_factory=lambda: time.monotonic(), init=False)
    _answered: bool = field(default=False, init=False)
    # The answer comes in a tuple, since it may be None. If it is an Ending, the run stops with it.
    reply: threads.Mailbox[tuple[Any]] = field(
        default_factory=lambda: threads.Mailbox(), init=False
    )

    @property
    def open(self) -> bool:
        return not self._answered and self.watch.gate.ending is None

    def answer(self, answer: Any) -> None:
        self._answered = True
        self.watch.give_back(time.monotonic() - self.since)
        self.reply.put((answer,))
