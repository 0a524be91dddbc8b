"""The psycopg connection that a handler gets.

Each run has a new object around the same socket. So one that is kept after its run cannot reach
the next message's transaction, and nor can a row factory or an adapter that was set on it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import wraps
from typing import Any, NoReturn, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn

from onceward._core.boundary.gate import Gate
from onceward._stores.postgres.channel import Channel
from onceward._stores.postgres.savepoints import SqlScopes
from onceward._stores.postgres.work import ENDED

T = TypeVar("T")


class Lent:
    """psycopg does all of its I/O in `wait`, which is where a run's rules are applied."""

    gate: Gate
    channel: Channel
    scopes: SqlScopes
    guard: Callable[[PQGen[Any]], PQGen[Any]]
    admit: Callable[[], None]  # raises unless this task or thread may use the database now
    refuse: Callable[[str], NoReturn]
    # This is `tx.savepoint`. So whatever holds the connection holds `tx`, and the check for a task
    # that is left behind covers it.
    savepoint: Callable[[], Any]

    def __del__(self, *_: Any) -> None:
        """Its socket is meant to outlive it, so psycopg need not warn that it was left open."""


class LentConnection(Lent, psycopg.Connection[Any]):
    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        guarded = self.guard(gen)
        with self.channel.using():
            return super().wait(guarded, *args, **kwargs)  # type: ignore[no-any-return]

    def _begin(self) -> None:
        """psycopg looks at the line before it comes to `wait`, and may find earlier commits."""
        if not self.channel.is_open:
            self.catch_up()

    def catch_up(self) -> None:
        with self.lock:
            self.wait(_nothing())

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        self._begin()
        return super().cursor(*args, **kwargs)

    def pipeline(self) -> Any:
        self._begin()
        return super().pipeline()

    @contextmanager
    def transaction(
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> Iterator[psycopg.Transaction]:
        """It is a savepoint of ours, so that it covers the session and calls too."""
        block = psycopg.Transaction(self, savepoint_name, force_rollback)
        with _ending(block), self.savepoint():
            yield block
            if force_rollback:
                raise psycopg.Rollback(block)

    def commit(self) -> None:
        self.refuse(ENDED)

    rollback = close = commit


def must_be_awaited(what: str, lent_of: Callable[[Any], Lent], *names: str) -> Callable[[T], T]:
    """For a class. A statement that is not awaited would be missing from a run that commits."""

    def noted(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            coroutine = method(self, *args, **kwargs)
            return lent_of(self).gate.to_await(f"{what}.{method.__name__}", coroutine)

        return call

    def decorate(kind: T) -> T:
        for name in names:
            setattr(kind, name, noted(getattr(kind, name)))
        return kind

    return decorate


@must_be_awaited("cursor", lambda cursor: cursor.connection, "execute", "executemany")
class LentAsyncCursor(psycopg.AsyncCursor[Any]):
    pass


@must_be_awaited("tx.connection", lambda connection: connection, "execute")
class LentAsyncConnection(Lent, psycopg.AsyncConnection[Any]):
    def __init__(self, pgconn: PGconn) -> None:
        super().__init__(pgconn)
        self.cursor_factory = LentAsyncCursor

    async def catch_up(self) -> None:
        async with self.lock:
            await self.wait(_nothing())

    async def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        guarded = self.guard(gen)
        with self.channel.using():
            return await super().wait(guarded, *args, **kwargs)  # type: ignore[no-any-return]

    @asynccontextmanager
    async def transaction(
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> AsyncIterator[psycopg.AsyncTransaction]:
        block = psycopg.AsyncTransaction(self, savepoint_name, force_rollback)
        with _ending(block):
            async with self.savepoint():
                yield block
                if force_rollback:
                    raise psycopg.Rollback(block)

    def commit(self) -> NoReturn:  # not async, so that it is refused even with no `await`
        self.refuse(ENDED)

    rollback = close = commit


@contextmanager
def _ending(block: object) -> Iterator[None]:
    """psycopg's `Rollback` stops at the block that it names, or else at the innermost."""
    try:
        yield
    except psycopg.Rollback as rollback:
        if rollback.transaction not in (None, block):
            raise


def _nothing() -> PQGen[None]:
    yield from ()
