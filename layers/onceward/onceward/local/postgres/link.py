"""The local stack's own connections, which are not recorded and meet no faults."""

from __future__ import annotations

import select
import threading
from contextlib import suppress
from functools import cache
from typing import Any

import psycopg
from psycopg.adapt import Loader
from psycopg.pq import Format
from psycopg.rows import dict_row

from onceward.local.names import StackError
from onceward.local.postgres import routing

Row = dict[str, Any]
Connection = psycopg.Connection[Row]


def connect(url: str) -> Connection:
    try:
        with routing.unrouted():
            connection = psycopg.connect(
                url,
                autocommit=True,
                row_factory=dict_row,
                prepare_threshold=None,
                connect_timeout=10,
                client_encoding="UTF8",
                options="-c DateStyle=ISO,YMD",  # a seed's 04/03/2026 is refused, not guessed
                # Functions come through our proxy, which has no TLS. A server that insists on it
                # should say so now.
                sslmode="disable",
                gssencmode="disable",
            )
    except psycopg.OperationalError as error:
        raise StackError(f"cannot connect to the database server: {reason_of(error)}") from None
    for kind in ("date", "timestamp", "timestamptz"):
        usual = connection.adapters.get_loader(connection.adapters.types[kind].oid, Format.TEXT)
        connection.adapters.register_loader(kind, _or_as_text(usual))
    return connection


@cache
def _or_as_text(usual: Any) -> type[Any]:
    """Python has no time for 'infinity', and one such row would make its table unreadable."""

    class OrAsText(Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            self._usual = usual(oid, context)

        def load(self, data: Any) -> Any:
            try:
                return self._usual.load(data)
            except psycopg.DataError:
                return bytes(data).decode()

    return OrAsText


def reason_of(error: Exception) -> str:
    """On one line."""
    if isinstance(error, psycopg.Error) and error.diag.message_primary:
        parts = error.diag.message_primary, error.diag.message_detail
        return " ".join(": ".join(filter(None, parts)).split())
    return " ".join(str(error).split())


class Link:
    """A connection that opens on first use, and again after a test has restarted the server."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    @property
    def connection(self) -> Connection:
        with self._lock:
            if self._connection is None or not _is_alive(self._connection):
                self._connection = connect(self.url)
            return self._connection

    def rows(self, query: Any, params: Any = None) -> list[Row]:
        """Those of the last statement, or none if it returns none."""
        cursor = self.connection.execute(query, params)
        while cursor.nextset():
            pass
        return [] if cursor.description is None else cursor.fetchall()

    def close(self) -> None:
        if self._connection:
            self._connection.close()


def _is_alive(connection: Connection) -> bool:
    # A server seldom has anything to say to an idle connection, other than goodbye.
    if not connection.closed:
        waiting = select.poll()
        waiting.register(connection.fileno(), select.POLLIN)
        if waiting.poll(0):
            with suppress(psycopg.OperationalError):
                connection.execute("")
    return not connection.closed
