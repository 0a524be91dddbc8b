"""Handlers beside each other, beside the application, and beside their own twins."""

import itertools
import threading
from contextlib import suppress

import pytest

from onceward import Poison
from tests.postgres.harness import (
    ASYNC_CONNECTION,
    ASYNC_SESSION,
    ASYNC_STAGE,
    CONNECTION,
    NOTE,
    SESSION,
    STAGE,
    TOUCH,
    Account,
    Forked,
    Hold,
    awaited_ways,
    background,
    both_flushes,
    consumer_of,
    deliver,
    done,
    savepoint,
    ways,
)
from tests.postgres.routes import swaps

BALANCE = "SELECT cents FROM accounts WHERE id = 'x'"
SET_BALANCE = "UPDATE accounts SET cents = %(cents)s WHERE id = 'x'"
every_isolation = pytest.mark.parametrize(
    "isolation", ["read committed", "repeatable read", "serializable"]
)


@pytest.mark.slow
def test_eight_processes_that_read_and_then_write_lose_no_update(db):
    def race(number, way, flush):
        async def handler(message, tx):
            if way.through == "session":
                (await done(tx.session.get(Account, "x"))).cents += 1
            else:
                await way.run(tx, SET_BALANCE, cents=await way.value(tx, BALANCE) + 1)
            await way.note(tx, message["id"])

        consumer = db.consumer(handler, way, "serializable", flush, poison=Exception, concurrency=1)
        return deliver(consumer, [*(f"{number}.{n}" for n in range(6)), "shared"]).outcomes

    kinds = itertools.product([STAGE, CONNECTION, ASYNC_CONNECTION, SESSION], ["message", "batch"])
    with db.connect() as gate:  # so that all of them have read the same balance
        gate.execute("SELECT FROM accounts FOR UPDATE")
        racers = [Forked(race, number, *kind) for number, kind in enumerate(kinds)]
        db.await_lock_wait(8)
    outcomes = [outcome for racer in racers for outcome in racer.result()]
    assert sorted(outcomes) == ["committed"] * 49 + ["duplicate"] * 7
    assert db.cents == 149
    assert db.holds([f"{number}.{n}" for number in range(8) for n in range(6)] + ["shared"])


@ways()
@pytest.mark.parametrize("reaction", ["raises", "catches", "poisons"])
def test_a_serialization_failure_runs_the_handler_again(db, way, reaction):
    balances = []

    async def handler(message, tx):
        balances.append(await way.value(tx, BALANCE))
        if len(balances) == 1:
            db(TOUCH)
        try:
            async with savepoint(tx):
                await way.run(tx, SET_BALANCE, cents=balances[-1] + 10)
        except Exception:
            if reaction == "raises":
                raise
            if reaction == "poisons":
                raise Poison("it cannot be written") from None
        await way.note(tx, message["id"])

    consumer = db.consumer(handler, way, "serializable", poison=Exception)
    assert deliver(consumer, "a").outcomes == ["committed"]
    assert (balances, db.cents) == ([100, 101], 111)
    assert db.holds("a")


@ways(CONNECTION, ASYNC_SESSION)
@both_flushes
def test_a_serialization_failure_at_the_commit_runs_the_handler_again(db, way, flush):
    """Each of two transactions reads both accounts and empties one."""
    totals = []

    async def handler(message, tx):
        totals.append(await way.value(tx, "SELECT sum(cents) FROM accounts"))
        if totals[-1] == 200:
            await way.run(tx, SET_BALANCE, cents=0)
            db("""
                BEGIN ISOLATION LEVEL SERIALIZABLE;
                SELECT sum(cents) FROM accounts;
                UPDATE accounts SET cents = 0 WHERE id = 'y';
                COMMIT
            """)

    consumer = db.consumer(handler, way, "serializable", flush, poison=Exception)
    assert deliver(consumer, "a").outcomes == ["committed"]
    assert (totals, db.cents) == ([200, 100], 100)


