"""The psycopg connection that a handler gets.

Each run has a new object around the same socket. So one that is kept after its run cannot reach
the next message's transaction, and nor can a row factory or an adapter that was set on it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import psycopg
from psycopg.abc import PQGen

from onceward._stores.postgres.script import Script
from onceward._stores.postgres.work import ENDED

T = TypeVar("T")


class Lent:
    """psycopg does all of its I/O in `wait`, which is where a run's rules are applied."""

    guard: Callable[[PQGen[Any]], PQGen[Any]]
    refuse: Callable[[str], NoReturn]
    script: Script
    tx: object  # so that the check for a task that still holds `tx` covers its connection too

    def __del__(self, *_: Any) -> None:
        """Its socket is meant to outlive it, so psycopg need not warn that it was left open."""


class LentConnection(Lent, psycopg.Connection[Any]):
    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self.guard(gen), *args, **kwargs)  # type: ignore[no-any-return]

    def commit(self) -> None:
        self.refuse(ENDED)

    rollback = close = commit


class LentAsyncConnection(Lent, psycopg.AsyncConnection[Any]):
    async def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return await super().wait(self.guard(gen), *args, **kwargs)  # type: ignore[no-any-return]

    def commit(self) -> NoReturn:  # not async, so that it is refused even with no `await`
        self.refuse(ENDED)

    rollback = close = commit
