"""`tx.stage`: its values, its refusals, and its place in a pipeline."""

import asyncio
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest
from psycopg import sql
from psycopg.types.json import Jsonb

from onceward import ConditionFailed, Discard, Pause, Poison
from tests.postgres.harness import (
    ASYNC_STAGE,
    DEBIT,
    NOTE,
    OVERDRAW,
    STAGE,
    TOUCH,
    both_flushes,
    consumer_of,
    deliver,
    savepoint,
    ways,
)

staged_ways = ways(STAGE, ASYNC_STAGE)

AWKWARD = [
    "'); DELETE FROM accounts; --",
    "\\'); DELETE FROM accounts; --",
    "\\",
    "''",
    "$$; DELETE FROM accounts; $$",
    "%s %(id)s %% % $1 :id {}",
    '"*/ /* --\r\n\t',
    "\\u0000 \\x00",
    "Zoë 😀 \u2028 ʼ ¿'",  # noqa: RUF001
    "",
]


@pytest.mark.parametrize(
    "settings",
    [{}, {"standard_conforming_strings": "off"}, {"backslash_quote": "off"}],
    ids=lambda settings: "".join(settings) or "defaults",
)
def test_text_stays_text(db, settings):
    def handler(message: dict, tx):
        for each in message["texts"]:
            tx.stage("INSERT INTO notes (id) VALUES (%s)", [each], rows=1)
            tx.stage(NOTE, {"id": each})

    consumer = consumer_of(db.url_with(**settings), handler)
    assert deliver(consumer, [{"id": AWKWARD[0], "texts": AWKWARD}]).outcomes == ["committed"]
    assert db.notes == [each for each in AWKWARD for _ in range(2)]
    assert (db.cents, db.receipts) == (100, AWKWARD[:1])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("int", None),
        ("bool", True),
        ("bigint", -(2**63)),
        ("numeric", Decimal("-0.10")),
        ("float8", float("inf")),
        ("bytea", b"\0'\\\xff"),
        ("date", date(2027, 1, 2)),
        ("timestamptz", datetime(2027, 1, 2, 3, tzinfo=UTC)),
        ("uuid", UUID(int=1)),
        ("text[]", ["a,b", '"}', "'", None]),
        ("jsonb", Jsonb({"it's": ["\\"]})),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_value_is_stored_as_the_connection_would_store_it(db, kind, value):
    db(f"CREATE TABLE extra.kept (value {kind})")

    def handler(message: dict, tx):
        tx.stage("INSERT INTO extra.kept VALUES (%s)", [value])
        tx.connection.execute("INSERT INTO extra.kept VALUES (%s)", [value])

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    staged, executed = db("SELECT value FROM extra.kept")
    assert staged == executed


@pytest.mark.parametrize("value", [15, -15, Decimal(15), Decimal(-15), 15.0, 1e22], ids=repr)
def test_a_number_keeps_its_type_in_arithmetic(db, value):
    def handler(message: dict, tx):
        for send in (tx.stage, tx.connection.execute):
            send("INSERT INTO notes (id) VALUES (%(n)s / 100 || ' ' || %(n)s::text)", {"n": value})

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    staged, executed = db.notes
    assert staged == executed


def test_a_negative_number_after_a_minus_starts_no_comment(db):
    def handler(message: dict, tx):
        tx.stage("UPDATE accounts SET cents = cents-%s WHERE id = 'x'", [-5], rows=1)

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db("SELECT cents FROM accounts ORDER BY id") == [105, 100]