@ways()
def test_a_deadlock_runs_the_handler_again_even_if_it_is_caught(db, way):
    """The handler comes to wait second, and only it looks for a deadlock soon."""
    waits = []

    def application():
        other.execute(TOUCH)
        other.commit()

    async def handler(message, tx):
        await way.run(tx, "SET LOCAL deadlock_timeout = '10ms'")
        await way.run(tx, TOUCH)
        await way.value(tx, "SELECT 1")
        if not waits:
            waits.append(background(application))
            db.await_lock_wait(of="test")
        with suppress(Exception):
            async with savepoint(tx):
                await way.run(tx, "UPDATE accounts SET cents = cents + 1 WHERE id = 'y'")
        await way.note(tx, message["id"])

    with db.connect() as other:
        other.execute("SET deadlock_timeout = '1h'; SELECT FROM accounts WHERE id = 'y' FOR UPDATE")
        assert deliver(db.consumer(handler, way, poison=Exception), "a").outcomes == ["committed"]
        waits[0]()
    assert db("SELECT cents FROM accounts ORDER BY id") == [102, 101]
    assert db.holds("a")


@awaited_ways
@both_flushes
def test_lock_then_sum_beside_an_application_that_does_the_same(db, way, flush):
    db("CREATE TABLE extra.entries (cents int); INSERT INTO extra.entries VALUES (100)")
    lock, total = (
        "SELECT FROM accounts WHERE id = 'x' FOR UPDATE",
        "SELECT sum(cents) FROM extra.entries",
    )
    withdraw = "INSERT INTO extra.entries VALUES (-30)"

    async def handler(message, tx):
        await way.run(tx, lock)
        if await way.value(tx, total) >= 30:
            await way.run(tx, withdraw)

    consumer = db.consumer(handler, way, flush=flush, concurrency=3)
    with db.connect() as application:
        for turn in range(3):
            application.execute(lock)
            if turn == 0:  # the handlers' transactions are older than its first entry
                results = background(deliver, consumer, "abc")
                db.await_lock_wait(3)
            if application.execute(total).fetchone()[0] >= 30:
                application.execute(withdraw)
            application.commit()
    assert results().outcomes == ["committed"] * 3
    assert db(total) == [10]


def holding(way, hold, *, then=None):
    """A handler that stops with its transaction open, or else with its statement only staged."""

    async def handler(message, tx):
        await way.note(tx, message["id"])
        hold()
        if then:
            raise then

    return handler


@every_isolation
@pytest.mark.parametrize(
    ("way", "flush"), [(STAGE, "batch"), (CONNECTION, "message"), (ASYNC_SESSION, "batch")], ids=str
)
@pytest.mark.parametrize("first_fails", [False, True], ids=["commits", "fails"])
def test_a_twin_waits_for_the_invocation_that_has_its_message(
    db, isolation, way, flush, first_fails
):
    hold = Hold()
    handler = holding(CONNECTION, hold, then=ValueError() if first_fails else None)
    first = background(deliver, db.consumer(handler, CONNECTION, isolation, flush), "a")
    hold.reached()
    twin = background(deliver, db.consumer(way.noting, way, isolation, flush), "ab")
    db.await_lock_wait()
    hold.release()
    if first_fails:
        assert first().outcomes in (["failed"], ["duplicate"])
    assert twin().outcomes == ["committed" if first_fails else "duplicate", "committed"]
    assert first_fails or first().outcomes == ["committed"]
    assert db.holds("ab")


@ways(STAGE, ASYNC_STAGE)
@pytest.mark.parametrize(
    ("twin", "then", "outcome"),
    [
        ({"id": "a"}, None, "duplicate"),
        ({"id": "a"}, Poison("no"), "duplicate"),
        ({"id": "a", "other": 1}, None, "poison"),
    ],
    ids=["the same", "the handler then fails", "another fingerprint"],
)
@both_flushes
def test_a_twin_that_commits_after_the_receipts_were_read(db, way, flush, twin, then, outcome):
    hold = Hold()
    late = background(deliver, db.consumer(holding(way, hold, then=then), way, flush=flush), "a")
    hold.reached()
    assert deliver(db.consumer(STAGE.noting, STAGE), [twin]).outcomes == ["committed"]
    hold.release()
    assert late().outcomes == [outcome]
    assert db.holds("a")


