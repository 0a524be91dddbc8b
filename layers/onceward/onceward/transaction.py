"""What a handler can do. It stages effects, and cannot commit them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeVar

from onceward._data import values
from onceward._data.conditions import Condition
from onceward._data.plans import ANY_NUMBER, DELETE, INFINITY, Guard, Range, Write
from onceward._outbox import publishing
from onceward._staging.draft import Draft
from onceward.destinations import Destination
from onceward.errors import InvalidEffect, UsageError
from onceward.message import Message
from onceward.tables import Item

if TYPE_CHECKING:
    from boto3.dynamodb.conditions import ConditionBase

    from onceward._staging.calls import Calls

T = TypeVar("T")


class Transaction:
    """A handler's effects. They commit with its message's receipt, or not at all."""

    def __init__(self, draft: Draft, message: Message, receipt_id: str, calls: Calls) -> None:
        self.message = message
        self._draft = draft
        self._receipt_id = receipt_id
        self._calls = calls
        self._called: set[str] = set()

    def get(self, item: Item) -> MutableMapping[str, Any] | None:
        """The item or None. The commit holds only if what was looked at is unchanged."""
        return self._draft.get(item)

    def put(
        self,
        item: Item,
        attributes: Any,
        if_absent: bool = False,
        *,
        condition: ConditionBase | None = None,
    ) -> None:
        """Create or replace the item, from a mapping, a Pydantic model or a dataclass."""
        stored = _stored(item, attributes)
        self._require(item, False if if_absent else None, condition)
        self._draft.put(item, stored)

    def update(
        self,
        item: Item,
        attributes: Any = None,
        *,
        remove: Iterable[str] = (),
        condition: ConditionBase | None = None,
        create: bool = False,
    ) -> None:
        """Set and remove attributes. The item must exist, unless `create`."""
        changes = {} if attributes is None else _stored(item, attributes)
        for name in [remove] if isinstance(remove, str) else remove:
            if changes.setdefault(_changeable(item, name), values.ABSENT) is not values.ABSENT:
                raise InvalidEffect(f"`{name}` is both set and removed")
        self._require(item, None if create else True, condition)
        self._draft.write(item, Write(changes))

    def delete(self, item: Item, *, condition: ConditionBase | None = None) -> None:
        self._require(item, None, condition)
        self._draft.write(item, DELETE)

    def check(self, item: Item, condition: ConditionBase) -> None:
        """Commit only if the condition holds on the item."""
        self._draft.require(item, Guard(conditions=(Condition.of(condition),)))

    def add(
        self,
        item: Item,
        attribute: str,
        delta: int | Decimal,
        floor: int | Decimal | None = None,
        ceiling: int | Decimal | None = None,
        create: bool = False,
    ) -> None:
        """Change a counter without reading it. The item must exist, unless `create`."""
        name = _changeable(item, attribute)
        change = values.number(delta, name)
        span = ANY_NUMBER
        if floor is not None or ceiling is not None:
            low = -INFINITY if floor is None else values.number(floor, "floor")
            high = INFINITY if ceiling is None else values.number(ceiling, "ceiling")
            if low > high:
                raise InvalidEffect(f"the floor of `{name}` is above its ceiling")
            span = Range(low, False, high, False).before(change)
        self._draft.require(item, Guard(None if create else True, ranges={name: span}))
        self._draft.write(item, Write(deltas={name: change}))

    def savepoint(self) -> AbstractContextManager[None]:
        """A block whose effects are dropped if an exception leaves it."""
        return self._draft.savepoint()

    def publish(
        self,
        destination: Destination,
        message: Any,
        *,
        group: str | None = None,
        attributes: Mapping[str, str] | None = None,
        detail_type: str | None = None,
    ) -> None:
        """Send a message if and only if this commits. `tx.message` forwards the one received."""
        self._draft.check_open()
        origin = publishing.Origin(self._receipt_id, self.message, self._draft.outbox)
        self._draft.publish(
            publishing.prepare(origin, destination, message, group, attributes or {}, detail_type)
        )

    def call(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """`function(*args, idempotency_key=..., **kwargs)`, whose result is kept for later runs."""
        self._draft.check_open()
        if name in self._called:
            raise UsageError(f"tx.call({name!r}) was used twice: give each call its own name")
        self._called.add(name)
        return self._calls.make(self._draft, self._receipt_id, name, function, args, kwargs)

    def _require(self, item: Item, exists: bool | None, condition: ConditionBase | None) -> None:
        if condition is not None:
            self._draft.require(item, Guard(exists, conditions=(Condition.of(condition),)))
        elif exists is not None:
            self._draft.require(item, Guard(exists))


def _key_of(item: Item) -> values.Attributes:
    if not isinstance(item, Item):
        raise UsageError("an item is named as table[key] or table[key, sort_key]")
    return item.key


def _changeable(item: Item, name: str) -> str:
    if values.attribute_name(name) in _key_of(item):
        raise InvalidEffect(f"`{name}` is a key of table {item.table.name}, and cannot change")
    return name


def _stored(item: Item, attributes: Any) -> values.Attributes:
    given = values.fields(attributes)
    if given is None:
        raise UsageError("attributes are a mapping, a Pydantic model or a dataclass")
    stored = {values.attribute_name(name): values.stored(v, name) for name, v in given.items()}
    for name, value in _key_of(item).items():
        if not values.same(stored.pop(name, value), value):
            raise InvalidEffect(f"`{name}` differs from the key of its item in {item.table.name}")
    return stored
