"""`tx.session` beside staged statements and psycopg's own blocks."""

from contextlib import suppress

import pytest
from sqlalchemy import text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from tests.postgres.harness import (
    ASYNC_SESSION,
    NOTE,
    SESSION,
    TOUCH,
    Account,
    Note,
    deliver,
    done,
    savepoint,
    ways,
)


@ways()
def test_begin_nested_covers_whatever_comes_first_inside_it(db, way):
    async def handler(message, tx):
        await way.note(tx, "a")
        with suppress(ValueError):
            if way.is_async:
                async with tx.session.begin_nested():
                    await way.note(tx, "inside")
                    raise ValueError
            with tx.session.begin_nested():
                await way.note(tx, "inside")
                raise ValueError

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert db.holds("a")


def begin_nested_whose_flush_fails(tx):
    with suppress(IntegrityError), tx.session.begin_nested():
        tx.connection.execute(TOUCH)
        tx.session.add(Account(id="y", cents=1))


def begin_nested_after_a_query(tx):
    tx.session.get(Account, "y")
    with suppress(ValueError), tx.session.begin_nested():
        tx.stage(TOUCH)
        raise ValueError


def rollback_before_any_query(tx):
    tx.session.add(Note(id="dropped"))
    tx.stage(TOUCH)
    tx.session.rollback()


def psycopgs_block_with_an_object_added(tx):
    with suppress(ValueError), tx.connection.transaction():
        tx.connection.execute(TOUCH)
        tx.session.add(Note(id="dropped"))
        raise ValueError


def savepoint_whose_flush_of_many_fails(tx):
    with suppress(IntegrityError), tx.savepoint():
        tx.stage(TOUCH)
        tx.session.add_all(Account(id="y" if n == 7 else str(n), cents=1) for n in range(300))


@pytest.mark.parametrize(
    "block",
    [
        begin_nested_whose_flush_fails,
        begin_nested_after_a_query,
        rollback_before_any_query,
        psycopgs_block_with_an_object_added,
        savepoint_whose_flush_of_many_fails,
    ],
)
def test_a_rollback_takes_all_of_its_block_and_no_more(db, block):
    def handler(message: dict, tx):
        tx.stage(NOTE, {"id": "before"})
        block(tx)
        tx.session.add(Note(id="after"))

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert (db.notes, db("SELECT cents FROM accounts")) == (["before", "after"], [100, 100])


def test_a_session_may_begin_inside_psycopgs_block(db):
    def handler(message: dict, tx):
        with tx.connection.transaction():
            tx.session.get(Account, "x").cents -= 30

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db.cents == 70


@ways(SESSION, ASYNC_SESSION)
@pytest.mark.parametrize("method", ["commit", "rollback"])
def test_a_session_cannot_end_inside_a_savepoint(db, way, method):
    async def handler(message, tx):
        account = await done(tx.session.get(Account, "x"))
        with suppress(Exception):
            async with savepoint(tx):
                account.cents -= 30
                await done(getattr(tx.session, method)())
                raise ValueError

    (result,) = deliver(db.consumer(handler, way), "a")
    assert (result.error_type, db.cents, db.receipts) == ("UsageError", 100, [])
    assert "leave that to the savepoint" in result.reason


@pytest.mark.parametrize("open_on", [lambda e: e.connect(), Session], ids=["connection", "session"])
def test_a_second_connection_from_the_sessions_engine_is_refused(db, open_on):
    """Its rollback would take the staged statement, and the message would commit without it."""

    def handler(message: dict, tx):
        with open_on(tx.session.get_bind()) as other:
            other.execute(text("SELECT 1"))
            tx.stage(NOTE, message)

    (result,) = deliver(db.consumer(handler), "a")
    assert "a second connection" in result.reason
    assert db.holds("")
