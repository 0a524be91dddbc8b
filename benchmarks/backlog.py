"""Writes that were answered on the model's time, and that the emulator has yet to apply."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from benchmarks.model import Item

# A transfer that is meant to be declined is for this much more, so that its requests stand out.
OVERDRAFT = 10**15
_OVERDRAWS = re.compile(rb'"N": ?"-?\d{16}')


class Trust(Enum):
    """Which of a workload's transactions are sure to pass their conditions."""

    NONE = "none"
    # Those that meet no earlier write of their batch, put no item again and hold no overdraft.
    FRESH = "fresh"
    ALL = "all"


@dataclass(frozen=True)
class Write:
    target: str
    body: bytes
    items: frozenset[Item]
    put: frozenset[Item] = frozenset()


class Backlog:
    def __init__(self) -> None:
        self._writes: list[Write] = []
        self._touched: set[Item] = set()  # since the emulator last caught up
        self._put: set[Item] = set()
        self._rows: dict[Item, set[Item]] = {}  # the touched items of each partition

    def admit(self, write: Write, trust: Trust) -> bool:
        """Keep the write for later, if its answer is known now."""
        new = self._touched.isdisjoint(write.items) and self._put.isdisjoint(write.put)
        self._touched |= write.items
        self._put |= write.put
        for row in (item for item in write.items if len(item) > 2):
            self._rows.setdefault(row[:2], set()).add(row)
        if trust is Trust.ALL or (
            trust is Trust.FRESH and new and not _OVERDRAWS.search(write.body)
        ):
            self._writes.append(write)
            return True
        return False

    def take_before(self, items: Iterable[Item]) -> list[Write]:
        """What must be applied, in order, before the emulator is asked about these items.

        A query's item has no sort key, and stands for every item of its partition.
        """
        needed = set(items)
        needed |= {row for item in needed for row in self._rows.get(item, ())}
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

    def forget(self, table: str) -> None:
        self._put = {item for item in self._put if item[0] != table}

    def take_all(self) -> list[Write]:
        taken, self._writes, self._touched, self._rows = self._writes, [], set(), {}
        return taken
