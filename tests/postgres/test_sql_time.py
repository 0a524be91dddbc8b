"""The server ends what takes too long, whatever has become of the function."""

import os
import signal
import time
from contextlib import suppress

import psycopg
import pytest

from tests.calls.provider import Provider
from tests.postgres.harness import (
    ASYNC_CONNECTION,
    ASYNC_SESSION,
    ASYNC_STAGE,
    CONNECTION,
    NOTE,
    STAGE,
    TOUCH,
    Forked,
    background,
    consumer_of,
    deliver,
    until,
    ways,
)
from tests.support import time_left

SLEEP = "SELECT pg_sleep(3600)"
CATCHING = f"DO $$ BEGIN {TOUCH}; EXCEPTION WHEN query_canceled THEN NULL; END $$"
RAISING = CATCHING.replace("NULL", "RAISE 'busy'")


def is_locked(db):
    return not db("SELECT id FROM accounts WHERE id = 'x' FOR UPDATE SKIP LOCKED")


@pytest.mark.slow
@ways(STAGE, ASYNC_STAGE, CONNECTION, ASYNC_SESSION)
@pytest.mark.parametrize("sql", [SLEEP, TOUCH], ids=["a statement", "a lock wait"])
def test_the_server_ends_what_outlasts_the_deadline_and_the_batch_goes_on(db, skip, way, sql):
    async def handler(message, tx):
        if message["id"] == "a":
            # A run gets two thirds of the time, or all if it is the last. A second is held back.
            skip((time_left() - 1) * (1 if db.notes else 2 / 3) - 0.2)
            await way.note(tx, "late")
            await way.run(tx, sql)
        await way.note(tx, message["id"])

    with db.connect() as other:
        other.execute(TOUCH)
        results = deliver(db.consumer(handler, way, concurrency=1), "abc")
        until(lambda: not db.backends("state <> 'idle'"))
    assert results.outcomes == ["failed", "committed", "committed"]
    assert db.holds("bc")


@pytest.mark.slow
@pytest.mark.parametrize("declines", [False, True], ids=["at once", "after a rollback"])
def test_a_staged_statement_that_waits_for_a_lock_lets_the_others_go_first(db, declines):
    def handler(message: dict, tx):
        if message["id"] == "0":
            if declines:
                with suppress(ValueError), tx.savepoint():
                    tx.stage("SELECT 1")
                    raise ValueError
            tx.stage(TOUCH)
        tx.stage(NOTE, message)

    ids = [str(n) for n in range(30)]  # the more there are, the shorter is its turn
    with db.connect() as other:
        other.execute(TOUCH)
        results = background(deliver, db.consumer(handler), ids)
        until(lambda: len(db.notes) == 29)
    assert results().acknowledged == ids
    assert (db.notes, db.cents) == ([*ids[1:], "0"], 102)


@ways(STAGE, CONNECTION)
def test_plpgsql_that_catches_every_error_does_not_commit_past_a_lock(db, way):
    async def handler(message, tx):
        await way.run(tx, f"DO $$ BEGIN {TOUCH}; EXCEPTION WHEN OTHERS THEN NULL; END $$")

    with db.connect() as other:
        other.execute(TOUCH)
        assert deliver(db.consumer(handler, way), "ab", seconds=1).acknowledged == []


@ways(STAGE, ASYNC_CONNECTION)
def test_plpgsql_that_catches_our_timeout_by_name_does_not_commit(db, way):
    async def handler(message, tx):
        await way.run(tx, CATCHING if message["id"] == "a" else "SELECT 1")

    with db.connect() as other:
        other.execute(TOUCH)
        assert "a" not in deliver(db.consumer(handler, way), "ab", seconds=1.5).acknowledged


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True])
def test_a_caught_timeout_is_noticed_though_the_statements_took_long_to_arrive(db, is_open):
    def handler(message: dict, tx):
        if message["id"] == "first":  # it uses up the long turn, so that later turns are short
            tx.stage(TOUCH)
        if message["id"] == "a":
            if is_open:
                tx.connection.execute("SELECT 1")
            tx.stage("SELECT length(%s)", ["x" * 1_000_000])
            tx.stage(CATCHING)

    others = [str(n) for n in range(60)]
    with db.connect() as other:
        other.execute(TOUCH)
        assert (
            deliver(db.consumer(handler), ["first", *others, "a"], seconds=4).acknowledged == others
        )