@pytest.mark.parametrize(
    ("query", "params", "note"),
    [
        ("INSERT INTO notes (id) VALUES ('5%')", None, "5%"),
        ("INSERT INTO notes (id) VALUES ('5%%' || %s)", ["s"], "5%s"),
        ("INSERT INTO notes (id) /* it's */ VALUES (%s) -- it's", ["a"], "a"),
        ("INSERT INTO notes (id) VALUES (E'\\'' || $q$'$q$ || %s);", ["a"], "''a"),
        ("INSERT INTO notes (id) VALUES (';') RETURNING n", None, ";"),
        (NOTE.encode(), {"id": "a", "unused": object()}, "a"),
        (sql.SQL("INSERT INTO {} (id) VALUES (%s)").format(sql.Identifier("notes")), ("a",), "a"),
        (
            "MERGE INTO notes USING (SELECT) AS one ON false "
            "WHEN NOT MATCHED THEN INSERT (id) VALUES (%s)",
            ["a"],
            "a",
        ),
    ],
    ids=["percent", "doubled", "comments", "quotes", "returning", "bytes", "composed", "merge"],
)
def test_statements_that_are_taken(db, query, params, note):
    def handler(message: dict, tx):
        tx.stage(query, params, rows=1)

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db.notes == [note]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("SELECT '%s'", ["a"]), "inside quotes"),
        (("SELECT 'it''s %(a)s'", {"a": "a"}), "inside quotes"),
        (("SELECT E'\\' %s'", ["a"]), "inside quotes"),
        (('SELECT 1 AS "%s"', ["a"]), "inside quotes"),
        (("DO $$ BEGIN PERFORM %s; END $$", ["a"]), "inside quotes"),
        (("SELECT $q$ $$ %s $q$", ["a"]), "inside quotes"),
        (("SELECT 1 -- %s", ["a"]), "a comment"),
        (("SELECT 1 /* /* */ %s */", ["a"]), "a comment"),
        (("SELECT %d", [1]), "a placeholder is"),
        (("SELECT %s, %s", [1]), "a value for each"),
        (("SELECT %s", "a"), "a value for each"),
        (("SELECT %s", {"a": 1}), "a value for each"),
        (("SELECT %(a)s", [1]), "a value for each"),
        (("SELECT %(a)s", {"b": 1}), "no value for %(a)s"),
        (("SELECT :a", {"a": 1}), ":name are not placeholders"),
        (("SELECT ?", [1]), ":name are not placeholders"),
        (("SELECT 'a' NOT IN (%s)", [["a"]]), "= ANY(%s)"),
        (("SELECT 'a' NOT IN ('b', %s)", [["a"]]), "= ANY(%s)"),
        (("SELECT 'a' in %(ids)s", {"ids": ["a"]}), "= ANY(%s)"),
        (("VALUES (%s, %s)", [("a", 1), ("b", 2)]), "one value for each placeholder"),
        (("SELECT '\0'",), "NUL"),
        ((None,), "SQL as a string"),
        (("SELECT 1", None, -1), "rows="),
        (("SELECT 1", None, True), "rows="),
        (("SELECT 1; SELECT 2", None, 1), "one statement"),
    ],
    ids=lambda each: ascii(each) if isinstance(each, tuple) else "",
)
def test_statements_that_are_refused_even_if_the_error_is_caught(db, arguments, cause):
    def handler(message: dict, tx):
        tx.stage(NOTE, message)
        with suppress(Exception):
            tx.stage(*arguments)

    (result,) = deliver(db.consumer(handler), "a")
    assert (result.outcome, result.error_type) == ("failed", "UsageError")
    assert cause in result.reason
    assert db.holds("")


@pytest.mark.parametrize("text", ["a\0b", "\ud800"], ids=["NUL", "surrogate"])
def test_text_that_postgresql_cannot_hold_fails_its_message_alone(db, text):
    def handler(message: dict, tx):
        tx.stage(NOTE, {"id": text if message["id"] == "b" else message["id"]})

    assert deliver(db.consumer(handler), "abc").acknowledged == ["a", "c"]
    assert db.holds("ac")


def test_rows_must_be_the_number_that_changed(db):
    def handler(message: dict, tx):
        tx.stage("UPDATE accounts SET cents = cents + 1", rows=int(message["id"]))

    results = deliver(db.consumer(handler), "0123")
    assert (results.acknowledged, db.cents) == (["2"], 101)
    assert results[1].error_type == "ConditionFailed"
    assert results[1].reason == "the statement changed 2 rows, and not 1"


def refusing_b(way):
    async def handler(message, tx):
        await way.note(tx, message["id"])
        if message["id"] == "b":
            await way.run(tx, TOUCH)
            await way.run(tx, OVERDRAW)

    return handler


@staged_ways
@both_flushes
def test_a_refusal_in_the_middle_of_a_pipeline_fails_alone(db, way, flush):
    results = deliver(db.consumer(refusing_b(way), way, flush=flush), "abcd")
    assert results.outcomes == ["committed", "failed", "committed", "committed"]
    assert results[1].error_type == "CheckViolation"
    assert db.holds("acd")


