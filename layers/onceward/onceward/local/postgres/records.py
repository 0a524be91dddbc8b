"""Onceward's records in a local database, as `OperatorRecords`."""

from __future__ import annotations

from collections.abc import Callable

from psycopg import errors
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from onceward._core.stored.records import Record
from onceward._stores.postgres import faults
from onceward._stores.postgres.pool import Pool
from onceward._stores.postgres.records import SqlRecords
from onceward._stores.postgres.wire import Command
from onceward.local.postgres.link import Link
from onceward.local.records import Kind, existing


class _Direct(Pool):
    """The store's own pool would go through the proxy, and meet the test's faults."""

    def __init__(self, link: Link, schema_name: str) -> None:
        super().__init__(link.url, schema_name)
        self._link = link

    def transact(self, command: Command) -> PGresult:
        connection = self._link.connection
        with connection.lock:
            result = connection.pgconn.exec_params(*command)
        if result.status == ExecStatus.FATAL_ERROR:
            raise faults.store_error(errors.error_from_result(result))
        return result


class LocalRecords(SqlRecords):
    def __init__(self, link: Link, schema_name: str) -> None:
        super().__init__(pool := _Direct(link, schema_name))
        self._link = link
        self._ids = f"SELECT id FROM {pool.schema}.records WHERE starts_with(id, %s) ORDER BY id"

    def scan(
        self, kind: Kind, visit: Callable[[Record], None], most_pages: int | None = None
    ) -> bool:
        """It finds no receipt by itself, as a receipt's row has only a hash of its id."""
        ids = [row["id"] for row in self._link.rows(self._ids, [kind.prefix])]
        for record in existing(self, ids).values():
            if not kind.having or kind.having in record:
                visit(record)
        return True
