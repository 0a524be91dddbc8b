"""Items as they will be if the plans staged so far commit."""

from __future__ import annotations

from enum import Enum
from typing import Final

from onceward._data.plans import Guard, Plan, Write
from onceward._data.values import Attributes
from onceward._dynamodb.store import Store
from onceward.tables import Item


class Unread(Enum):
    UNREAD = "unread"


UNREAD: Final = Unread.UNREAD
State = Attributes | Unread | None


class View:
    """Only a forecast. A plan made on a wrong one fails its guards and is made again."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.staged: dict[Item, Write] = {}

    def peek(self, item: Item) -> State:
        stored = self.store.known.get(item, UNREAD)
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
        """For an unread item: whether the guard could be tested along with the staged writes."""
        return guard.before(self.staged.get(item), item.key) is not None

    def admits(self, plan: Plan) -> bool:
        """False if the plan is known to rest on something untrue."""
        for item, (guard, _) in plan.changes.items():
            state = self.peek(item)
            if state is UNREAD:
                if not self.allows(item, guard):
                    return False
                continue
            shape = plan.shapes.get(item)
            if not guard.holds(state) or (shape is not None and shape != frozenset(state or ())):
                return False
        return True
