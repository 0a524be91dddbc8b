"""Savepoints, nested, mixed with those of psycopg and SQLAlchemy, and shared with tasks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import pytest

from onceward import ConditionFailed
from tests.postgres.harness import (
    ASYNC_CONNECTION,
    ASYNC_SESSION,
    ASYNC_STAGE,
    DEBIT,
    NOTE,
    SESSION,
    Account,
    Note,
    deliver,
    done,
    savepoint,
    ways,
)

tasks_ways = ways(ASYNC_STAGE, ASYNC_CONNECTION)


@ways()
def test_nested_savepoints(db, way):
    async def handler(message, tx):
        async with savepoint(tx):
            await way.note(tx, "outer")
            with suppress(ValueError):
                async with savepoint(tx):
                    async with savepoint(tx):
                        await way.note(tx, "released, and then rolled back")
                    raise ValueError
            async with savepoint(tx):
                await way.note(tx, "inner")
        await way.note(tx, "last")

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert db.notes == ["outer", "inner", "last"]


@ways(SESSION, ASYNC_SESSION)
def test_a_savepoint_covers_just_the_objects_that_were_changed_inside_it(db, way):
    async def handler(message, tx):
        account = await done(tx.session.get(Account, "x"))
        account.cents = 90
        with suppress(ValueError):
            async with savepoint(tx):
                account.cents = 0
                tx.session.add(Note(id="never flushed"))
                raise ValueError
        (await done(tx.session.get(Account, "x"))).cents -= 1

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert (db.notes, db.cents) == ([], 89)


@ways(SESSION, ASYNC_SESSION)
def test_a_session_that_begins_inside_a_savepoint_outlives_it(db, way):
    async def handler(message, tx):
        with suppress(ValueError):
            async with savepoint(tx):
                await way.note(tx, "flushed")
                tx.session.add(Note(id="pending"))
                raise ValueError
        tx.session.add(Note(id="a"))

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert db.holds("a")


def test_the_savepoints_of_psycopg_and_sqlalchemy_contain_an_error(db):
    def handler(message: dict, tx):
        tx.stage(NOTE, {"id": "first"})
        with suppress(Exception), tx.connection.transaction():
            tx.stage(NOTE, {"id": "staged inside psycopg's"})
            tx.connection.execute("SELECT 1 / 0")
        with suppress(Exception), tx.session.begin_nested():
            tx.session.add(Note(id="added inside SQLAlchemy's"))
            tx.session.add(Account(id="x", cents=1))
        tx.session.add(Note(id="last"))

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db.notes == ["first", "last"]


def test_a_plain_with_is_refused_if_an_async_handler_has_a_session(db):
    async def handler(message: dict, tx):
        with tx.savepoint():
            tx.session.add(Note(id="a"))

    assert "async with" in deliver(db.consumer(handler), "a")[0].reason
    assert db.holds("")


@ways(ASYNC_STAGE, ASYNC_CONNECTION, ASYNC_SESSION)
@pytest.mark.parametrize("fails", [False, True], ids=["kept", "rolled back"])
def test_a_savepoint_covers_the_tasks_that_begin_inside_it(db, way, fails):
    names = "1" if way is ASYNC_SESSION else "123"  # SQLAlchemy allows one task at a time

    async def handler(message, tx):
        with suppress(ValueError):
            async with tx.savepoint():
                await asyncio.gather(*(way.note(tx, name) for name in names))
                if fails:
                    raise ValueError
        await way.note(tx, "after")

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert db.notes == [*([] if fails else names), "after"]


@tasks_ways
def test_a_task_that_outlives_its_rolled_back_savepoint_has_no_effect(db, way):
    async def handler(message, tx):
        go = asyncio.Event()

        async def late():
            await go.wait()
            await way.note(tx, "late")

        with suppress(ValueError):
            async with tx.savepoint():
                task = asyncio.create_task(late())
                raise ValueError
        go.set()
        await asyncio.wait([task])
        await way.note(tx, "a")

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert db.holds("a")


@tasks_ways
def test_no_other_task_may_use_the_database_during_a_savepoint(db, way):
    async def handler(message, tx):
        entered, written = asyncio.Event(), asyncio.Event()

        async def inside():
            async with tx.savepoint():
                entered.set()
                await written.wait()
                raise ValueError

        async def outside():
            await entered.wait()
            try:
                await way.note(tx, "would be rolled back too")
            finally:
                written.set()

        await asyncio.gather(inside(), outside(), return_exceptions=True)

    (result,) = deliver(db.consumer(handler, way), "a")
    assert (result.outcome, result.error_type) == ("failed", "UsageError")
    assert "savepoint" in result.reason
    assert db.holds("")


def test_tasks_that_are_declined_one_by_one_have_a_savepoint_each(db):
    async def handler(message: dict, tx):
        async def debit(cents):
            with suppress(ConditionFailed), tx.savepoint():
                tx.stage(NOTE, {"id": str(cents)})
                tx.stage(DEBIT, {"cents": cents}, rows=1)

        await asyncio.gather(debit(70), debit(40), debit(20))

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert (db.notes, db.cents) == (["70", "20"], 10)


def test_a_savepoint_covers_threads_that_carry_its_context(db):
    def handler(message: dict, tx):
        with suppress(ValueError), tx.savepoint(), ThreadPoolExecutor(3) as pool:
            write = lambda id: tx.connection.execute(NOTE, {"id": id})  # noqa: E731
            for job in [pool.submit(copy_context().run, write, id) for id in "123"]:
                job.result()
            raise ValueError
        tx.stage(NOTE, message)

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db.holds("a")


@ways(ASYNC_CONNECTION, ASYNC_SESSION)
def test_a_statement_that_is_cancelled_and_ignored_commits_no_half(db, way):
    async def handler(message, tx):
        await way.note(tx, message["id"])
        if message["id"] == "b":
            with suppress(Exception):
                await asyncio.wait_for(way.run(tx, "SELECT pg_sleep(3600)"), 0.05)
            with suppress(Exception):
                await way.note(tx, "second half")

    assert deliver(db.consumer(handler, way, concurrency=1), "abc").acknowledged == ["a", "c"]
    assert db.holds("ac")


def test_a_statement_that_is_under_way_when_its_savepoint_fails_is_rolled_back(db):
    async def handler(message: dict, tx):
        async def fail():
            await asyncio.sleep(0.02)
            raise ValueError

        slow = "INSERT INTO notes (id) SELECT 'slow' FROM pg_sleep(0.1)"
        try:
            async with tx.savepoint():
                await asyncio.gather(tx.connection.execute(slow), fail())
        except ValueError:
            tx.stage(NOTE, message)

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db.holds("a")


def test_a_savepoint_contains_a_statement_that_times_out(db):
    async def handler(message: dict, tx):
        await tx.connection.execute("SELECT 1")
        try:
            async with tx.savepoint():
                tx.stage(NOTE, {"id": "inside"})
                await tx.connection.execute("SELECT 1")
                async with asyncio.timeout(0.1):
                    await tx.connection.execute("SELECT pg_sleep(3600)")
        except TimeoutError:
            tx.stage(NOTE, message)

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db.holds("a")
