"""The connection is cut, while the server lives on."""

import pytest

from tests.postgres.harness import (
    ASYNC_SESSION,
    CONNECTION,
    STAGE,
    both_flushes,
    consumer_of,
    deliver,
    ways,
)
from tests.postgres.routes import hang_up


def commits_b(trip):
    return trip.commits and trip.message_id == "b"


@ways()
@both_flushes
def test_a_cut_after_the_commit_has_one_effect(db, tap, way, flush):
    runs = []

    async def handler(message, tx):
        runs.append(message["id"])
        await way.note(tx, message["id"])

    met = tap.once(hang_up, after=True, when=commits_b)
    results = deliver(consumer_of(tap.url, handler, way, flush=flush, poison=Exception), "abc")
    assert met
    assert results.acknowledged == ["a", "b", "c"]
    assert runs.count("b") == 1
    assert db.holds("abc")


@ways(STAGE, CONNECTION, ASYNC_SESSION)
def test_a_commit_that_arrives_after_its_sender_has_tried_again(db, tap, way):
    def cut_and_wait_for_the_second_try():
        tap.proxy.cut()
        db.await_lock_wait()

    met = tap.once(cut_and_wait_for_the_second_try, after=False, when=commits_b)
    assert deliver(consumer_of(tap.url, way.noting, way), "b").acknowledged == ["b"]
    assert met
    assert db.holds("b")


def test_a_commit_whose_receipt_cannot_be_read_is_not_acknowledged(db, tap):
    def go_down():
        tap.hook = lambda trip, send: hang_up()
        hang_up()

    consumer = consumer_of(tap.url, STAGE.noting, STAGE, poison=Exception)
    tap.once(go_down, after=True, when=commits_b)
    assert deliver(consumer, "b").outcomes == ["unknown"]
    tap.hook = lambda trip, send: send()
    assert deliver(consumer, "b").outcomes == ["duplicate"]
    assert db.holds("b")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "flush"), [(STAGE, "message"), (CONNECTION, "batch"), (ASYNC_SESSION, "batch")], ids=str
)
def test_a_cut_at_any_round_trip_costs_no_receive_and_keeps_the_order(db, tap, way, flush):
    consumer = consumer_of(tap.url, way.noting, way, "serializable", flush)
    sent = ["warm", "counted 1", "counted 2"]
    deliver(consumer, sent[:1], fifo=True)
    trips = tap.trips_of(lambda: deliver(consumer, sent[1:], fifo=True))
    for place in range(len(trips)):
        for after in (False, True):
            ids = [f"{place} {after} {n}" for n in (1, 2)]
            tap.once(hang_up, after=after, skipping=place)
            assert deliver(consumer, ids, fifo=True).acknowledged == ids
            sent += ids
    assert len(trips) >= 6
    assert db.notes == sent


@ways()
def test_a_cut_in_the_middle_of_a_handler_runs_it_again_whatever_it_catches(db, way):
    cuts = []

    async def handler(message, tx):
        await way.note(tx, message["id"])
        await way.value(tx, "SELECT 1")
        if not cuts:
            cuts.append(db.cut())
        try:
            await way.value(tx, "SELECT 1")
        except Exception:
            raise ValueError from None

    assert deliver(db.consumer(handler, way, poison=Exception), "a").outcomes == ["committed"]
    assert db.holds("a")


@ways(STAGE, CONNECTION, ASYNC_SESSION)
def test_a_message_that_always_breaks_its_connection_fails_alone(db, way):
    async def handler(message, tx):
        await way.note(tx, message["id"])
        if message["id"] == "b":
            await way.run(tx, "SELECT pg_terminate_backend(pg_backend_pid())")

    results = deliver(db.consumer(handler, way, poison=Exception), "abc")
    assert results.acknowledged == ["a", "c"]
    assert results[1].outcome != "poison"
    assert db.holds("ac")


@ways(STAGE, ASYNC_SESSION)
def test_a_connection_that_died_between_invocations_blames_no_message(db, way):
    runs = []

    async def handler(message, tx):
        runs.append(message["id"])
        await way.note(tx, message["id"])

    consumer = db.consumer(handler, way)
    deliver(consumer, "ab")
    assert db.cut()
    assert deliver(consumer, "cd").outcomes == ["committed"] * 2
    assert sorted(runs) == ["a", "b", "c", "d"]


def test_a_connection_that_died_without_a_word_blames_no_message(db, tap):
    consumer = consumer_of(tap.url, STAGE.noting, STAGE)
    deliver(consumer, "a")
    met = tap.once(hang_up, after=False)
    assert deliver(consumer, "bc").outcomes == ["committed"] * 2
    assert met
    assert db.holds("abc")


def test_a_warm_function_keeps_one_connection_and_prepares_and_sets_nothing(db, tap):
    consumer = consumer_of(tap.url, CONNECTION.noting, CONNECTION)
    deliver(consumer, "a")
    backends = db.backends()
    trips = tap.trips_of(lambda: deliver(consumer, map(str, range(10))))
    keywords = {statement.split()[0] for trip in trips for statement in trip.statements}
    assert keywords == {"BEGIN", "SELECT", "INSERT", "COMMIT"}
    assert not any(b"_pg3_" in trip.body for trip in trips)
    assert (len(backends), db.backends()) == (1, backends)


def test_a_transaction_that_a_pooler_has_parted_from_its_begin_runs_again(db, tap):
    def handler(message: dict, tx):
        tx.stage("INSERT INTO notes (id) VALUES (current_setting('transaction_isolation'))")

    def hook(trip, send):
        if begin in trip.body and not parted:
            parted.append(trip)
            trip.body = trip.body.replace(begin, b"SELECT".ljust(len(begin)))
        return send()

    begin, parted, tap.hook = b"BEGIN ISOLATION LEVEL SERIALIZABLE", [], hook
    assert deliver(consumer_of(tap.url, handler, None, "serializable"), "a").acknowledged == ["a"]
    assert parted
    assert db.notes == ["serializable"]