def test_the_time_that_a_handler_takes_is_not_counted_against_its_last_statements(db):
    runs = []

    def handler(message: dict, tx):
        runs.append(message["id"])
        if message["id"] == "0":
            tx.connection.execute("SELECT pg_sleep(0.6)")  # longer than its turn
        tx.stage(NOTE, message)

    ids = [str(n) for n in range(30)]
    assert deliver(db.consumer(handler), ids, seconds=10).acknowledged == ids == runs


@pytest.mark.slow
def test_a_slow_message_does_not_fail_over_a_lock_on_an_outbox_that_it_does_not_use(db):
    def handler(message: dict, tx):
        tx.stage("SELECT pg_sleep(%s)", [0.7 if message["id"] == "0" else 0])

    consumer, ids = db.consumer(handler), [str(n) for n in range(20)]
    deliver(consumer, ["warm"])
    with db.connect() as other:
        other.execute("LOCK onceward.outbox IN SHARE MODE")
        assert deliver(consumer, ids, seconds=10).acknowledged == ids


def test_plpgsql_that_catches_the_end_of_its_turn_runs_again(db):
    slow = f"PERFORM pg_sleep(3600) WHERE (SELECT count(*) FROM notes) < 29; {TOUCH}"

    def handler(message: dict, tx):
        if message["id"] == "0":
            tx.stage(f"DO $$ BEGIN {slow}; EXCEPTION WHEN query_canceled THEN NULL; END $$")
        tx.stage(NOTE, message)

    ids = [str(n) for n in range(30)]
    assert deliver(db.consumer(handler), ids).acknowledged == ids
    assert db.cents == 101


@pytest.mark.parametrize("sql", [TOUCH, RAISING], ids=["as it is", "as another error"])
def test_a_handler_on_a_thread_cannot_catch_our_timeout_and_commit(db, monkeypatch, sql):
    real, start = time.monotonic, time.monotonic()
    # Our clock is slower than the server's, so the timeout seems to come early.
    monkeypatch.setattr(time, "monotonic", lambda: start + (real() - start) * 0.97)

    def handler(message: dict, tx):
        with suppress(psycopg.Error), tx.savepoint():
            tx.connection.execute(sql)

    with db.connect() as other:
        other.execute(TOUCH)
        assert deliver(db.consumer(handler, concurrency=2), "ab", seconds=1.5).acknowledged == []


@pytest.mark.parametrize("overstays", [False, True])
def test_it_can_catch_a_timeout_of_its_own(db, skip, overstays):
    def handler(message: dict, tx):
        if message["id"] == "b":
            return
        tx.connection.execute("SELECT 1")
        skip(time_left() * 0.7 * overstays)
        with suppress(psycopg.errors.QueryCanceled), tx.savepoint():
            tx.connection.execute("SET LOCAL statement_timeout = '10ms'")
            tx.connection.execute(SLEEP)

    assert deliver(db.consumer(handler, concurrency=2), "ab").acknowledged == ["a", "b"]


def test_a_slow_statement_is_not_cancelled_though_its_share_is_short(db):
    def handler(message: dict, tx):
        runs.append(message["id"])
        tx.stage("SELECT pg_sleep(%s)", [0.1 * (message["id"] == "0")])

    runs, ids = [], [str(n) for n in range(100)]
    assert deliver(db.consumer(handler), ids, seconds=12).acknowledged == runs == ids


@pytest.mark.parametrize("holds_rows", [True, False])
def test_a_run_steps_aside_after_a_call_only_if_that_frees_no_rows(db, holds_rows):
    def handler(message: dict, tx):
        runs.append(message["id"])
        if message["id"] == "0":
            if holds_rows:
                tx.stage(TOUCH)
            tx.call("charge", Provider().charge, 5)
            tx.stage("SELECT pg_sleep(0.6)")

    runs, ids = [], [str(n) for n in range(30)]
    assert deliver(db.consumer(handler), ids).acknowledged == ids
    assert runs.count("0") == (1 if holds_rows else 2)


