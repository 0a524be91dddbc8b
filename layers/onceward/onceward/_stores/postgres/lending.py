"""The psycopg connection that a handler gets.

Each run has a new object around the same socket. So one that is kept after its run cannot reach
the next message's transaction, and nor can a row factory or an adapter that was set on it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NoReturn, TypeVar

import psycopg
from psycopg.abc import PQGen

from onceward._stores.postgres.channel import Channel
from onceward._stores.postgres.savepoints import SqlScopes
from onceward._stores.postgres.work import ENDED

T = TypeVar("T")


class Lent:
    """psycopg does all of its I/O in `wait`, which is where a run's rules are applied."""

    channel: Channel
    scopes: SqlScopes
    guard: Callable[[PQGen[Any]], PQGen[Any]]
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


class LentAsyncConnection(Lent, psycopg.AsyncConnection[Any]):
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