def test_an_expired_receipt_is_replaced(db):
    consumer = db.consumer(STAGE.noting, STAGE)
    deliver(consumer, "a")
    db("UPDATE onceward.receipts SET expiration = committed_at - 10")
    assert deliver(consumer, "a").outcomes + deliver(consumer, "a").outcomes == [
        "committed",
        "duplicate",
    ]
    assert (db.notes, db.receipts) == (["a", "a"], ["a"])


def poisoning_a(message: dict, tx):
    if message["id"] == "a":
        raise Poison("no")
    tx.stage(NOTE, message)


@every_isolation
def test_a_head_that_another_invocation_has_given_up_cannot_commit(db, isolation):
    hold = Hold()
    consumer = db.consumer(holding(STAGE, hold), STAGE, isolation)
    late = background(deliver, consumer, "a", fifo=True)
    hold.reached()
    other = db.consumer(poisoning_a, None, isolation)
    assert deliver(other, "ab", fifo=True).outcomes == ["poison", "committed"]
    hold.release()
    assert late()[0].error_type == "GivenUp"
    assert db.holds("b")


def test_a_head_is_not_given_up_while_a_twin_may_yet_commit_it(db):
    hold = Hold()
    first = background(deliver, db.consumer(holding(CONNECTION, hold), CONNECTION), "a", fifo=True)
    hold.reached()
    assert deliver(db.consumer(poisoning_a), "ab", fifo=True).outcomes == ["poison", "held"]
    hold.release()
    assert first().outcomes == ["committed"]
    assert db.holds("a")


def test_a_head_that_a_twin_commits_just_before_its_fence_is_a_duplicate(db, tap):
    def let_a_twin_commit():
        assert deliver(db.consumer(STAGE.noting, STAGE), "a", fifo=True).acknowledged == ["a"]

    consumer = consumer_of(tap.url, poisoning_a)
    deliver(consumer, ["warm"], fifo=True)
    tap.once(let_a_twin_commit, after=False, when=swaps)
    assert deliver(consumer, "ab", fifo=True).outcomes == ["duplicate", "committed"]
    assert db.notes == ["warm", "a", "b"]


def behind_the_snapshot(db, consumer, **delivery):
    """Deliver `a`, and let the records reappear only once its transaction has its snapshot."""
    hiding = "DELETE FROM onceward.records WHERE id NOT LIKE 'onceward:%' RETURNING *"
    db(f"CREATE TABLE extra.hidden AS WITH gone AS ({hiding}) SELECT * FROM gone")
    db("DELETE FROM onceward.records")
    with db.connect() as other:
        other.execute("LOCK onceward.receipts IN SHARE MODE")
        results = background(deliver, consumer, "a", **delivery)
        db.await_lock_wait()
        assert other.execute("INSERT INTO onceward.records SELECT * FROM extra.hidden").rowcount
    return results()


@every_isolation
@ways(STAGE, ASYNC_CONNECTION)
def test_a_fence_that_the_snapshot_misses_still_stops_the_commit(db, isolation, way):
    deliver(db.consumer(poisoning_a), "ab", fifo=True)
    (result,) = behind_the_snapshot(db, db.consumer(way.noting, way, isolation), fifo=True)
    assert result.error_type == "GivenUp"
    assert db.holds("b")


def charge(idempotency_key):
    return "charge 1"


@every_isolation
def test_a_call_that_the_snapshot_misses_is_still_undone(db, isolation):
    def charging(message: dict, tx):
        tx.call("charge", charge)
        raise ValueError

    deliver(db.consumer(charging), "a")
    consumer, undone = db.consumer(STAGE.noting, STAGE, isolation), []
    consumer.undo("charge")(lambda result, *, idempotency_key: undone.append(result))
    assert behind_the_snapshot(db, consumer).outcomes == ["committed"]
    assert undone == ["charge 1"]
    assert db.holds("a")


def test_handlers_that_run_at_once_have_a_transaction_each(db):
    together, transactions = threading.Barrier(4, timeout=60), set()

    def handler(message: dict, tx):
        transactions.add(tx.connection.execute("SELECT txid_current()").fetchone())
        tx.stage(NOTE, message)
        together.wait()
        if message["id"] == "b":
            raise ValueError

    assert deliver(db.consumer(handler, concurrency=4), "abcd").acknowledged == ["a", "c", "d"]
    assert len(transactions) == 4
    assert db.holds("acd")
