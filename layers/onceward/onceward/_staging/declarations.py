"""Refuses a table that one invocation uses through Table objects that disagree.

A write through a Table without `queried` or `version` leaves the counter or the version as it was.
A read through the other Table would then pass its guard, although the data has changed.
"""

from __future__ import annotations

import threading

from onceward._data.items import Table
from onceward.errors import UsageError


class Declarations:
    def __init__(self) -> None:
        self._used: dict[str, Table] = {}
        self._lock = threading.Lock()

    def admit(self, table: Table) -> None:
        if self._used.get(table.name) is table or (table.read_only and not _is_guarded(table)):
            return
        with self._lock:
            for other in self._used.values():
                if problem := _disagreement(table, other):
                    raise UsageError(
                        f"table {table.short_name} is declared {problem}, so a read could miss "
                        "a write: use one Table object for it"
                    )
            self._used[table.name] = table


def _is_guarded(table: Table) -> bool:
    return bool(table.queried or table.version)


def _disagreement(one: Table, other: Table) -> str | None:
    if one.name == other.name:
        if one.queried != other.queried:
            return "both with and without queried=True"
        return None if one.version == other.version else "twice, and version= differs"
    # Two ARNs that differ are two tables, in different accounts or Regions.
    by_name_and_arn = one.name == other.short_name or other.name == one.short_name
    if by_name_and_arn and (_is_guarded(one) or _is_guarded(other)):
        return "both by its name and by its ARN"
    return None
