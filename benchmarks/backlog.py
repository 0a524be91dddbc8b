"""Writes that were answered on the model's time, and that the emulator has yet to apply."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from benchmarks.model import Item


class Trust(Enum):
    """Which of a workload's transactions are sure to pass their conditions."""

    NONE = "none"
    UNTOUCHED = "untouched"  # those on items that the batch has not written yet
    ALL = "all"


@dataclass(frozen=True)
class Write:
    target: str
    body: bytes
    items: frozenset[Item]


class Backlog:
    def __init__(self) -> None:
        self._writes: list[Write] = []
        self._touched: set[Item] = set()

    def admit(self, write: Write, trust: Trust) -> bool:
        """Keep the write for later, if its answer is known now."""
        untouched = self._touched.isdisjoint(write.items)
        self._touched |= write.items
        if trust is Trust.ALL or (trust is Trust.UNTOUCHED and untouched):
            self._writes.append(write)
            return True
        return False

    def take_before(self, items: Iterable[Item]) -> list[Write]:
        """What must be applied, in order, before the emulator is asked about these items."""
        needed = set(items)
        if self._touched.isdisjoint(needed):
            return []
        taken, kept = [], []
        for write in reversed(self._writes):
            if needed.isdisjoint(write.items):
                kept.append(write)
            else:
                taken.append(write)
                needed |= write.items
        self._writes = kept[::-1]
        return taken[::-1]

    def take_all(self) -> list[Write]:
        taken, self._writes, self._touched = self._writes, [], set()
        return taken