@staged_ways
@both_flushes
def test_no_follower_commits_before_a_head_that_is_refused(db, way, flush):
    """The head's statement waits for a lock, so its followers are sent before it is refused.

    The head has an expired receipt, which must not pass for that of this run.
    """
    handler, runs = refusing_b(way), []
    deliver(db.consumer(STAGE.noting, STAGE), "b", fifo=True)
    db("UPDATE onceward.receipts SET expiration = 0; DELETE FROM notes")

    async def unlocking(message, tx):
        runs.append(message["id"])
        if message["id"] == "d":
            other.rollback()
        await handler(message, tx)

    with db.connect() as other:
        if not way.is_async:  # an async follower starts only when its head has had a reply
            other.execute("SELECT FROM accounts FOR UPDATE")
        results = deliver(db.consumer(unlocking, way, flush=flush), "abcd", fifo=True)
    assert results.outcomes == ["committed", "failed", "held", "held"]
    assert way.is_async or "d" in runs
    assert (db.notes, db.receipts) == (["a"], ["a", "b"])


async def debiting(message, tx):
    try:
        tx.stage(DEBIT, message, rows=1)
    except ConditionFailed:
        tx.stage(NOTE, {"id": f"declined {message['id']}"})
    else:
        tx.stage(NOTE, message)


@staged_ways
@both_flushes
def test_a_group_keeps_its_order_through_declines(db, way, flush):
    cents = {"a": 60, "b": 60, "c": 30, "d": 20, "e": 10}
    messages = [{"id": id, "cents": each} for id, each in cents.items()]
    results = deliver(db.consumer(debiting, way, flush=flush), messages, fifo=True)
    assert results.outcomes == ["committed"] * 5
    assert (db.notes, db.cents) == (["a", "declined b", "c", "declined d", "e"], 0)


@staged_ways
@pytest.mark.parametrize(
    ("query", "kind", "constraint"),
    [
        (OVERDRAW, psycopg.errors.CheckViolation, "no_overdraft"),
        ("DO $$ BEGIN ASSERT false; END $$", psycopg.errors.AssertFailure, None),
        ("DO $$ BEGIN RAISE '%', random(); END $$", psycopg.errors.RaiseException, None),
    ],
    ids=["a constraint", "an assertion", "a text that varies"],
)
def test_a_refusal_is_the_databases_error_at_its_line(db, way, query, kind, constraint):
    caught = []

    async def handler(message, tx):
        try:
            tx.stage(query)
        except kind as error:
            caught.append(error.diag.constraint_name)
            tx.stage(NOTE, message)

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert caught == [constraint]
    assert db.holds("a")


@staged_ways
@pytest.mark.parametrize(
    "then", [None, Discard("no"), Poison("no"), Pause(), ValueError()], ids=repr
)
def test_a_decline_that_has_gone_stale_does_not_stand(db, way, then):
    async def handler(message, tx):
        try:
            tx.stage(DEBIT, {"cents": 150}, rows=1)
        except ConditionFailed:
            db("UPDATE accounts SET cents = 200")
            if then is not None:
                raise then from None
            tx.stage(NOTE, {"id": "declined"})

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert (db.notes, db.cents) == ([], 50)


@staged_ways
def test_a_refusal_that_has_become_another_is_raised_anew(db, way):
    async def handler(message, tx):
        try:
            tx.stage("UPDATE accounts SET cents = cents - 150 WHERE id = 'z'", rows=1)
        except ConditionFailed:
            db("INSERT INTO accounts VALUES ('z', 100)")
            tx.stage(NOTE, {"id": "no account"})
        except psycopg.errors.CheckViolation:
            tx.stage(NOTE, {"id": "too little"})

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert db.notes == ["too little"]


@staged_ways
@pytest.mark.parametrize("then", [Discard("no"), Poison("no"), ValueError()], ids=repr)
def test_what_is_raised_after_a_statement_that_will_be_refused_does_not_count(db, way, then):
    async def handler(message, tx):
        try:
            tx.stage(DEBIT, {"cents": 150}, rows=1)
        except ConditionFailed:
            tx.stage(NOTE, {"id": "declined"})
        else:
            raise then

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert db.notes == ["declined"]


