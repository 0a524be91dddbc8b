"""What is known of a read that a handler made with its own client, or of an index."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onceward._stores.dynamodb.algebra.items import Item, Table, writable

_NO_TABLE = Table("none", key="read", read_only=True)


class OutsideRead(NamedTuple):
    """A read that a handler made without `tx`. It saw none of the batch's staged writes."""

    table: str | None  # None if it could be any
    texts: frozenset[str] | None  # its partition keys are among these; None if it could be any
    seen: int = 0  # how many of the invocation's committed writes came before it
    concerns: Callable[[Item], bool] | None = None  # if given, `texts` only tells reads apart

    @property
    def token(self) -> Item:
        """A made-up item that stands for this read, so that tasks can take turns at it."""
        return Item(_NO_TABLE, {"read": self[:2]})

    def covers(self, item: Item) -> bool:
        if self.table not in (None, item.table.short_name):
            return False
        if self.concerns is not None:
            return self.concerns(item)
        partition = item.key[item.table.key]
        return self.texts is None or not isinstance(partition, str) or partition in self.texts

    def races(self, other: OutsideRead) -> bool:
        """Whether the two runs looked at the same thing, which either may go on to change."""
        if self.table != other.table or not (self.table is None or self.table in writable):
            return False
        return self.texts is None or other.texts in (None, self.texts)
