"""Hides the numbers that sequences gave out during a run.

A transaction that rolls back still uses up its numbers, so after a fault the same rows have other
ids. Such an id is left out of the comparison, and a foreign key to it stands for the row itself.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from onceward.local.postgres import catalog
from onceward.local.postgres.catalog import Column, Serial
from onceward.local.postgres.database import Database
from onceward.local.postgres.link import Row

HIDDEN = "*"
DEPTH = 3  # of foreign keys that are followed, since they can go round in a circle


class Serials:
    """Make it before the first invocation. The numbers of the seeded rows then stay visible."""

    def __init__(self, database: Database) -> None:
        self._link = database.link
        self._before = catalog.serials(self._link)

    def were_drawn(self) -> bool:
        return catalog.serials(self._link) != self._before

    def hidden(
        self, tables: Mapping[str, Collection[Row]], ignore: Collection[str]
    ) -> dict[str, list[Row]]:
        """The same rows without those numbers, or the columns that `ignore` names."""
        after = catalog.serials(self._link)
        references = catalog.references(self._link)

        def varies(column: Column, value: Any) -> bool:
            if column[1] in ignore or ".".join(column) in ignore:
                return True
            return _was_drawn(value, self._before.get(column), after.get(column))

        def cell(column: Column, value: Any, depth: int) -> Any:
            target = references.get(column)
            if varies(column, value):
                return HIDDEN
            if target is None or value is None:
                return value
            if depth == DEPTH:
                return HIDDEN if varies(target, value) else value
            if not varies(target, value):  # but it may be a foreign key in its turn
                return cell(target, value, depth + 1)
            rows = (row for row in tables.get(target[0], ()) if row[target[1]] == value)
            return next((whole(target[0], row, depth + 1) for row in rows), HIDDEN)

        def whole(table: str, row: Row, depth: int = 0) -> Row:
            return {name: cell((table, name), value, depth) for name, value in row.items()}

        return {table: [whole(table, row) for row in rows] for table, rows in tables.items()}


def _was_drawn(value: Any, before: Serial | None, after: Serial | None) -> bool:
    if after is None or after.last is None or value is None:
        return False
    return bool(value <= after.last and (not before or before.last is None or value > before.last))