def test_the_applications_own_lower_timeouts_are_kept(db):
    def handler(message: dict, tx):
        for name in ("statement_timeout", "idle_in_transaction_session_timeout"):
            seen.append(tx.connection.execute(f"SHOW {name}").fetchone()[0])

    seen, url = [], db.url_with(statement_timeout="9s", idle_in_transaction_session_timeout="1h")
    deliver(consumer_of(url, handler), "a")
    assert seen[0] == "9s"
    assert seen[1] not in ("1h", "0")


@pytest.mark.slow
def test_the_server_frees_the_locks_of_a_frozen_process(db):
    def freezing(way):
        frozen = []

        async def handler(message, tx):
            await way.run(tx, "SELECT pg_advisory_xact_lock_shared(7)")
            await way.note(tx, message["id"])
            if not frozen:
                frozen.append(True)
                signal.raise_signal(signal.SIGSTOP)

        consumer, seconds = db.consumer(handler, way, poison=Exception), 1
        while not frozen:  # on a busy machine the time can be up before the handler starts
            first, seconds = deliver(consumer, [str(way)], seconds=seconds), seconds * 2
        return first.outcomes, deliver(consumer, [str(way)], receive=2).outcomes

    chosen = [CONNECTION, ASYNC_SESSION]
    children = [Forked(freezing, way) for way in chosen]
    try:
        for child in children:
            assert os.WIFSTOPPED(os.waitpid(child.process.pid, os.WUNTRACED)[1])
        until(lambda: db("SELECT pg_try_advisory_xact_lock(7)")[0])
    finally:
        for child in children:
            os.kill(child.process.pid, signal.SIGCONT)
    for child in children:
        first, second = child.result()
        assert first != ["poison"]
        assert second == ["duplicate" if first == ["committed"] else "committed"]
    assert db.holds([str(way) for way in chosen])


@pytest.mark.slow
def test_a_staged_message_is_written_whole_before_the_next_handler_starts(db):
    """No timeout fires in a pipeline before its sync, so a freeze must not find half of one."""

    def handler(message: dict, tx):
        if message["id"] == "slow":  # so that the server is not reading while `a` is written
            tx.stage("SELECT pg_sleep(0.3)")
            return
        if message["id"] == "b":
            until(lambda: db.notes == ["a"])
            seen.append(is_locked(db))
        tx.stage(TOUCH)
        tx.stage(NOTE, message)
        if message["id"] == "a":  # more than the sockets' buffers hold
            tx.stage(f"SELECT 1 -- {'padding' * 1_000_000}")

    seen = []
    assert deliver(db.consumer(handler), ["slow", "a", "b"]).outcomes == ["committed"] * 3
    assert seen == [False]


@pytest.mark.slow
def test_the_server_frees_the_locks_if_a_commit_never_arrives(db, tap):
    """Closing resets the handler's settings, and must not take our own limit with them."""
    freed = []

    def never_arrive():
        freed.append(until(lambda: not is_locked(db)))
        raise ConnectionResetError

    def handler(message: dict, tx):
        tx.stage(TOUCH)

    consumer, seconds = consumer_of(tap.url, handler), 0.5
    met = tap.once(never_arrive, after=False, when=lambda trip: trip.commits)
    while not met:
        results, seconds = deliver(consumer, "a", seconds=seconds), seconds * 2
    until(lambda: freed)
    assert (results.acknowledged, db.cents) == ([], 100)


@pytest.mark.slow
def test_a_staged_statement_that_is_too_slow_for_its_turn_runs_after_the_others(db):
    def handler(message: dict, tx):
        if message["id"] == "0":
            tx.stage("SELECT pg_sleep(3600) WHERE (SELECT count(*) FROM notes) < 29")
        tx.stage(NOTE, message)

    ids = [str(n) for n in range(30)]
    assert deliver(db.consumer(handler), ids).acknowledged == ids
    assert db.notes == [*ids[1:], "0"]
