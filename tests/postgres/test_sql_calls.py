"""`tx.call` and undo, while the message's transaction stays open."""

import asyncio
import multiprocessing
import time
from contextlib import closing, nullcontext, suppress

import pytest

from onceward import ConditionFailed, Discard, Retry
from onceward._stores.postgres import orm
from tests.postgres.charging import charge, current
from tests.postgres.harness import (
    ASYNC_SESSION,
    ASYNC_STAGE,
    CONNECTION,
    DEBIT,
    NOTE,
    SESSION,
    STAGE,
    TOUCH,
    Account,
    Database,
    Forked,
    Hold,
    background,
    both_flushes,
    consumer_of,
    deliver,
    done,
    savepoint,
    ways,
)
from tests.postgres.routes import hang_up, swaps


def refund(result, *, idempotency_key):
    current[0].refunds.append(result)


def with_refunds(consumer):
    consumer.undo("charge")(refund)
    return consumer


def charging(way):
    async def handler(message, tx):
        await way.note(tx, message["id"])
        result = await done(tx.call("charge", charge, message["id"]))
        await way.run(tx, TOUCH)
        assert result == f"charged {message['id']}"

    return handler


@ways()
@both_flushes
def test_each_call_is_made_once(db, provider, way, flush):
    consumer = db.consumer(charging(way), way, flush=flush)
    assert deliver(consumer, "ab").outcomes == ["committed"] * 2
    assert deliver(consumer, "ab").outcomes == ["duplicate"] * 2
    assert sorted(provider.charges) == ["a", "b"]
    assert db.holds("ab")
    assert not db.backends("state <> 'idle'")


@ways()
def test_a_call_is_made_once_across_a_serialization_failure(db, provider, way):
    provider.meanwhile = lambda: db(TOUCH)
    consumer = with_refunds(db.consumer(charging(way), way, "serializable"))
    assert deliver(consumer, "a").outcomes == ["committed"]
    assert (provider.charges, provider.refunds, db.cents) == (["a"], [], 102)
    assert db.holds("a")


@ways(STAGE, CONNECTION, ASYNC_SESSION)
@pytest.mark.parametrize("which", ["backend_xid IS NOT NULL", "backend_xid IS NULL", "true"])
def test_a_call_is_made_once_across_a_cut_while_it_runs(db, provider, way, which):
    """Of the message's connection, of the one for records, or of both."""
    cut = []
    provider.meanwhile = lambda: cut.extend(db.cut(which))
    assert deliver(with_refunds(db.consumer(charging(way), way)), "a").outcomes == ["committed"]
    assert cut
    assert (provider.charges, provider.refunds) == (["a"], [])
    assert db.holds("a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "flush"), [(CONNECTION, "message"), (ASYNC_STAGE, "batch")], ids=str
)
def test_a_call_is_made_once_across_a_cut_at_any_round_trip(db, tap, provider, way, flush):
    consumer = with_refunds(consumer_of(tap.url, charging(way), way, "serializable", flush))
    sent = ["warm", "counted"]
    deliver(consumer, sent[:1])
    for place in range(len(tap.trips_of(lambda: deliver(consumer, sent[1:])))):
        for after in (False, True):
            sent.append(f"{place} {after}")
            tap.once(hang_up, after=after, skipping=place)
            assert deliver(consumer, sent[-1:]).acknowledged == sent[-1:]
    assert (provider.charges, provider.refunds) == (sent, [])
    assert db.holds(sent)


def test_no_call_is_made_for_a_transaction_that_was_lost_before_the_claim(db, tap, provider):
    """A twin that makes no call commits meanwhile, and nobody would ever undo ours."""

    def let_a_twin_commit():
        db.cut("backend_xid IS NOT NULL")
        assert deliver(db.consumer(STAGE.noting, STAGE), "a").outcomes == ["committed"]

    consumer = consumer_of(tap.url, charging(CONNECTION), CONNECTION)
    deliver(consumer, ["warm"])
    met = tap.once(let_a_twin_commit, after=False, when=swaps)
    assert deliver(consumer, "a").outcomes == ["duplicate"]
    assert met
    assert provider.charges == ["warm"]


