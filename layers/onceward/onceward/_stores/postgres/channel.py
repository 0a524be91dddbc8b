"""One run's transaction in the database. It begins only when the run first needs an answer.

While the handler runs, its threads and tasks have the line, one at a time, inside `using`. Then
`take_over` shuts them out, and the run's own thread ends the transaction.
"""

from __future__ import annotations

import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar, cast

import psycopg
from psycopg.abc import PQGen
from psycopg.pq import TransactionStatus

from onceward._concurrency import jobs, threads
from onceward._core.boundary.endings import Again, Ending, Failed, Staged
from onceward._core.running.timer import Watch
from onceward._core.stored.records import Record
from onceward._stores.postgres import faults
from onceward._stores.postgres.faults import Kind
from onceward._stores.postgres.outbox import Row
from onceward._stores.postgres.records import encoded, version_text
from onceward._stores.postgres.script import Job, Script
from onceward._stores.postgres.shared import NOTE_TIME, Shared
from onceward._stores.postgres.wire import UNLOCK, Command, Line, Request, milliseconds
from onceward._stores.postgres.work import ENDED, Work
from onceward.errors import Interrupt, OncewardError, UsageError

T = TypeVar("T")

_ROLLBACK: list[Command] = [(b"ROLLBACK", None), (UNLOCK, None)]
# The server ends a statement this long after the run's time is up. Our own timer is then first,
# and it can tell which line of the handler was waiting.
_GRACE = 0.1
# A statement that took this much of our timeout may have met it, as no two clocks agree exactly.
_NEARLY = 0.95
_UNFINISHED = "the handler returned while a statement, a stream or a COPY was unfinished"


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
        # Nothing waits behind a run on a thread of its own, or behind the only task.
        batch, is_slow = shared.batch, task.is_slow or task.message.overruns
        self._is_pipelined = batch.workers.inline and not is_slow and len(batch.tasks) > 1
        self.script = Script()
        # Until the handler starts, it is one that is never committed.
        self.receipt: Callable[[], Record] = dict
        self.is_open = False
        self.is_troubled = False  # a statement has failed for a reason that may pass
        self.commit: Request | None = None
        self._line: Line | None = None
        self._users: dict[object, int] = {}  # each with its thread
        self._is_taken_over = False
        self._renew_at = 0.0
        self._timeout = math.inf  # the shortest that we have set for a statement, in seconds
        self._asked_at = 0.0  # the handler's latest statement began no sooner
        self._handing_over = threading.Lock()  # between the run's thread and the core's

    def line(self) -> Line:
        if self._line is None:
            with self.waiting(), jobs.deadline(self._shared.replies_by):
                try:
                    self._line = self._shared.take_line(inline=self._watch.inline)
                except OncewardError as error:
                    self.step_back(error)
        return self._line

    def step_back(self, error: OncewardError, *, is_starved: bool = False) -> NoReturn:
        """It got no connection. Other runs may have them all, so fewer run at once from now on."""
        shared, task = self._shared, self._task
        together = min(self._room, len(shared.batch.workers.running))
        if shared.room == self._room:  # or else a run that began with this one has seen to that
            shared.room = max(together // 2, 1)
        if is_starved and together == 1:
            task.not_before = shared.back_off()
        self._gate.stop(task.after_outage(error, counts=self._room == 1 and not is_starved))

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

    @contextmanager
    def using(self) -> Iterator[None]:
        token = object()
        try:
            with self._handing_over:
                if self._is_taken_over:
                    raise Interrupt
                self._users[token] = threading.get_ident()
            yield
        finally:
            self._users.pop(token, None)

    def take_over(self, ending: Ending) -> bool:
        """False if a statement of the handler's is unfinished. The line is then closed."""
        with self._handing_over:
            self._is_taken_over = True
        if isinstance(ending, Staged):  # a task of a savepoint that was rolled back may be waiting
            self._await_users(self._watch.limit)
        if not (self._others_use_it() or self.is_busy):
            return True
        self._gate.shut(Failed(UsageError(_UNFINISHED)) if isinstance(ending, Staged) else ending)
        self.cut()
        self._await_users(self._shared.replies_by)  # libpq is for one thread at a time
        self.cut()  # one of them may only now have connected
        self.is_open = False
        return False

    def _others_use_it(self) -> bool:
        return any(thread != threading.get_ident() for thread in self._users.copy().values())

    def _await_users(self, until: float) -> None:
        while self._others_use_it() and time.monotonic() < until:
            threads.rest()

    @property
    def is_busy(self) -> bool:
        """Whether a stream, a COPY or a pipeline of the handler's has the line."""
        return (
            self.is_open and self._line is not None and self._line.is_alive and self._line.is_busy
        )

    def guarded(self, exchange: PQGen[T]) -> PQGen[T]:
        """An exchange of the handler's own, with what has to come before and after it."""
        line = self.line()
        if not self.is_busy:
            yield from self.catch_up()
            self._asked_at = time.monotonic()
        elif line.pgconn.pipeline_status and self.script.has_unsent_from_here:
            self._gate.misuse("tx.stage and savepoints cannot be used inside pipeline()")
        try:
            result = yield from exchange
        except psycopg.Error as error:
            # psycopg raises OperationalError for mistakes of the caller's too.
            if error.sqlstate or not line.is_alive:
                self._note(error)
            self._require_open(line)
            raise
        if self._may_have_timed_out:  # and the handler's PL/pgSQL may have caught that
            self._gate.stop(self._task.after_timeout(psycopg.errors.QueryCanceled()))
        self._require_open(line)
        return result

    @property
    def _may_have_timed_out(self) -> bool:
        return time.monotonic() - self._asked_at >= _NEARLY * self._timeout

    def _note(self, error: psycopg.Error) -> None:
        """A conflict, an outage or our timeout ends the run, even if the handler catches it."""
        if ending := self._task.after_trouble(error):
            self._gate.shut(ending)
        elif faults.kind_of(error) is Kind.TIMEOUT:
            self.is_troubled = True
            self._task.message.overran |= time.monotonic() >= self._watch.limit
            if self._may_have_timed_out:  # a sooner one is the handler's own
                self._gate.shut(self._task.after_timeout(error))
        elif self._may_have_timed_out:  # and the handler's PL/pgSQL may have raised this instead
            self._gate.shut(self._task.after_timeout(psycopg.errors.QueryCanceled()))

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
        if self.is_busy:
            self._gate.misuse("tx.call cannot be used inside a stream, a COPY or pipeline()")
        is_sound = line.pgconn.transaction_status == TransactionStatus.INTRANS
        is_due = is_sound and time.monotonic() > self._renew_at
        if self.is_open and not (always or is_due or self.script.unsent):
            return
        if self.is_open:
            request = Request(self._commands(self._limit if is_due else None, None, always))
            yield from line.exchange(request, self._shared.replies_by)
        else:
            with self.waiting():  # for earlier messages on this line, a pooler, or a twin
                request = Request(self._commands(self._limit, None))
                yield from line.exchange(request, self._shared.replies_by)
        # If it has run out of time in `open`, it was waiting for a twin, and for a turn at most.
        self._task.is_hurried = self._is_pipelined and request.place == "open"
        if request.error is not None and not on_refusal(request):
            self._gate.stop(self._task.after_failure_of(request))
        if self._gate.ending is not None:
            raise Interrupt
        self._require_open(line)

    def _commands(
        self, limit: float | None, closing: Job | None, always: bool = False
    ) -> list[Command]:
        """With a `limit`, the server ends any statement that takes longer than from now to then."""
        shared, opening = self._shared, None if self.is_open else self._opening()
        with self._gate.staging:
            parts = self.script.take(opening, closing) or [{}] * always
        self.is_open = True
        limits = None if limit is None else self._limits(limit)
        commands = [command for part in parts for command in self._sending(part)]
        if limits is not None:
            # After an error, nothing works until the rollback to a savepoint that may come first.
            at = next((n for n, part in enumerate(parts) if not isinstance(part, str)), len(parts))
            commands.insert(at, (shared.limit_time, limits))
        # A stream's record is moved if it goes on timing out, and a timeout does not say what was
        # waiting. If our own tables are locked, this fails first, in a way that blames no record.
        if opening and self._task.message.on_stream and self._task.message.overruns:
            commands.insert(0, (shared.lock_tables, None))
        if opening and (names := self.line().settings):  # before our own limits change them
            commands.insert(0, (shared.keep, [encoded(names).encode()]))
        return [(shared.begin, None), *commands] if opening else commands

    def _sending(self, part: Job | str) -> list[Command]:
        if isinstance(part, str):
            return [(part.encode(), None)]
        shared, arguments = self._shared, [_json(part), b"%d ms" % (1000 * self._timeout)]
        if "open" in part:
            return [(shared.run_first, arguments)]
        return [(shared.execute, [NOTE_TIME]), (shared.run_later, arguments)]

    def _limits(self, limit: float) -> list[bytes]:
        """Never a lock_timeout: PL/pgSQL's WHEN OTHERS would catch that, and the rest commit."""
        # The server counts from each statement's start, so the limit is renewed now and then.
        now, statement = time.monotonic(), milliseconds(limit)
        self._renew_at = now + max((limit - now) / 10, _GRACE)
        self._timeout = min(self._timeout, statement / 1000)
        return [b"%d" % statement, b"%d" % milliseconds(self._shared.batch.commit_by)]

    def _opening(self) -> Job:
        receipt, identity = self.receipt(), self._subject.identity
        return self._after | {
            "id": identity.id,
            "fingerprint": identity.fingerprint,
            "run": self._run,
            "now": int(time.time()),
            "expiration": int(receipt.get("expiration", 0)),
            "discarded": "discarded" in receipt,
            "message_id": self._task.message.id,
            "event_type": receipt.get("event_type"),
            "version": version_text(self._subject.calls.stored),
            "isolation": self._shared.isolation,
            # The wait for a twin ends before the statement's own time, so that nobody is blamed.
            "lock_ms": max(milliseconds(self._ends_after(self._shared.share)) * 4 // 5, 1),
        }

    @property
    def _limit(self) -> float:
        return max(self._watch.limit, time.monotonic()) + _GRACE

    def _ends_after(self, turn: float) -> float:
        """For a wait that the handler has not asked for, if others may be waiting behind it."""
        return min(self._limit, time.monotonic() + turn) if self._is_pipelined else self._limit

    def take_its_time(self) -> None:
        """From now on the run does not step aside, as that would free the rows it has locked."""
        self._is_pipelined = False

    def send_commit(self, published: Row | None) -> None:
        """If the run is pipelined, this does not wait, and the next handler runs meanwhile."""
        line, shared = self.line(), self._shared
        closing: Job = {"close": shared.flush, "idle_ms": milliseconds(shared.batch.commit_by)}
        if (response := self.receipt()["data"]) != "null":
            closing |= {"id": self._subject.identity.id, "response": response}
        if published is not None:
            now, left = time.time(), milliseconds(shared.batch.commit_by) / 1000
            closing["outbox"] = published.columns(due_at=now, held_until=now + left)
        commands = self._commands(self._ends_after(shared.turn), closing)
        request = Request(commands, (b"COMMIT", UNLOCK))
        with self._handing_over:
            if self._gate.ending is not None:
                raise Interrupt
            self.commit, self.is_open, self._task.is_hurried = request, False, self._is_pipelined
        line.send(request, shared.replies_by)
        if not self._is_pipelined:
            with self.waiting():
                line.wait(shared.replies_by)

    def roll_back(self) -> Again | Failed | None:
        """Returns an ending if the connection turns out to have been lost."""
        line, was_open, self.is_open = self._line, self.is_open, False
        if line is None or not was_open:
            return None
        if (error := line.run(Request(_ROLLBACK), self._shared.replies_by).error) is None:
            return None
        line.close()
        return self._task.after_outage(faults.store_error(error), counts=not self._gate.ending)

    def start_afresh(self) -> PQGen[None]:
        """If an error has aborted the transaction, and no savepoint will mend it, roll it back."""
        line = self.line()
        is_aborted = line.pgconn.transaction_status == TransactionStatus.INERROR
        if is_aborted and not self.script.begins_with_a_rollback:
            self.is_open = False
            self.script.unsent.clear()
            yield from line.exchange(Request(_ROLLBACK), self._shared.replies_by)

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
