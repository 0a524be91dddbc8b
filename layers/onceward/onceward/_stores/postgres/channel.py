"""One run's transaction in the database. It begins only when the run first needs an answer."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar, cast

import psycopg
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus

from onceward._concurrency import jobs
from onceward._core.boundary.endings import Again, Failed
from onceward._core.running.timer import Watch
from onceward._core.stored.records import Record
from onceward._stores.postgres import faults
from onceward._stores.postgres.faults import Kind
from onceward._stores.postgres.records import encoded, version_text
from onceward._stores.postgres.script import Job, Script
from onceward._stores.postgres.shared import Shared
from onceward._stores.postgres.wire import Command, Line, Request, milliseconds
from onceward._stores.postgres.work import ENDED, Work
from onceward.errors import Interrupt, OncewardError

T = TypeVar("T")

# A rollback undoes every setting, but keeps the advisory locks that belong to the connection.
_ROLLBACK: list[Command] = [(b"ROLLBACK", None), (b"SELECT pg_advisory_unlock_all()", None)]
# The server ends a statement this long after the run's time is up. Our own timer is then first,
# and it can tell which line of the handler was waiting.
_GRACE = 0.1


class Channel:
    def __init__(self, shared: Shared, watch: Watch) -> None:
        self._shared, self._watch, self._gate = shared, watch, watch.gate
        self._task = task = cast(Work, watch.task)
        assert task.subject is not None
        self._subject, self._room = task.subject, shared.room
        self._after: Job = {}
        if task.after is not None and task.after.identity is not None:
            self._after = {"after": task.after.identity[0], "after_run": task.after.run}
        self._run = task.run = secrets.randbits(63)
        self.script = Script()
        # Until the handler starts, it is one that is never committed.
        self.receipt: Callable[[], Record] = dict
        self.is_open = False
        self.is_troubled = False  # a statement has failed for a reason that may pass
        self.commit: Request | None = None
        self._line: Line | None = None
        self._users: set[object] = set()  # the handler's exchanges that are under way
        self._renew_at = 0.0
        self._handing_over = threading.Lock()  # between the run's thread and the core's

    def line(self) -> Line:
        if self._line is None:
            with self.waiting(), jobs.deadline(self._shared.replies_by):
                try:
                    self._line = self._shared.take_line(inline=self._watch.inline)
                except OncewardError as error:
                    self.step_back(error)
        return self._line

    def step_back(self, error: OncewardError) -> NoReturn:
        """It got no connection. Other runs may have them all, so fewer run at once from now on."""
        shared, task = self._shared, self._task
        together = min(self._room, len(shared.batch.workers.running))
        if shared.room == self._room:  # or else a run that began with this one has seen to that
            shared.room = max(together // 2, 1)
        self._gate.stop(task.after_outage(error, counts=self._room == 1))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For a wait that is not the handler's doing, and so does not count against its time."""
        since, token = time.monotonic(), object()
        self._watch.parked.add(token)
        try:
            yield
        finally:
            self._watch.give_back(time.monotonic() - since)
            self._watch.parked.discard(token)

    def guarded(self, exchange: PQGen[T]) -> PQGen[T]:
        """An exchange of the handler's own, with what has to come before and after it."""
        line = self.line()
        self._users.add(exchange)
        try:
            if not (self.is_open and line.is_busy):
                yield from self.catch_up()
            elif self.script.unsent and line.pgconn.pipeline_status:
                self._gate.misuse("tx.stage and savepoints cannot be used inside pipeline()")
            try:
                result = yield from exchange
            except psycopg.Error as error:
                self._note(error)
                self._require_open(line)
                raise
            self._require_open(line)
            return result
        finally:
            self._users.discard(exchange)

    def _note(self, error: psycopg.Error) -> None:
        """A conflict or an outage ends the run, even if the handler catches its error."""
        if ending := self._task.after_trouble(error):
            self._gate.shut(ending)
        elif faults.kind_of(error) is not Kind.OTHER:
            self.is_troubled = True
            self._task.message.overran |= time.monotonic() >= self._watch.limit

    def _require_open(self, line: Line) -> None:
        if line.pgconn.transaction_status == TransactionStatus.IDLE:
            self._gate.misuse(ENDED)

    def catch_up(
        self, *, always: bool = False, on_refusal: Callable[[Request], bool] = lambda _: False
    ) -> PQGen[None]:
        """Begin if need be, and send what is staged. Ends the run if any of that fails."""
        line = self.line()
        if self._gate.ending is not None:
            raise Interrupt
        is_sound = line.pgconn.transaction_status == TransactionStatus.INTRANS
        is_due = is_sound and time.monotonic() > self._renew_at
        if self.is_open and not (always or is_due or self.script.unsent):
            return
        if self.is_open:
            request = Request(self._commands(None, limited=is_due, always=always))
            yield from line.exchange(request, self._shared.replies_by)
        else:
            with self.waiting():  # for earlier messages on this line, a pooler, or a twin
                request = Request(self._commands(None, limited=True))
                yield from line.exchange(request, self._shared.replies_by)
        if request.error is not None and not on_refusal(request):
            self._gate.stop(self._task.after_failure_of(request))
        if self._gate.ending is not None:
            raise Interrupt
        self._require_open(line)

    def _commands(
        self, closing: Job | None, *, limited: bool, always: bool = False
    ) -> list[Command]:
        shared, commands = self._shared, list[Command]()
        opening = None if self.is_open else self._opening()
        if opening:
            commands.append((shared.begin, None))
        if limited:
            # The server counts from each statement's start, so the limits are renewed now and then.
            now, limit = time.monotonic(), self._watch.limit + _GRACE
            self._renew_at = now + max((limit - now) / 10, _GRACE)
            limits = max(milliseconds(limit), 100), milliseconds(shared.batch.commit_by)
            commands.append((shared.limit_time, [b"%d" % each for each in limits]))
        with self._gate.staging:
            parts = self.script.take(opening, closing) or [{}] * always
        self.is_open = True
        return commands + [
            (part.encode(), None) if isinstance(part, str) else (shared.run, [_json(part)])
            for part in parts
        ]

    def _opening(self) -> Job:
        receipt, (id, fingerprint) = self.receipt(), self._subject.identity[2:]
        return self._after | {
            "id": id,
            "fingerprint": fingerprint,
            "run": self._run,
            "now": int(time.time()),
            "expiration": int(receipt.get("expiration", 0)),
            "discarded": "discarded" in receipt,
            "message_id": self._task.message.id,
            "event_type": receipt.get("event_type"),
            "version": version_text(self._subject.calls.stored),
            "isolation": self._shared.isolation,
            "lock_ms": self._shared.lock_ms,
        }

    @property
    def is_free(self) -> bool:
        """Whether the handler has no statement under way."""
        return not (self.is_open and (self._users or self.line().is_busy))

    def send_commit(self) -> None:
        """On the core's thread this does not wait, so that the next handler can run meanwhile."""
        line, shared = self.line(), self._shared
        closing = {"close": shared.flush, "idle_ms": milliseconds(shared.batch.commit_by)}
        request = Request(self._commands(closing, limited=not self.is_open), b"COMMIT")
        with self._handing_over:
            if self._gate.ending is not None:
                raise Interrupt
            self.commit, self.is_open = request, False
        line.send(request, shared.replies_by)
        if not self._watch.inline:
            with self.waiting():
                line.wait(shared.replies_by)

    def roll_back(self) -> Again | Failed | None:
        """Returns an ending if the connection turns out to have been lost."""
        line = self._line
        if line is None or not self.is_open:
            return None
        was_free, self.is_open = self.is_free, False
        if line.is_alive and not was_free:
            line.close()
            return None
        line.drive(line.exchange(request := Request(_ROLLBACK), self._shared.replies_by))
        if request.error is None:
            return None
        line.close()
        return self._task.after_outage(faults.store_error(request.error))

    def let_go(self) -> None:
        """Called by the run's thread, at its end."""
        with self._handing_over:
            line, self._line = self._line, None
        if line is not None and not self._watch.inline:
            self._shared.pool.give_back(line)

    def cut(self) -> None:
        """Any thread may call this. The server rolls back whatever it has not committed."""
        with self._handing_over:
            if self._line is not None:
                self._line.close()


def _json(job: Job) -> bytes:
    return encoded(job).encode()
