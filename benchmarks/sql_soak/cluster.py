"""A primary and its synchronous standby, and the ways in which they fail."""

from __future__ import annotations

import os
import signal
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psycopg

from onceward.local.postgres.server import PostgresServer

SETTINGS = {
    "synchronous_standby_names": "standby",
    "wal_retrieve_retry_interval": "50ms",
    "wal_keep_size": "1GB",
    "shared_buffers": "128MB",
    "deadlock_timeout": "100ms",
    # Only a commit that waits for the log writes it, so that a crash loses all that did not.
    "wal_writer_delay": "10s",
    "wal_buffers": "16MB",
    "bgwriter_lru_maxpages": 0,
    "autovacuum": "off",
}
STALL_SECONDS = 0.4
FAULTS = ("immediate shutdowns", "promotions", "killed primaries", "killed standbys")


class Cluster:
    """`address` is a file, which always holds the connection string of the current primary."""

    def __init__(self, servers: ExitStack, address: Path) -> None:
        self._servers, self._address = servers, address
        self.faults: Counter[str] = Counter()
        self._follow(servers.enter_context(PostgresServer(SETTINGS)))

    def connect(self) -> psycopg.Connection[Any]:
        return psycopg.connect(self._primary.url(), autocommit=True)

    def fail(self) -> str:
        """Cause the next fault in turn. Returns its name, once commits work again."""
        fault = FAULTS[self.faults.total() % len(FAULTS)]
        self.faults[fault] += 1
        if fault == "killed standbys":
            self._standby.kill()
            time.sleep(STALL_SECONDS)
            self._standby.start()
        elif fault == "promotions":
            # The standby falls behind first, so a commit that did not wait for it is lost.
            self._stall("walsender")
            self._primary.kill()
            self._primary.close()
            self._standby.promote()
            self._follow(self._standby)
        else:
            # Whatever its delay, this process writes each page of the log as soon as it is full.
            writer = self._stall("walwriter")
            if fault == "killed primaries":
                self._primary.kill()
            else:
                self._shut_down(writer)
            self._primary.start()
        self._await_standby()
        return fault

    def _stall(self, backend_type: str) -> int:
        with self.connect() as connection:
            query = "SELECT pid FROM pg_stat_activity WHERE backend_type = %s"
            ((pid,),) = connection.execute(query, [backend_type])
        os.kill(pid, signal.SIGSTOP)
        time.sleep(STALL_SECONDS)
        return int(pid)

    def _shut_down(self, stalled: int) -> None:
        """The server would wait five seconds for the stalled process, and then kill it."""
        os.kill(int((self._primary.data / "postmaster.pid").read_text().split()[0]), signal.SIGQUIT)
        os.kill(stalled, signal.SIGKILL)
        self._primary.stop("immediate")

    def _follow(self, primary: PostgresServer) -> None:
        """Send the consumers to this server, and give it a new standby."""
        self._primary = primary
        written = self._address.with_suffix(".new")
        written.write_text(primary.url())
        written.replace(self._address)
        self._standby = self._servers.enter_context(PostgresServer(SETTINGS, standby_of=primary))
        self._await_standby()

    def _await_standby(self) -> None:
        query = (
            "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'"
        )
        deadline = time.monotonic() + 60
        with self.connect() as connection:
            while not connection.execute(query).fetchall():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the standby did not catch up:\n{self._standby.log()}")
                time.sleep(0.02)
