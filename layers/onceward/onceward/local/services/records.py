"""Our own records in the local idempotency tables, under their usual names in any layout."""

from __future__ import annotations

from collections.abc import Mapping

from onceward._core.stored.records import Swap
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward._stores.dynamodb.api import layout as layouts
from onceward._stores.dynamodb.api.layout import Layout
from onceward.errors import SetupError
from onceward.local.names import StackError
from onceward.local.services import tables
from onceward.local.services.moto_patches.dynamodb import backend
from onceward.local.template.blueprint import TABLE, Blueprint


class Records:
    """One idempotency table. Use it with the cloud's lock held."""

    def __init__(self, blueprint: Blueprint, table: str) -> None:
        self.name = blueprint.find(table, TABLE).name
        users = (function.environment for function in blueprint.functions.values())
        try:
            found = [layouts.of(one) for one in users if one.get("IDEMPOTENCY_TABLE") == self.name]
        except SetupError as error:
            raise StackError(str(error)) from None
        # Each function may keep its receipts in a partition of its own.
        self._layouts = list(dict.fromkeys(found))

    @property
    def is_shared(self) -> bool:
        """Whether it may hold business items too."""
        return self._layouts != [layouts.DEFAULT]

    def read(self, stored: Attributes) -> Attributes | None:
        """The record that this item is, or None if it is a business item."""
        for layout in self._layouts:
            if record_id := layout.id_of(stored):
                return layout.record(record_id, stored)
        return None

    def all(self, prefix: str = "") -> list[Attributes]:
        """`prefix` picks one kind by its id, and begins with "onceward:"."""
        return list(filter(None, map(self.read, tables.scan(self.name, prefix).values())))

    def get(self, record_id: str) -> Attributes | None:
        layout, stored = self._find(record_id)
        return stored and layout.record(record_id, stored)

    def replace(self, record: Attributes) -> None:
        tables.put(self.name, self._find(record["id"])[0].stored(record))

    def apply(self, changes: Mapping[str, Swap]) -> None:
        """Each replaces a record. The lock keeps other writers out, so no guard is needed."""
        for swap in changes.values():
            assert swap.after is not None
            self.replace(swap.after)

    def _find(self, record_id: str) -> tuple[Layout, Attributes | None]:
        keys = tuple(backend().get_table(self.name).table_key_attrs)
        for layout in (one for one in self._layouts if one.key_names == keys):
            if stored := tables.get(self.name, tuple(layout.key(record_id).values())):
                return layout, stored
        return self._layouts[0], None
