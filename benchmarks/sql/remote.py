"""A throwaway server that is made to seem remote: each round trip and each flush takes time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.model import Json
from benchmarks.runtime import pinned
from benchmarks.sql.proxy import Proxy
from onceward.local.postgres.server import PostgresServer

ROUND_TRIP = 0.0005
SETTINGS = {
    "commit_delay": 2000,
    "commit_siblings": 0,
    "fsync": "on",
    "full_page_writes": "on",
    "shared_buffers": "1GB",
    "max_connections": 400,
    # Neither a vacuum nor a checkpoint may fall in one contender's turn and not in another's.
    "autovacuum": "off",
    "checkpoint_timeout": "1h",
    "max_wal_size": "8GB",
}


@dataclass(frozen=True)
class Remote:
    server: PostgresServer
    proxy: Proxy
    core: int  # where the contenders run

    def url(self, database: str) -> str:
        """The contenders' way in."""
        return self.server.url(database).replace(f":{self.server.port}/", f":{self.proxy.port}/")

    def connect(self, database: str = "postgres") -> psycopg.Connection[Any]:
        """The harness's own way in, with no delay."""
        return psycopg.connect(self.server.url(database), autocommit=True)

    def calibrate(self) -> None:
        """Loopback and the proxy take time of their own, so the delay is only what is missing."""
        for _ in range(4):
            missing = ROUND_TRIP - self.round_trip()
            self.proxy.delay.value = max(self.proxy.delay.value + missing, 0)

    def round_trip(self) -> float:
        """The median time of an empty query, from where the contenders run."""
        with pinned(self.core), psycopg.connect(self.url("postgres")) as connection:
            return _median(connection, b"", 200)

    def flush(self) -> float:
        """How much longer a commit takes when it waits for the log."""
        taken = []
        with self.connect() as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS flushes ()")
            for waits in ("off", "on"):
                connection.execute("SELECT set_config('synchronous_commit', %s, false)", [waits])
                taken.append(_median(connection, b"INSERT INTO flushes DEFAULT VALUES", 50))
        return taken[1] - taken[0]

    def cpu_seconds(self) -> dict[str, float]:
        """What the proxy, and the server's processes for clients, have used so far."""
        query = "SELECT pid FROM pg_stat_activity WHERE datname <> current_database()"
        with self.connect() as connection:
            server = sum(_cpu_seconds(pid) for (pid,) in connection.execute(query))
        return {"server_seconds": server, "proxy_seconds": _cpu_seconds(self.proxy.pid)}

    def conditions(self) -> Json:
        with self.connect() as connection:
            release = connection.info.parameter_status("server_version") or ""
        libraries = (f"{name} {version(name)}" for name in ("psycopg", "SQLAlchemy", "DBOS"))
        return {
            "round_trip": self.round_trip(),
            "flush": self.flush(),
            "versions": ", ".join([f"PostgreSQL {release.split()[0]}", *libraries]),
        }


def _cpu_seconds(pid: int | None) -> float:
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    except (FileNotFoundError, ProcessLookupError):  # a connection that has just closed
        return 0


def _median(connection: psycopg.Connection[Any], query: bytes, times: int) -> float:
    seconds = []
    for _ in range(times):
        start = time.monotonic()
        connection.pgconn.exec_(query)
        seconds.append(time.monotonic() - start)
    return statistics.median(seconds)


@contextmanager
def remote(core: int) -> Iterator[Remote]:
    with PostgresServer(SETTINGS) as server, closing(Proxy(server.port, ROUND_TRIP)) as proxy:
        yield Remote(server, proxy, core)