def test_a_call_waits_until_its_transaction_is_known_to_have_outlived_the_claim(db, tap, provider):
    def handler(message: dict, tx):
        tx.connection.execute(NOTE, message)
        tx.call("charge", charge, message["id"])

    open_transactions = []
    consumer = consumer_of(tap.url, handler)
    deliver(consumer, ["warm"])
    provider.meanwhile = lambda: open_transactions.append(db.backends("backend_xid IS NOT NULL"))
    met = tap.once(lambda: db.cut(f"pid = {holder(db)}"), after=True, when=swaps)
    assert deliver(consumer, "a").outcomes == ["committed"]
    assert met
    assert [len(each) for each in open_transactions] == [1]


def holder(db):
    (pid,) = db("SELECT pid FROM pg_locks WHERE relation = 'notes'::regclass")
    return pid


@ways(STAGE, CONNECTION, ASYNC_SESSION)
def test_what_the_handler_has_locked_stays_its_own_during_a_call(db, provider, way):
    async def handler(message, tx):
        await way.run(tx, TOUCH)
        await done(tx.call("charge", charge, "a"))

    free = []
    provider.meanwhile = lambda: free.extend(db("SELECT id FROM accounts FOR UPDATE SKIP LOCKED"))
    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert free == ["y"]


@ways(STAGE, ASYNC_STAGE)
def test_no_call_follows_a_staged_statement_that_is_refused(db, provider, way):
    async def handler(message, tx):
        with suppress(ConditionFailed):
            tx.stage(DEBIT, {"cents": 150}, rows=1)
            await done(tx.call("charge", charge, "a"))

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert provider.charges == []


@ways(STAGE, ASYNC_STAGE)
@both_flushes
def test_a_follower_makes_no_call_if_its_head_is_refused(db, provider, way, flush):
    async def handler(message, tx):
        tx.stage(DEBIT, message, rows=1)
        if message["id"] == "b":
            await done(tx.call("charge", charge, "b"))

    messages = [{"id": "a", "cents": 150}, {"id": "b", "cents": 1}]
    results = deliver(db.consumer(handler, way, flush=flush), messages, fifo=True)
    assert (results.outcomes, provider.charges) == (["failed", "held"], [])


@ways(STAGE, ASYNC_SESSION)
def test_a_later_receive_gets_the_stored_result(db, provider, way):
    async def handler(message, tx):
        await way.note(tx, await done(tx.call("charge", charge, "a")))
        if tx.message.receive_count == 1:
            raise Retry

    assert deliver(db.consumer(handler, way), "a").outcomes == ["failed"]
    assert deliver(db.consumer(handler, way), "a", receive=2).outcomes == ["committed"]
    assert (provider.charges, db.notes) == (["a"], ["charged a"])


@ways(STAGE, CONNECTION, ASYNC_SESSION)
def test_a_call_is_undone_if_the_next_run_has_other_arguments(db, provider, way):
    async def handler(message, tx):
        cents = await way.value(tx, "SELECT cents FROM accounts WHERE id = 'x'")
        await done(tx.call("charge", charge, cents))
        await way.run(tx, TOUCH)

    provider.meanwhile = lambda: db(f"{TOUCH} AND cents = 100")
    consumer = with_refunds(db.consumer(handler, way, "serializable"))
    assert deliver(consumer, "a").outcomes == ["committed"]
    assert (provider.charges, provider.refunds) == ([100, 101], ["charged 100"])
    assert len(set(provider.keys)) == 2


@ways(STAGE, ASYNC_SESSION)
@pytest.mark.parametrize("dropped_by", ["a savepoint", "Discard"])
def test_a_call_that_the_outcome_does_not_rest_on_is_undone(db, provider, way, dropped_by):
    async def handler(message, tx):
        with suppress(ValueError):
            async with savepoint(tx):
                await way.note(tx, "inside")
                await done(tx.call("charge", charge, "a"))
                if dropped_by == "a savepoint":
                    raise ValueError
        if dropped_by == "Discard":
            raise Discard("unwanted")

    assert deliver(with_refunds(db.consumer(handler, way)), "a").acknowledged == ["a"]
    assert (provider.charges, provider.refunds, db.notes) == (["a"], ["charged a"], [])


def test_a_call_that_is_left_out_and_has_no_undo_fails_the_message(db, provider):
    def handler(message: dict, tx):
        tx.stage(NOTE, message)
        if tx.message.receive_count == 1:
            tx.call("charge", charge, "a")
            raise Retry

    deliver(db.consumer(handler), "a")
    assert deliver(db.consumer(handler), "a", receive=2)[0].error_type == "CallMismatch"
    assert db.holds("")


