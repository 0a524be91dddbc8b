"""SQLAlchemy sessions on a run's connection. This is imported when a handler first asks for one.

Whatever SQLAlchemy takes for a transaction is a savepoint here. All savepoints go through the run's
script, so they cost no round trip, and stay in step with those of `tx.savepoint()`.
"""

from __future__ import annotations

import inspect
import weakref
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from sqlalchemy import Connection, Engine, NullPool, create_engine, event
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg, PGDialectAsync_psycopg
from sqlalchemy.orm import Session, SessionTransaction

from onceward._stores.postgres.lending import Lent, must_be_awaited
from onceward.errors import Interrupt, UsageError

_INTERRUPTED = "a statement of tx.session was cancelled, so the session has lost its transaction"
_CLOSED = (
    "the handler closed tx.session, as `with tx.session:` does, which would drop its changes. "
    "Leave it open: it is flushed when the handler returns"
)
_FOREIGN = (
    "the handler took a second connection from the engine of tx.session. It is the same one "
    "underneath, so its rollback would take other work too. Use tx.session.connection()"
)
_INSIDE = "a session cannot commit or roll back inside tx.savepoint(): leave that to the savepoint"

# An engine keeps compiled queries, so all sessions share one. This tells it whose turn it is.
_asking: ContextVar[weakref.ref[Lent]] = ContextVar("asking")
# For each connection that SQLAlchemy has taken, our names for its savepoints.
_savepoints = weakref.WeakKeyDictionary[Any, dict[str, str]]()
_of_sessions = weakref.WeakSet[Any]()


class _OnSavepoints:
    """Each method is given the pool's wrapper of the connection, or else a `Connection`."""

    def do_begin(self, pooled: Any) -> None:
        self._begin(pooled, "")

    def do_commit(self, pooled: Any) -> None:
        self._end(pooled, "", keep=True)

    def do_rollback(self, pooled: Any) -> None:
        self._end(pooled, "", keep=False)

    def do_savepoint(self, connection: Any, name: str) -> None:
        self._begin(connection.connection, name)

    def do_release_savepoint(self, connection: Any, name: str) -> None:
        self._end(connection.connection, name, keep=True)

    def do_rollback_to_savepoint(self, connection: Any, name: str) -> None:
        self._end(connection.connection, name, keep=False)

    def do_close(self, _: Any) -> None:
        """The connection is not SQLAlchemy's to close."""

    def do_terminate(self, connection: Any) -> None:
        """A statement was interrupted, and SQLAlchemy now takes all of its work for undone."""
        lent = self.get_driver_connection(connection)  # type: ignore[attr-defined]
        with suppress(UsageError, Interrupt):  # the run has ended either way
            lent.refuse(_INTERRUPTED)

    def _begin(self, pooled: Any, name: str) -> None:
        _savepoints.setdefault(pooled, {})[name] = (
            pooled.driver_connection.channel.script.savepoint()
        )

    def _end(self, pooled: Any, name: str, *, keep: bool) -> None:
        # SQLAlchemy also rolls back where it has begun nothing, as after its first connection.
        if pooled in _savepoints and (savepoint := _savepoints[pooled].pop(name, None)):
            lent = pooled.driver_connection
            lent.channel.script.end(savepoint, keep=keep)
            if pooled not in _of_sessions:
                lent.refuse(_FOREIGN)


class Dialect(_OnSavepoints, PGDialect_psycopg):
    supports_statement_cache = True


class AsyncDialect(_OnSavepoints, PGDialectAsync_psycopg):
    supports_statement_cache = True

    @classmethod
    def get_async_dialect_cls(cls, url: Any) -> type[AsyncDialect]:
        return cls


registry.register("postgresql.onceward", __name__, "Dialect")
registry.register("postgresql.onceward_async", __name__, "AsyncDialect")


# An engine's first connection asks the server about itself, under a lock that other runs wait for.
# Staged statements are sent before that, as they could be waiting for one of those runs' rows.


def _connection() -> Any:
    lent: Any = _asking.get()()
    if _engine(is_async=False).dialect.default_schema_name is None:
        lent.catch_up()
    return lent


async def _async_connection() -> Any:
    lent: Any = _asking.get()()
    if _engine(is_async=True).dialect.default_schema_name is None:
        await lent.catch_up()
    return lent


