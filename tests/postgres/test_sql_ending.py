"""Only Onceward ends a message's transaction, and effects commit only with their receipt."""

from contextlib import suppress

import psycopg
import pytest
from sqlalchemy.exc import IntegrityError

from onceward import Discard
from tests.postgres.harness import (
    ASYNC_CONNECTION,
    ASYNC_SESSION,
    CONNECTION,
    OVERDRAW,
    SESSION,
    STAGE,
    Account,
    Note,
    both_flushes,
    deliver,
    done,
    savepoint,
    ways,
)

B_FAILS = ["committed", "failed", "committed"]
REFUSED = (psycopg.IntegrityError, IntegrityError)


@ways()
@both_flushes
def test_a_batch_commits_once_and_a_duplicate_never_reaches_its_handler(db, way, flush):
    runs = []

    async def handler(message, tx):
        runs.append(message["id"])
        await way.note(tx, message["id"])

    consumer = db.consumer(handler, way, flush=flush)
    assert deliver(consumer, "ab").outcomes == ["committed"] * 2
    assert deliver(consumer, "abc").outcomes == ["duplicate", "duplicate", "committed"]
    assert sorted(runs) == ["a", "b", "c"]
    assert db.holds("abc")


@ways()
def test_a_database_error_caught_outside_a_savepoint_fails_the_message(db, way):
    async def handler(message, tx):
        await way.note(tx, message["id"])
        if message["id"] == "b":
            with suppress(*REFUSED):
                await way.run(tx, OVERDRAW)

    results = deliver(db.consumer(handler, way), "abc")
    assert results.outcomes == B_FAILS
    assert results[1].error_type == "UsageError"
    assert "tx.savepoint()" in results[1].reason
    assert db.holds("ac")


@ways(SESSION, ASYNC_SESSION)
def test_a_failed_flush_that_is_caught_fails_the_message(db, way):
    async def handler(message, tx):
        await way.note(tx, message["id"])
        tx.session.add(Account(id="x", cents=1))
        with suppress(*REFUSED):
            await done(tx.session.flush())

    (result,) = deliver(db.consumer(handler, way), "a")
    assert (result.outcome, result.error_type) == ("failed", "UsageError")
    assert db.holds("")


@ways()
def test_a_database_error_caught_around_a_savepoint_lets_the_rest_commit(db, skip, way):
    async def handler(message, tx):
        await way.note(tx, "before")
        with suppress(*REFUSED):
            async with savepoint(tx):
                await way.note(tx, "inside")
                await way.run(tx, OVERDRAW)
        skip(8)  # the server's time limits are then due to be renewed
        await way.note(tx, "after")

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert db.notes == ["before", "after"]


def ending_its_transaction(way, end):
    """Of three messages, the second ends its transaction and goes on, whatever that raises."""

    async def handler(message, tx):
        await way.note(tx, message["id"])
        if message["id"] in ("goes on", "raises"):
            with suppress(Exception):
                await done(end(tx))
            if message["id"] == "raises":
                raise ValueError
            with suppress(Exception):
                await way.note(tx, "afterwards")

    return handler


def require_that_both_fail(db, handler, way):
    results = deliver(db.consumer(handler, way), ["a", "goes on", "b", "raises", "c"])
    assert results.outcomes == [*B_FAILS, "failed", "committed"]
    assert db.holds("abc")
    return results


@ways(CONNECTION, ASYNC_CONNECTION)
@pytest.mark.parametrize("method", ["commit", "rollback", "close"])
def test_ending_the_transaction_by_a_method(db, way, method):
    handler = ending_its_transaction(way, lambda tx: getattr(tx.connection, method)())
    assert "tx.savepoint()" in require_that_both_fail(db, handler, way)[1].reason


@ways()
@pytest.mark.parametrize("sql", ["COMMIT", "ROLLBACK"])
def test_ending_the_transaction_in_sql(db, way, sql):
    require_that_both_fail(db, ending_its_transaction(way, lambda tx: way.run(tx, sql)), way)


@ways()
@pytest.mark.parametrize("sql", ["COMMIT", "ROLLBACK"])
def test_a_transaction_of_its_own_after_that_commits_nothing(db, way, sql):
    async def end_and_commit_anew(tx):
        with suppress(Exception):
            await way.run(tx, sql)
        await way.note(tx, "in a transaction of its own")
        await way.run(tx, "COMMIT")

    require_that_both_fail(db, ending_its_transaction(way, end_and_commit_anew), way)


