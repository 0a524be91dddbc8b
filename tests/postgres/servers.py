"""A server that a test may crash, and that writes its log only when a commit demands it."""

import os
import signal
from contextlib import contextmanager

from onceward._stores.postgres.pool import migrate
from onceward.local.postgres.server import PostgresServer
from tests.postgres.harness import Database, until

LAZY = {
    "wal_writer_delay": "10s",
    "bgwriter_lru_maxpages": 0,
    "autovacuum": "off",
    "max_connections": 200,
}


class Crashable(Database):
    def __init__(self, server):
        self.server, self._log_writer = server, None
        super().__init__(server.url())
        self.reset()

    def stop_log_writer(self):
        """Whatever its delay, a commit can wake it. From now on only flushes write the log."""
        writer = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'WalWriterMain'"

        def stop_while_it_rests():
            for pid in self(writer):
                os.kill(pid, signal.SIGSTOP)
                if self(writer):
                    return pid
                os.kill(pid, signal.SIGCONT)
            return None

        self("CHECKPOINT")
        self._log_writer = until(stop_while_it_rests)

    def shut_down(self):
        """As in a crash: what the log's buffers hold is lost."""
        self.close()
        if self._log_writer:  # a stopped process would hold the shutdown up
            os.kill(self._log_writer, signal.SIGKILL)
        self._log_writer = None
        self.server.stop("immediate")

    def kill(self):
        self.close()
        self._log_writer = None
        self.server.kill()

    def crash(self):
        self.shut_down()
        self.start()

    def start(self):
        self.server.start()
        self.reconnect()

    def require_standby(self, name):
        """Commits wait for this standby from now on, or for none if the name is empty."""
        self.close()
        self.server.stop("fast")
        self.server.settings["synchronous_standby_names"] = name
        self.start()

    def waiting_for_standby(self):
        return self.backends("wait_event = 'SyncRep'")


@contextmanager
def lazy_server():
    with PostgresServer(LAZY | {"restart_after_crash": "off"}) as server:
        migrate(server.url(), "onceward")
        yield server