@cache
def _engine(*, is_async: bool) -> Engine:
    # SQLAlchemy would look hstore's type up once, and it can differ between databases.
    options: dict[str, Any] = {"poolclass": NullPool, "use_native_hstore": False}
    if not is_async:
        return create_engine("postgresql+onceward://", creator=_connection, **options)
    from sqlalchemy.ext.asyncio import create_async_engine

    url = "postgresql+onceward_async://"
    return create_async_engine(url, async_creator=_async_connection, **options).sync_engine


class LentSession(Session):
    def __init__(self, *, lent: Lent, is_async: bool, **options: Any) -> None:
        options["bind"] = _engine(is_async=is_async)
        super().__init__(**options)
        self.lent = lent
        self.savepoints: dict[SessionTransaction, str] = {}
        self.next_savepoint = lent.channel.script.savepoint()

    def get_bind(self, *args: Any, **kwargs: Any) -> Any:
        _asking.set(weakref.ref(self.lent))
        return super().get_bind(*args, **kwargs)

    def begin(self, nested: bool = False) -> SessionTransaction:
        if self.next_savepoint and not nested:  # `with session.begin():` covers only its own block
            self.lent.channel.script.end(self.next_savepoint, keep=True)
            self.next_savepoint = ""
        return super().begin(nested)

    def commit(self) -> None:
        self._require_outermost()
        super().commit()

    def rollback(self) -> None:
        self._require_outermost()
        if not self.in_transaction():  # there may have been statements that did not go through it
            script = self.lent.channel.script
            script.end(self.next_savepoint, keep=False)
            self.next_savepoint = script.savepoint()
            self.expire_all()
        super().rollback()

    def _require_outermost(self) -> None:
        if self.lent.scopes.is_in_savepoint:
            self.lent.refuse(_INSIDE)

    def close(self) -> None:
        self.lent.refuse(_CLOSED)

    reset = invalidate = close


# SQLAlchemy tells the dialect of a transaction only at its first query. What the handler stages or
# executes before that belongs to it too, so each also gets a savepoint as soon as it is made. The
# outermost gets its savepoint as soon as the one before it has ended.


@event.listens_for(LentSession, "after_transaction_create")
def _created(session: LentSession, transaction: SessionTransaction) -> None:
    if transaction.nested or transaction.parent is None:
        made, session.next_savepoint = session.next_savepoint, ""
        session.savepoints[transaction] = made or session.lent.channel.script.savepoint()


@event.listens_for(LentSession, "after_commit")
def _committed(session: LentSession) -> None:
    session.lent.channel.script.end(session.savepoints.popitem()[1], keep=True)


@event.listens_for(LentSession, "after_transaction_end")
def _ended(session: LentSession, transaction: SessionTransaction) -> None:
    if savepoint := session.savepoints.pop(transaction, None):
        session.lent.channel.script.end(savepoint, keep=False)
    if transaction.parent is None:
        session.next_savepoint = session.lent.channel.script.savepoint()


@event.listens_for(LentSession, "before_attach")
def _adding(session: LentSession, _: object) -> None:
    if not session.lent.gate.returned:
        session.lent.admit()


@event.listens_for(LentSession, "after_begin")
def _connected(_: LentSession, __: SessionTransaction, connection: Connection) -> None:
    _of_sessions.add(connection.connection)


@cache
def _async_session() -> Any:
    from sqlalchemy.ext.asyncio import AsyncSession  # which needs greenlet

    methods = inspect.getmembers(AsyncSession, inspect.iscoroutinefunction)
    names = (name for name, method in methods if inspect.isfunction(method) and name[0] != "_")

    @must_be_awaited("tx.session", lambda session: session.sync_session.lent, *names)
    class LentAsyncSession(AsyncSession):
        sync_session_class = LentSession

    return LentAsyncSession


def session_on(lent: Lent, *, is_async: bool) -> tuple[Any, Session]:
    """The handler's session, and the plain one behind it."""
    if not is_async:
        return (session := LentSession(lent=lent, is_async=False)), session
    outer = _async_session()(lent=lent, is_async=True)
    return outer, outer.sync_session


def dispose(session: Any) -> None:
    """It does no I/O, so it needs no event loop."""
    Session.close(session)
    session.lent.channel.script.end(session.next_savepoint, keep=True)
