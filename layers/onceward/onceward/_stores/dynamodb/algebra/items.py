"""Names for tables and their items."""

from __future__ import annotations

import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from boto3.dynamodb.types import Binary

from onceward._naming import naming
from onceward._stores.dynamodb.algebra import values
from onceward.errors import InvalidEffect, SetupError

_KEY_KINDS = (str, Decimal, Binary)
# The names of the tables that handlers in this process could write to.
writable: set[str] = set()
# Every Table that this process has declared with `version` or `queried`.
guarded: set[Table] = set()


@dataclass(frozen=True, init=False)
class Table:
    """An existing DynamoDB table. `table[pk]` and `table[pk, sk]` name an item.

    With `read_only`, handlers cannot write to it. In return, concurrent handlers that read the
    same item of it need not wait for each other before a call.

    `version` names a number that every write adds 1 to, so that it can guard a whole item.
    `queried` allows `tx.query`. Every consumer that writes to the table must declare these alike,
    and is refused if it does not: see docs/changes.md.
    """

    name: str
    key: str
    sort_key: str | None
    read_only: bool
    version: str | None
    queried: bool

    def __init__(
        self,
        name: str,
        *,
        key: str,
        sort_key: str | None = None,
        read_only: bool = False,
        version: str | None = None,
        queried: bool = False,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]{3,255}|arn:\S+", name, re.ASCII):
            raise SetupError(
                naming("Table takes a table's name (!Ref in a template), not {!r}", name)
            )
        names = (key,) if sort_key is None else (key, sort_key)
        if not all(isinstance(part, str) and part for part in names) or key == sort_key:
            raise SetupError(
                naming("table {}: key= and sort_key= name its two key attributes", name)
            )
        if version is not None and (not isinstance(version, str) or version in ("", *names)):
            raise SetupError(
                naming("table {}: version= names an attribute that is not a key", name)
            )
        if queried and sort_key is None:
            raise SetupError(naming("table {}: queried=True needs a sort_key=", name))
        vars(self).update(name=name, key=key, sort_key=sort_key, read_only=read_only)
        vars(self).update(version=version, queried=queried)
        if not read_only:
            writable.add(self.short_name)
        if version or queried:
            guarded.add(self)

    @cached_property
    def short_name(self) -> str:
        """The same whether it was declared by its name or by its ARN."""
        return self.name.rpartition("/")[2]

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        return (self.key,) if self.sort_key is None else (self.key, self.sort_key)

    def __getitem__(self, key: Any) -> Item:
        if type(key) is str and self.sort_key is None and key.isascii() and 0 < len(key) <= 2048:
            return Item(self, {self.key: key})  # the usual case, at a quarter of the cost
        parts = key if isinstance(key, tuple) else (key,)
        names = self.key_names
        if len(parts) != len(names):
            raise SetupError(
                naming(
                    "an item of table {} is named by " + " and ".join(["{}"] * len(names)),
                    self.name,
                    *names,
                )
            )
        return Item(self, self._checked(parts))

    def partition(self, key: Any) -> Any:
        """A partition key as it is stored."""
        return self._checked((key,))[self.key]

    def _checked(self, parts: tuple[Any, ...]) -> values.Attributes:
        attributes = {}
        for name, part, limit in zip(self.key_names, parts, (2048, 1024), strict=False):
            value = attributes[name] = values.stored(part, name)
            if not isinstance(value, _KEY_KINDS) or not 0 < values.size(value) <= limit:
                raise InvalidEffect(
                    naming(
                        "key {} of table {} must be a number, "
                        "or a string or bytes of 1 to {n} bytes",
                        name,
                        self.name,
                        n=limit,
                    )
                )
        return attributes

    __iter__ = None  # Python would otherwise iterate for ever through __getitem__


class Item:
    """A table and a key. Two Table objects of one name give equal items, as they do in DynamoDB."""

    __slots__ = ("__hash__", "_identity", "key", "table")

    def __init__(self, table: Table, key: values.Attributes) -> None:
        self.table = table
        self.key = key
        self._identity: tuple[object, ...] = (table.name, *sorted(key.items()))
        # An item is hashed dozens of times. This is a built-in function that returns the number,
        # which Python calls much faster than a method of ours.
        self.__hash__ = hash(self._identity).__int__  # type: ignore[method-assign]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Item) and self._identity == other._identity

    def __repr__(self) -> str:
        return f"{self.table.name}[{', '.join(map(repr, self.key.values()))}]"
