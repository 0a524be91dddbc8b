"""What a handler can do. It stages effects, and cannot commit them."""

from __future__ import annotations

from collections.abc import Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

from onceward._core.transaction import AsyncCalling, PlainCalling
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.staging import reading
from onceward._stores.dynamodb.staging.base_transaction import BaseTransaction
from onceward._stores.dynamodb.staging.draft import Draft

if TYPE_CHECKING:
    from boto3.dynamodb.conditions import ConditionBase

T = TypeVar("T")


class Transaction(BaseTransaction, PlainCalling):
    """A handler's effects. They commit with its message's receipt, or not at all."""

    @overload
    def get(self, item: Item) -> dict[str, Any] | None: ...

    @overload
    def get(self, item: Item, model: type[T]) -> T | None: ...

    def get(self, item: Item, model: type[Any] | None = None) -> Any:
        """The item or None. The commit holds only if it, or the model's fields, are unchanged."""
        return self._read(reading.get, item, model)

    def exists(self, item: Item) -> bool:
        """Whether the item exists. Changes to its attributes do not stop the commit."""
        return self._read(Draft.exists, item)

    @overload
    def query(
        self,
        table: Table,
        partition_key: Any,
        condition: ConditionBase | None = None,
        reverse: bool = False,
        limit: int | None = None,
    ) -> list[dict[str, Any]]: ...

    @overload
    def query(
        self,
        table: Table,
        partition_key: Any,
        condition: ConditionBase | None = None,
        reverse: bool = False,
        limit: int | None = None,
        *,
        model: type[T],
    ) -> list[T]: ...

    def query(
        self,
        table: Table,
        partition_key: Any,
        condition: ConditionBase | None = None,
        reverse: bool = False,
        limit: int | None = None,
        *,
        model: type[Any] | None = None,
    ) -> list[Any]:
        """A partition's items in key order. The commit holds only if the partition is unchanged."""
        return self._read(reading.query, table, partition_key, condition, reverse, limit, model)

    def candidates(
        self,
        table: Table,
        index: str,
        condition: ConditionBase,
        reverse: bool = False,
        limit: int | None = None,
    ) -> list[Item]:
        """Items that an index suggests. It may be out of date, so `get` each before trusting it."""
        return self._read(reading.candidates, table, index, condition, reverse, limit)


class AsyncTransaction(BaseTransaction, AsyncCalling):
    """The `tx` of an `async def` handler. Await its reads and `call`; the rest only stage."""

    @overload
    def get(self, item: Item) -> Coroutine[Any, Any, dict[str, Any] | None]: ...

    @overload
    def get(self, item: Item, model: type[T]) -> Coroutine[Any, Any, T | None]: ...

    def get(self, item: Item, model: type[Any] | None = None) -> Coroutine[Any, Any, Any]:
        """The item or None. The commit holds only if it, or the model's fields, are unchanged."""
        return self._gate.off_the_loop("tx.get", partial(self._read, reading.get, item, model))

    def exists(self, item: Item) -> Coroutine[Any, Any, bool]:
        """Whether the item exists. Changes to its attributes do not stop the commit."""
        return self._gate.off_the_loop("tx.exists", partial(self._read, Draft.exists, item))

    @overload
    def query(
        self,
        table: Table,
        partition_key: Any,
        condition: ConditionBase | None = None,
        reverse: bool = False,
        limit: int | None = None,
    ) -> Coroutine[Any, Any, list[dict[str, Any]]]: ...

    @overload
    def query(
        self,
        table: Table,
        partition_key: Any,
        condition: ConditionBase | None = None,
        reverse: bool = False,
        limit: int | None = None,
        *,
        model: type[T],
    ) -> Coroutine[Any, Any, list[T]]: ...

    def query(
        self,
        table: Table,
        partition_key: Any,
        condition: ConditionBase | None = None,
        reverse: bool = False,
        limit: int | None = None,
        *,
        model: type[Any] | None = None,
    ) -> Coroutine[Any, Any, list[Any]]:
        """A partition's items in key order. The commit holds only if the partition is unchanged."""
        return self._gate.off_the_loop(
            "tx.query",
            partial(
                self._read, reading.query, table, partition_key, condition, reverse, limit, model
            ),
        )

    def candidates(
        self,
        table: Table,
        index: str,
        condition: ConditionBase,
        reverse: bool = False,
        limit: int | None = None,
    ) -> Coroutine[Any, Any, list[Item]]:
        """Items that an index suggests. It may be out of date, so `get` each before trusting it."""
        return self._gate.off_the_loop(
            "tx.candidates",
            partial(self._read, reading.candidates, table, index, condition, reverse, limit),
        )
