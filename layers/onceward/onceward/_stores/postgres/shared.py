"""What the runs of one invocation share."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass

from onceward._core.store import Batch
from onceward._stores.postgres.pool import Pool
from onceward._stores.postgres.precedence import Precedence
from onceward._stores.postgres.records import SqlRecords
from onceward._stores.postgres.wire import Line

# How many seconds to wait for a connection, while open transactions may be holding them all.
PATIENCE = 1.0
SHORT_TURN, LONG_TURN = 0.025, 0.5  # seconds

# PL/pgSQL that names query_canceled can catch our timeout, and go on without the statement that it
# has cut short. So a job that has taken as long as its second argument fails, however it has ended.
# The server's timer starts before the job has arrived, which is earlier than statement_timestamp().
# So the time is counted from the BEGIN that is sent with the job, or else from a time noted for it.
_RUN = (
    "SELECT {schema}.execute(jsonb_build_object('sql', 'DO $$BEGIN RAISE query_canceled; END$$')) "
)
_RUN_FIRST = _RUN + "FROM {schema}.run($1) WHERE clock_timestamp() - now() >= $2"
# The subquery makes the server read the setting first, as the job may end with RESET ALL.
_RUN_LATER = _RUN + (
    "FROM to_timestamp(current_setting('onceward.noted')::float8) AS noted "
    "WHERE (SELECT clock_timestamp() - noted FROM {schema}.run($1)) >= $2"
)
NOTE_TIME = (  # for `execute`, in schema.sql
    b"""{"sql": "SELECT set_config('onceward.noted', """
    b"""extract(epoch FROM clock_timestamp())::numeric::text, true)"}"""
)
_LOCK_TABLES = (
    "LOCK {schema}.receipts, {schema}.records, {schema}.outbox IN ROW EXCLUSIVE MODE NOWAIT"
)


@dataclass
class Shared:
    batch: Batch
    pool: Pool
    records: SqlRecords
    isolation: str
    flush: str
    room: int  # how many handlers may run at once. It shrinks if connections run short.
    line: Line | None = None  # for the runs on the core's own thread, which follow each other on it
    has_calls: bool = False  # a handler has come to a call
    conflicts: int = 0
    has_timed_out: bool = False  # a statement has, in this invocation
    starved: int = 0  # how often a call has got no second connection, with no other run at work
    not_before: float = 0  # when handlers may start again after that

    def __post_init__(self) -> None:
        self.precedence = Precedence(self.batch)
        # The rest of the time is for reading the receipts of whatever has had no reply.
        self.replies_by = (self.batch.pace.run_by + self.batch.commit_by) / 2
        self.begin = f"BEGIN ISOLATION LEVEL {self.isolation.upper()}".encode()
        self.limit_time = f"SELECT {self.pool.schema}.limit_time($1, $2)".encode()
        self.keep = f"SELECT {self.pool.schema}.keep($1)".encode()
        self.execute = f"SELECT {self.pool.schema}.execute($1)".encode()
        self.run_first, self.run_later, self.lock_tables = (
            sql.format(schema=self.pool.schema).encode()
            for sql in (_RUN_FIRST, _RUN_LATER, _LOCK_TABLES)
        )

    @property
    def patience(self) -> float:
        """For how long a call waits until a pooler serves its second connection.

        The first wait is long, in case the server is merely slow. Once that has failed, the pool
        is known to be full, and waiting with a transaction open would only keep it so.
        """
        return (0.05 * self.starved or PATIENCE) * (1 + random.random())

    def back_off(self) -> float:
        """Invocations that each hold one connection and wait for another have to take turns.

        Returns when the starved task may run again, which is after the others have had a chance.
        """
        self.starved += 1
        seconds = random.random() * min(0.25 * 2**self.starved, 8)
        self.not_before = time.monotonic() + seconds
        return self.not_before + seconds / 4

    def take_line(self, *, inline: bool) -> Line:
        if not inline:
            return self.pool.take()
        if self.line is None or not self.line.is_alive:
            self.await_line()
            self.line = self.pool.take()
            self.line.has_timed_out = False
        return self.line

    def await_line(self) -> None:
        """Wait for the replies to the commits that the core's thread has sent."""
        if (line := self.line) is not None:
            self.line = None
            line.wait(self.replies_by)
            self.pool.give_back(line)

    @property
    def share(self) -> float:
        """Each message's equal share of a quarter of the time left, or else the short turn."""
        count = len(self.batch.tasks) + self.batch.unopened
        return max(self._quarter / (count or 1), SHORT_TURN)

    @property
    def turn(self) -> float:
        """For how many seconds a message may hold up those behind it on the core's line.

        A slow statement that is cancelled has to do all of its work again, so turns are long at
        first. Once one has run out, many more may be about to wait for the same lock.
        """
        if self.has_timed_out or (self.line is not None and self.line.has_timed_out):
            return self.share
        return max(self.share, LONG_TURN)

    def await_room(self) -> None:
        """Keep the turns that are under way from adding up to over a quarter of the time left."""
        if self.line is not None:
            most = max(int(self._quarter / self.turn), 2)
            if self.line.unanswered >= most:
                self.line.wait(self.replies_by, leaving=most // 2)

    @property
    def _quarter(self) -> float:
        return (self.batch.pace.run_by - time.monotonic()) / 4