def test_a_twin_does_not_repeat_a_call_that_is_under_way(db, provider):
    provider.meanwhile = hold = Hold()
    first = background(deliver, db.consumer(charging(STAGE), STAGE), "a")
    hold.reached()
    twin = background(deliver, db.consumer(charging(STAGE), STAGE), "a")
    db.await_lock_wait()
    hold.release()
    assert first().outcomes + twin().outcomes == ["committed", "duplicate"]
    assert provider.charges == ["a"]


def test_a_function_that_holds_what_was_read_is_refused(db, provider):
    class Basket:
        pass

    def handler(message: dict, tx):
        basket = Basket()
        basket.cents = tx.connection.execute("SELECT 1").fetchone()
        tx.call("charge", lambda idempotency_key: charge(basket.cents, idempotency_key))

    (result,) = deliver(db.consumer(handler), "a")
    assert (result.error_type, provider.charges) == ("UsageError", [])
    assert "module level" in result.reason


def in_a_pipeline(tx):
    with tx.connection.pipeline():
        tx.connection.execute("SELECT 1")
        tx.call("charge", charge, "a")


def in_a_stream(tx):
    with closing(tx.connection.cursor().stream("SELECT generate_series(1, 100000)")) as rows:
        next(rows)
        tx.call("charge", charge, "a")


def after_a_caught_error(tx):
    with suppress(Exception):
        tx.connection.execute("SELECT 1 / 0")
    tx.call("charge", charge, "a")


@pytest.mark.parametrize("where", [in_a_pipeline, in_a_stream, after_a_caught_error])
def test_no_call_is_made_where_its_transaction_cannot_be_vouched_for(db, provider, where):
    def handler(message: dict, tx):
        where(tx)

    (result,) = deliver(db.consumer(handler), "a")
    assert (result.error_type, provider.charges) == ("UsageError", [])


def record_charge(url, what, idempotency_key):
    with closing(Database(url)) as provider:
        provider("INSERT INTO extra.charges VALUES (%s)", [what])
    time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
@ways(STAGE, SESSION)
def test_eight_processes_that_want_the_last_unit_make_one_charge(db, way, isolation):
    async def handler(message, tx):
        if way is STAGE:
            tx.stage("UPDATE accounts SET cents = cents - 100 WHERE id = 'x'")
        else:  # nothing is locked or checked until the session is flushed
            tx.session.get(Account, "x").cents = Account.cents - 100
        tx.call("charge", record_charge, url, message["id"])

    def buy(id):
        start.wait()
        return deliver(consumer_of(url, handler, way, isolation), [id]).acknowledged

    url, start = db.url, multiprocessing.get_context("fork").Barrier(8)
    db("CREATE TABLE extra.charges (id text)")
    deliver(db.consumer(STAGE.noting, STAGE), ["deployed"])
    buyers = [Forked(buy, str(n)) for n in range(8)]
    winners = [id for buyer in buyers for id in buyer.result()]
    assert (db("SELECT id FROM extra.charges"), len(winners), db.cents) == (winners, 1, 0)


@ways(SESSION, ASYNC_SESSION)
def test_a_call_flushes_the_session_unless_it_is_told_not_to(db, provider, way):
    async def handler(message, tx):
        (await done(tx.session.get(Account, "x"))).cents = -1
        with tx.session.no_autoflush if message["id"] == "told" else nullcontext():
            await done(tx.call("charge", charge, message["id"]))

    results = deliver(db.consumer(handler, way, concurrency=1), ["flushes", "told"])
    assert [each.error_type for each in results] == ["IntegrityError"] * 2
    assert provider.charges == ["told"]


def test_tasks_that_change_objects_around_their_calls_lose_no_change(db, provider):
    async def handler(message: dict, tx):
        async def empty(account):
            account.cents = 0
            await tx.call(account.id, charge, account.id)

        accounts = [await tx.session.get(Account, id) for id in "xy"]
        await asyncio.gather(*map(empty, accounts))

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db("SELECT cents FROM accounts") == [0, 0]


def test_a_call_beside_a_sessions_first_query(db, provider):
    async def handler(message: dict, tx):
        await asyncio.gather(tx.session.get(Account, "x"), tx.call("charge", charge, "a"))

    orm._engine.cache_clear()
    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
