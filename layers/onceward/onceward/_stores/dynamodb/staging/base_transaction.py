"""The methods of `tx` that only stage, and so are the same for plain and async handlers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeVar

from onceward._core.transaction import CommonTransaction, Makings, step
from onceward._naming import naming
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
from onceward.errors import InvalidEffect

if TYPE_CHECKING:
    from boto3.dynamodb.conditions import ConditionBase

T = TypeVar("T")


class BaseTransaction(CommonTransaction):
    """What plain and async handlers share. Annotate with it a helper that only stages."""

    def __init__(self, makings: Makings, draft: Draft, savepoints: Savepoints) -> None:
        super().__init__(makings)
        self._draft, self._savepoints = draft, savepoints
        self._stage = savepoints.stage  # every change to the draft goes through this

    @step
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

    @step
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

    @step
    def delete(self, item: Item, *, condition: ConditionBase | None = None) -> None:
        self._require(item, None, condition)
        self._stage(Draft.write, item, DELETE)

    @step
    def check(self, item: Item, condition: ConditionBase) -> None:
        """Commit only if the condition holds on the item."""
        self._stage(Draft.require, item, Guard(conditions=(Condition.of(condition),)))

    @step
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
                raise InvalidEffect(
                    naming("the floor of {} is above its ceiling", paths.root(name))
                )
            span = Range(low, False, high, False).before(change)
        guard = Guard(None if create else True, ranges={name: span})
        self._stage(Draft.change, item, guard, Write(deltas={name: change}))

    @step
    def append(
        self, item: Item, attribute: Name, values: Iterable[Any], create: bool = False
    ) -> None:
        """Add these to the end of a list without reading it. A missing list counts as empty."""
        name = self._name(item, attribute)
        self._edit(item, name, Edit(tuple(arguments.members(name, values, "append"))), create)

    @step
    def add_to_set(
        self, item: Item, attribute: Name, values: Iterable[Any], create: bool = False
    ) -> None:
        """Add these to a set without reading it. A missing set counts as empty."""
        name = self._name(item, attribute)
        self._edit(
            item, name, Edit(added=arguments.set_members(name, values, "add_to_set")), create
        )

    @step
    def remove_from_set(self, item: Item, attribute: Name, values: Iterable[Any]) -> None:
        """Take these out of a set without reading it. DynamoDB removes a set that becomes empty."""
        name = self._name(item, attribute)
        members = arguments.set_members(name, values, "remove_from_set")
        self._edit(item, name, Edit(removed=members), False)

    @step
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
