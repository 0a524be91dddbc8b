"""Items as they will be if the plans staged so far commit."""

from __future__ import annotations

from enum import Enum
from typing import Final

from onceward._data.plans import Guard, Plan, Write
from onceward._data.values import Attributes
from onceward._dynamodb.cache import ItemCache
from onceward.tables import Item


class Unread(Enum):
    UNREAD = "unread"


UNREAD: Final = Unread.UNREAD
State = Attributes | Unread | None


class Forecast:
    """It may be wrong. A plan that was made on a wrong one fails its guards and is made again."""

    def __init__(self, cache: ItemCache) -> None:
        self._cache = cache
        self.staged: dict[Item, Write] = {}  # all the staged writes to each item, as one

    def peek(self, item: Item) -> State:
        stored = self._cache.known.get(item, UNREAD)
        write = self.staged.get(item)
        if write is None:
            return stored
        if stored is not UNREAD:
            return write.apply(stored, item.key)
        return write.apply(None, item.key) if write.replaces else UNREAD

    def stage(self, plan: Plan) -> None:
        for item, (_, write) in plan.changes.items():
            if write is not None:
                earlier = self.staged.get(item)
                self.staged[item] = write if earlier is None else earlier.then(write)

    def allows(self, item: Item, guard: Guard) -> bool:
        """For an unread item: whether DynamoDB could test the guard after the staged writes."""
        write = self.staged.get(item)
        return write is None or guard.before(write, item.key) is not None

    def contradiction(self, plan: Plan) -> Item | None:
        """An item that is known not to be as the plan needs it, if there is one."""
        for item, (guard, _) in plan.changes.items():
            state = self.peek(item)
            if not (self.allows(item, guard) if state is UNREAD else plan.holds(item, state)):
                return item
        return None