@staged_ways
@pytest.mark.parametrize(
    ("then", "outcome"),
    [(Discard("no"), "discarded"), (Poison("no"), "poison"), (ValueError(), "failed")],
    ids=["Discard", "Poison", "ValueError"],
)
def test_what_is_raised_for_a_refusal_counts_and_leaves_no_effects(db, way, then, outcome):
    async def handler(message, tx):
        tx.stage(NOTE, message)
        try:
            tx.stage(DEBIT, {"cents": 150}, rows=1)
        except ConditionFailed:
            raise then from None

    assert deliver(db.consumer(handler, way), "a").outcomes == [outcome]
    assert (db.notes, db.receipts) == ([], ["a"] * (outcome == "discarded"))


def declining(times, runs):
    async def handler(message, tx):
        runs.append(message["id"])
        for n in range(times):
            with suppress(ConditionFailed):
                async with savepoint(tx):
                    tx.stage(NOTE, {"id": "declined"})
                    tx.stage(DEBIT, {"cents": 101}, rows=1)
            if n % 10 == 0:
                tx.stage(NOTE, {"id": str(n)})

    return handler


@pytest.mark.parametrize(("way", "times", "most_runs"), [(STAGE, 120, 4), (ASYNC_STAGE, 12, 13)])
def test_many_declines_in_one_message(db, way, times, most_runs):
    runs = []
    assert deliver(db.consumer(declining(times, runs), way), "a").outcomes == ["committed"]
    assert db.notes == [str(n) for n in range(0, times, 10)]
    assert len(runs) <= most_runs


def test_an_async_handler_with_too_many_declines_is_told_what_to_do(db, monkeypatch):
    monkeypatch.setattr("onceward._stores.postgres.work.MAX_RERUNS", 5)
    (result,) = deliver(db.consumer(declining(6, []), ASYNC_STAGE), "a")
    assert (result.outcome, result.error_type) == ("failed", "UsageError")
    assert "tx.connection" in result.reason
    assert db.holds("")


@ways()
def test_staged_statements_go_before_whatever_follows_them(db, way):
    counts = []

    async def handler(message, tx):
        tx.stage(NOTE, {"id": "1"})
        await way.note(tx, "2")
        tx.stage(NOTE, {"id": "3"})
        counts.append(await way.value(tx, "SELECT count(*) FROM notes"))
        tx.stage(NOTE, {"id": "4"})

    assert deliver(db.consumer(handler, way), "a").outcomes == ["committed"]
    assert (counts, db.notes) == ([3], ["1", "2", "3", "4"])


@ways()
def test_a_refusal_that_a_later_read_discovers_is_raised_where_it_was_staged(db, way):
    async def handler(message, tx):
        await debiting(message, tx)
        with suppress(Exception):
            await way.value(tx, "SELECT 1")

    assert deliver(db.consumer(handler, way), [{"id": "a", "cents": 150}]).acknowledged == ["a"]
    assert db.notes == ["declined a"]


def test_a_pipeline_larger_than_the_sockets_buffers(db):
    def handler(message: dict, tx):
        tx.stage("INSERT INTO notes (id) VALUES (length(%s))", ["x" * 400_000])

    assert len(deliver(db.consumer(handler, flush="batch"), map(str, range(20))).acknowledged) == 20
    assert db.notes == ["400000"] * 20


@both_flushes
def test_a_refused_commit_is_told_from_a_lost_one_while_the_window_refills(db, shrink, flush):
    db("CREATE TABLE extra.owed (account text REFERENCES accounts INITIALLY DEFERRED)")
    shrink(window=8)

    async def handler(message: dict, tx):
        await asyncio.sleep(int(message["id"]) % 7 / 1000)
        if int(message["id"]) % 4 == 0:
            raise Poison("no")
        tx.stage(
            NOTE if int(message["id"]) % 4 > 1 else "INSERT INTO extra.owed VALUES (%(id)s)",
            message,
        )

    consumer = db.consumer(handler, flush=flush, poison=psycopg.errors.ForeignKeyViolation)
    results = deliver(consumer, map(str, range(48)))
    assert results.outcomes == ["poison", "poison", "committed", "committed"] * 12