@ways(CONNECTION, ASYNC_SESSION)
@pytest.mark.parametrize(
    "sql",
    [
        "END",
        "COMMIT AND CHAIN",
        "ROLLBACK AND CHAIN",
        "ROLLBACK; BEGIN",
        "SET CONSTRAINTS ALL IMMEDIATE; COMMIT",
        "COMMIT; INSERT INTO notes (id) VALUES ('escaped')",
    ],
)
def test_ending_the_transaction_in_less_usual_sql(db, way, sql):
    require_that_both_fail(db, ending_its_transaction(way, lambda tx: way.run(tx, sql)), way)


@ways(SESSION, ASYNC_SESSION)
def test_closing_the_session(db, way):
    require_that_both_fail(db, ending_its_transaction(way, lambda tx: tx.session.close()), way)


def test_a_connection_in_a_with_block_does_not_commit(db):
    def handler(message: dict, tx):
        with tx.connection as connection:
            connection.execute("INSERT INTO notes (id) VALUES ('a')")

    assert deliver(db.consumer(handler), "a")[0].error_type == "UsageError"
    assert db.holds("")


@ways()
def test_checking_constraints_early_is_no_commit(db, way):
    async def handler(message, tx):
        await way.note(tx, message["id"])
        await way.run(tx, "SET CONSTRAINTS ALL IMMEDIATE")

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert db.holds("a")


@ways(SESSION, ASYNC_SESSION)
def test_a_sessions_commit_and_rollback_act_on_a_savepoint(db, way):
    visible = []

    async def handler(message, tx):
        tx.session.add(Note(id=message["id"]))
        await done(tx.session.commit())
        visible.extend(db("SELECT id FROM notes WHERE id = %s", [message["id"]]))
        tx.session.add(Note(id="rolled back"))
        await done(tx.session.flush())
        await done(tx.session.rollback())
        if message["id"] == "b":
            raise ValueError

    assert deliver(db.consumer(handler, way), "abc").outcomes == B_FAILS
    assert visible == []
    assert db.holds("ac")


@ways(SESSION, ASYNC_SESSION)
def test_an_engines_first_connection_rolls_nothing_back(db, way):
    from onceward._stores.postgres import orm

    orm._engine.cache_clear()

    async def handler(message, tx):
        await CONNECTION.note(tx, "first")
        tx.session.add(Note(id="flushed on return"))

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert (db.notes, db.receipts) == (["first", "flushed on return"], ["a"])


@ways(STAGE, CONNECTION, ASYNC_SESSION)
@both_flushes
def test_a_deferred_constraint_fails_its_message_alone(db, way, flush):
    db("CREATE TABLE extra.owed (id text CONSTRAINT known REFERENCES accounts INITIALLY DEFERRED)")

    async def handler(message, tx):
        await way.note(tx, message["id"])
        account = "nobody" if message["id"] == "b" else "x"
        await way.run(tx, "INSERT INTO extra.owed VALUES (%(account)s)", account=account)

    results = deliver(db.consumer(handler, way, flush=flush), "abc")
    assert results.outcomes == B_FAILS
    assert "constraint known" in results[1].reason
    assert db.holds("ac")


@ways()
def test_a_discarded_message_has_a_receipt_and_no_effects(db, way):
    async def handler(message, tx):
        await way.note(tx, message["id"])
        raise Discard("unwanted")

    consumer = db.consumer(handler, way)
    assert deliver(consumer, "a").outcomes == ["discarded"]
    assert deliver(consumer, "a").outcomes == ["duplicate"]
    assert (db.notes, db("SELECT discarded FROM onceward.receipts")) == ([], [True])


def test_returning_in_the_middle_of_a_stream_fails_the_message(db):
    streams = []

    def handler(message: dict, tx):
        tx.connection.execute("INSERT INTO notes (id) VALUES (%(id)s)", message)
        if message["id"] == "b":
            streams.append(tx.connection.cursor().stream("SELECT generate_series(1, 100000)"))
            next(streams[0])

    results = deliver(db.consumer(handler), "abc")
    with suppress(Exception):
        streams[0].close()
    assert results.outcomes == B_FAILS
    assert "unfinished" in results[1].reason
    assert db.holds("ac")
