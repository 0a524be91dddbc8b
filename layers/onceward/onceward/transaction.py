"""What a handler can do. It stages effects, and cannot commit them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload
from uuid import UUID

from onceward._data import values
from onceward._data.conditions import Condition
from onceward._data.plans import ANY_NUMBER, DELETE, INFINITY, Guard, Range, Write
from onceward._outbox import publishing
from onceward._staging import call_checks
from onceward._staging.calls import Calls
from onceward._staging.draft import Draft
from onceward._staging.endings import Failed, Gate
from onceward.destinations import Destination
from onceward.errors import InvalidEffect, UsageError
from onceward.message import Message
from onceward.tables import Item

if TYPE_CHECKING:
    from boto3.dynamodb.conditions import ConditionBase

T = TypeVar("T")
P = ParamSpec("P")
S = TypeVar("S", bound="_Staging")

_EPOCH = datetime.fromtimestamp(0, UTC)


def _step(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Every method that touches the draft runs alone, and only while the run is going on."""

    @wraps(method)
    def step(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._draft.lock:
            self._gate.check()
            try:
                return method(self, *args, **kwargs)
            except UsageError as error:
                self._gate.shut(Failed(error))  # the message fails even if this is caught
                raise

    return step


class _Staging:
    """The methods that plain and async handlers share."""

    def __init__(self, draft: Draft, gate: Gate, message: Message, calls: Calls) -> None:
        self.message = message
        self._draft = draft
        self._gate = gate
        self._calls = calls
        self._uuids = itertools.count()

    @property
    def time(self) -> datetime:
        """A time for this message that is the same in every run: when it was first sent."""
        return _EPOCH + timedelta(milliseconds=int(self._calls.time))

    def uuid(self, name: str | None = None) -> UUID:
        """An id that is the same in every run. Each call without a name gives the next one.

        It is derived from the message's key, so do not use it as a secret.
        """
        which = next(self._uuids) if name is None else str(name)
        seed = ascii((self._calls.receipt_id, which)).encode()
        return UUID(bytes=hashlib.sha256(seed).digest()[:16], version=4)

    @_step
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

    @_step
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

    @_step
    def delete(self, item: Item, *, condition: ConditionBase | None = None) -> None:
        self._require(item, None, condition)
        self._draft.write(item, DELETE)

    @_step
    def check(self, item: Item, condition: ConditionBase) -> None:
        """Commit only if the condition holds on the item."""
        self._draft.require(item, Guard(conditions=(Condition.of(condition),)))

    @_step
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

    @_step
    def publish(
        self,
        destination: Destination,
        message: Any,
        *,
        group: str | None = None,
        attributes: Mapping[str, str] | None = None,
        detail_type: str | None = None,
        after: timedelta | None = None,
        at: datetime | None = None,
    ) -> None:
        """Send a message if and only if this commits. `tx.message` forwards the one received.

        `after` or `at` delays it, by up to a year. It never arrives early.
        """
        origin = publishing.Origin(self._calls.receipt_id, self.message, self._draft.outbox)
        self._draft.publish(
            publishing.prepare(
                origin, destination, message, group, attributes or {}, detail_type, after, at
            )
        )

    @_step
    def _get(self, item: Item) -> dict[str, Any] | None:
        return self._draft.get(item)  # type: ignore[return-value, unused-ignore]

    def _require(self, item: Item, exists: bool | None, condition: ConditionBase | None) -> None:
        if condition is not None:
            self._draft.require(item, Guard(exists, conditions=(Condition.of(condition),)))
        elif exists is not None:
            self._draft.require(item, Guard(exists))


class Transaction(_Staging):
    """A handler's effects. They commit with its message's receipt, or not at all."""

    def get(self, item: Item) -> dict[str, Any] | None:
        """The item or None. The commit holds only if what was looked at is unchanged."""
        return self._get(item)

    def call(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """`function(*args, idempotency_key=..., **kwargs)`, whose result is kept for later runs."""
        label = call_checks.label_of(name, function)
        return self._calls.make(name, label, function, args, kwargs)  # type: ignore[no-any-return]


class AsyncTransaction(_Staging):
    """The `tx` of an `async def` handler. Await `get` and `call`; the rest only stage."""

    def get(self, item: Item) -> Coroutine[Any, Any, dict[str, Any] | None]:
        """The item or None. The commit holds only if what was looked at is unchanged."""
        return self._gate.off_the_loop("tx.get", partial(self._get, item))

    @overload
    def call(
        self, name: str, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def call(
        self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, T]: ...

    def call(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        """As `Transaction.call`. A function that is not async runs on a thread of its own."""
        label = call_checks.label_of(name, function)
        make = partial(self._calls.make, name, label, function, args, kwargs)
        return self._gate.off_the_loop(f"tx.call({label})", make)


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
