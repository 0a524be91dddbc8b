"""The methods of `tx` that only stage, and so are the same for plain and async handlers."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar
from uuid import UUID

from onceward._core.calls.calls import Calls
from onceward._core.endings import Failed, Gate
from onceward._outbox import publishing
from onceward._stores.dynamodb.algebra import paths, values
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.algebra.edits import Edit
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.paths import Name
from onceward._stores.dynamodb.algebra.plans import (
    ANY_NUMBER,
    DELETE,
    INFINITY,
    Guard,
    Range,
    Write,
)
from onceward._stores.dynamodb.staging import arguments
from onceward._stores.dynamodb.staging.draft import Draft
from onceward._stores.dynamodb.staging.savepoints import Savepoints
from onceward.destinations import Destination
from onceward.errors import InvalidEffect, UsageError
from onceward.message import Message

if TYPE_CHECKING:
    from boto3.dynamodb.conditions import ConditionBase

T = TypeVar("T")
P = ParamSpec("P")
S = TypeVar("S", bound="BaseTransaction")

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


class BaseTransaction:
    """What plain and async handlers share. Annotate with it a helper that only stages."""

    def __init__(
        self,
        draft: Draft,
        gate: Gate,
        savepoints: Savepoints,
        message: Callable[[], Message],
        calls: Calls,
    ) -> None:
        self._message = message
        self._draft = draft
        self._gate = gate
        self._savepoints = savepoints
        self._stage = savepoints.stage  # every change to the draft goes through this
        self._calls = calls
        self._uuids = itertools.count()

    @cached_property
    def message(self) -> Message:
        return self._message()

    @property
    def time(self) -> datetime:
        """A time for this message that is the same in every run: when it was first sent."""
        return _EPOCH + timedelta(milliseconds=int(self._calls.time))

    def uuid(self, name: str | None = None) -> UUID:
        """An id that is the same in every run. Each call without a name gives the next one.

        It is derived from the message's key, so do not use it as a secret.
        """
        if name is None:
            self._gate.check()
        if name is None and not self._savepoints.is_handlers_own_task():
            self._gate.misuse(
                "tx.uuid() numbers its ids in the order in which they are asked for, which other "
                "tasks and threads would change from run to run: give each a name, as in "
                "tx.uuid(f'parcel {sku}')"
            )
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
        stored = arguments.attributes(item, attributes)
        self._require(item, False if if_absent else None, condition)
        self._stage(Draft.put, item, stored)

    @_step
    def update(
        self,
        item: Item,
        attributes: Any = None,
        *,
        remove: Iterable[Name] = (),
        condition: ConditionBase | None = None,
        create: bool = False,
    ) -> None:
        """Set and remove attributes. The item must exist, unless `create`.

        Here and in the methods below, a tuple such as `("totals", "eur")` names a nested attribute.
        """
        removed = (
            remove if type(remove) is tuple else [remove] if isinstance(remove, str) else [*remove]
        )
        changes = arguments.changes(item, attributes, removed)
        self._require(item, None if create else True, condition)
        # A model's field names, and a tuple of one name, are never meant as paths.
        given = [*(attributes if isinstance(attributes, Mapping) else ()), *removed]
        for guard, misuse in (*arguments.dotted(given), *arguments.removal(removed)):
            self._stage(Draft.require, item, guard, misuse)
        self._stage(Draft.update, item, changes)

    @_step
    def delete(self, item: Item, *, condition: ConditionBase | None = None) -> None:
        self._require(item, None, condition)
        self._stage(Draft.write, item, DELETE)

    @_step
    def check(self, item: Item, condition: ConditionBase) -> None:
        """Commit only if the condition holds on the item."""
        self._stage(Draft.require, item, Guard(conditions=(Condition.of(condition),)))

    @_step
    def add(
        self,
        item: Item,
        attribute: Name,
        delta: int | Decimal,
        floor: int | Decimal | None = None,
        ceiling: int | Decimal | None = None,
        create: bool = False,
    ) -> None:
        """Change a counter without reading it. The item must exist, unless `create`."""
        name = self._name(item, attribute)
        change = values.number(delta, paths.root(name))
        span = ANY_NUMBER
        if floor is not None or ceiling is not None:
            low = -INFINITY if floor is None else values.number(floor, "floor")
            high = INFINITY if ceiling is None else values.number(ceiling, "ceiling")
            if low > high:
                raise InvalidEffect(f"the floor of `{paths.root(name)}` is above its ceiling")
            span = Range(low, False, high, False).before(change)
        guard = Guard(None if create else True, ranges={name: span})
        self._stage(Draft.change, item, guard, Write(deltas={name: change}))

    @_step
    def append(
        self, item: Item, attribute: Name, values: Iterable[Any], create: bool = False
    ) -> None:
        """Add these to the end of a list without reading it. A missing list counts as empty."""
        name = self._name(item, attribute)
        self._edit(item, name, Edit(tuple(arguments.members(name, values, "append"))), create)

    @_step
    def add_to_set(
        self, item: Item, attribute: Name, values: Iterable[Any], create: bool = False
    ) -> None:
        """Add these to a set without reading it. A missing set counts as empty."""
        name = self._name(item, attribute)
        self._edit(
            item, name, Edit(added=arguments.set_members(name, values, "add_to_set")), create
        )

    @_step
    def remove_from_set(self, item: Item, attribute: Name, values: Iterable[Any]) -> None:
        """Take these out of a set without reading it. DynamoDB removes a set that becomes empty."""
        name = self._name(item, attribute)
        members = arguments.set_members(name, values, "remove_from_set")
        self._edit(item, name, Edit(removed=members), False)

    def savepoint(self) -> AbstractContextManager[None]:
        """A block whose effects are dropped, and whose calls undone, if an exception leaves it."""
        return self._savepoints.savepoint()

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
        self._savepoints.publish(
            publishing.prepare(
                origin, destination, message, group, attributes or {}, detail_type, after, at
            )
        )

    @_step
    def _read(self, how: Callable[..., T], subject: Item | Table, *args: Any) -> T:
        self._savepoints.looked_at(subject)
        return how(self._draft, subject, *args)

    def _name(self, item: Item, attribute: Name) -> Name:
        name = arguments.changeable(item, attribute)
        if "." in attribute:
            for guard, misuse in arguments.dotted([attribute]):
                self._stage(Draft.require, item, guard, misuse)
        return name

    def _edit(self, item: Item, name: Name, edit: Edit, create: bool) -> None:
        exists = None if create else True
        if any(edit):
            guard = Guard(exists, kinds={name: edit.leaves | paths.MISSING})
            self._stage(Draft.change, item, guard, Write(edits={name: edit}))
        elif create:
            self._stage(Draft.write, item, Write())
        else:
            self._require(item, True, None)

    def _require(self, item: Item, exists: bool | None, condition: ConditionBase | None) -> None:
        if condition is not None:
            self._stage(Draft.require, item, Guard(exists, conditions=(Condition.of(condition),)))
        elif exists is not None:
            self._stage(Draft.require, item, Guard(exists))
