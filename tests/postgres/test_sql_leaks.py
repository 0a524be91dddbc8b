"""Nothing of one message reaches the next, though both use the same connection to the server."""

import json
import logging
from contextlib import suppress

import pytest

from onceward import UsageError
from tests.postgres.harness import (
    ASYNC_CONNECTION,
    ASYNC_SESSION,
    CONNECTION,
    NOTE,
    SESSION,
    STAGE,
    Note,
    awaited_ways,
    consumer_of,
    deliver,
    done,
    ways,
)

STATE = """
SELECT json_build_object(
    'backend', pg_backend_pid(),
    'users', ARRAY[current_user, session_user],
    'path', current_setting('search_path'),
    'zone', current_setting('timezone'),
    'read only', current_setting('transaction_read_only'),
    'tenant', coalesce(current_setting('app.tenant', true), ''),
    'cursors', (SELECT count(*) FROM pg_cursors WHERE name = 'left_open'),
    'temporary', to_regclass('pg_temp.scratch'),
    'locks', (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7))
"""
LEFT_BEHIND = [
    "SET LOCAL app.tenant = 'a'",
    "SET app.tenant = 'a'",
    "SET search_path = nowhere",
    "SET default_transaction_read_only = on",
    "DECLARE left_open CURSOR WITH HOLD FOR SELECT 1",
    "CREATE TEMP TABLE scratch ()",
    "SELECT pg_advisory_lock(7)",
]


@ways()
@pytest.mark.parametrize("becoming", ["SET ROLE clerk", "SET SESSION AUTHORIZATION clerk"])
def test_the_next_message_finds_the_connection_as_new(db, role, way, becoming):
    states = []

    async def handler(message, tx):
        if message["id"].startswith("look"):
            states.append(await way.value(tx, STATE))
            return
        for sql in [*LEFT_BEHIND, becoming]:
            await way.run(tx, sql)
        if message["id"] == "fails":
            raise ValueError

    consumer = consumer_of(db.url_with(timezone="Asia/Tokyo"), handler, way, concurrency=1)
    results = deliver(consumer, ["look 1", "commits", "look 2", "fails", "look 3"])
    assert results.acknowledged == ["look 1", "commits", "look 2", "look 3"]
    if way.is_async:  # the core's own reads may have taken a second connection meanwhile
        states = [state | {"backend": None} for state in states]
    assert states == states[:1] * 3
    assert states[0]["zone"] == "Asia/Tokyo"


def test_a_role_that_the_connection_began_with_is_kept(db, role):
    db("GRANT ALL ON ALL TABLES IN SCHEMA onceward TO clerk")
    users = []

    def handler(message: dict, tx):
        users.append(tx.connection.execute("SELECT current_user").fetchone()[0])
        tx.connection.execute("SET ROLE NONE")

    assert deliver(consumer_of(db.url_with(role=role), handler), "ab").acknowledged == ["a", "b"]
    assert users == [role, role]


@ways(STAGE, CONNECTION, ASYNC_SESSION)
def test_deferred_checks_see_the_handlers_settings(db, way):
    db("""
        CREATE FUNCTION extra.require_tenant() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            ASSERT current_setting('app.tenant') = NEW.id;
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER tenant AFTER INSERT ON notes INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION extra.require_tenant()
    """)

    async def handler(message, tx):
        await way.run(tx, "SET LOCAL app.tenant = 'a'")
        await way.note(tx, message["id"])

    assert deliver(db.consumer(handler, way), "ab").outcomes == ["committed", "failed"]
    assert db.holds("a")


@awaited_ways
def test_what_is_kept_after_its_run_cannot_reach_the_next_transaction(db, way):
    kept, errors = [], []

    async def use(lent):
        if way.through == "connection":
            await done(lent.execute(NOTE, {"id": "stray"}))
        else:
            lent.add(Note(id="stray"))
            await done(lent.flush())

    async def handler(message, tx):
        await way.note(tx, message["id"])
        for lent in kept:
            try:
                await use(lent)
            except Exception as error:
                errors.append(getattr(error, "orig", error))
        kept[:] = [getattr(tx, way.through)]

    consumer = db.consumer(handler, way, concurrency=1)
    assert deliver(consumer, "a").acknowledged + deliver(consumer, "b").acknowledged == ["a", "b"]
    assert [type(error) for error in errors] == [UsageError]
    assert db.holds("ab")


def test_a_cursor_that_is_kept_cannot_write_between_invocations(db):
    kept = []

    def handler(message: dict, tx):
        kept.append(tx.connection.execute(NOTE, message))

    consumer = db.consumer(handler)
    deliver(consumer, "a")
    with pytest.raises(UsageError, match="after its handler returned"):
        kept[0].execute(NOTE, {"id": "stray"})
    with suppress(UsageError):
        kept[0].connection.close()
    backends = db.backends()
    assert deliver(consumer, "b").outcomes == ["committed"]
    assert db.holds("ab")
    assert db.backends() == backends


@ways(STAGE, CONNECTION, ASYNC_CONNECTION, SESSION)
@pytest.mark.parametrize(
    ("sql", "shown"),
    [
        (
            "INSERT INTO accounts VALUES (%(secret)s, -1)",
            "SQLSTATE 23514 (CheckViolation), table accounts, constraint no_overdraft",
        ),
        ("SELECT CAST(%(secret)s AS int)", "SQLSTATE 22P02 (InvalidTextRepresentation)"),
    ],
    ids=["in its detail", "in its text"],
)
def test_an_error_that_quotes_values_is_logged_without_them(db, caplog, capfd, way, sql, shown):
    async def handler(message, tx):
        await way.run(tx, sql, secret=message["card"])

    with caplog.at_level(logging.INFO):
        (result,) = deliver(db.consumer(handler, way), [{"id": "a", "card": "card-4242"}])
    assert "card-4242" in str(result.error)
    logged = json.dumps([vars(record) for record in caplog.records], default=str)
    stored = "".join(db("SELECT record FROM onceward.records"))
    assert shown in logged
    assert shown in stored
    assert "card-4242" not in logged + stored + "".join(capfd.readouterr())


def test_a_connections_advisory_lock_lasts_until_the_commit(db, tap):
    """Or its next holder would read what is about to be overwritten."""

    def handler(message: dict, tx):
        tx.connection.execute("SELECT pg_advisory_lock(7)")

    free, is_free = [], "SELECT pg_try_advisory_xact_lock(7)"
    tap.once(lambda: free.extend(db(is_free)), after=False, when=lambda trip: trip.commits)
    assert deliver(consumer_of(tap.url, handler), "a").outcomes == ["committed"]
    assert free + db(is_free) == [False, True]


def test_a_connections_advisory_lock_does_not_outlast_a_commit_that_fails(db, tap):
    def handler(message: dict, tx):
        if conflicts:
            raise ValueError
        tx.connection.execute("SELECT pg_advisory_lock(7)")

    def hook(trip, send):
        if trip.commits:
            trip.conflicts = True
            conflicts.append(trip)
        return send()

    conflicts, tap.hook = [], hook
    assert deliver(consumer_of(tap.url, handler), "a").outcomes == ["failed"]
    assert db("SELECT pg_try_advisory_xact_lock(7)") == [True]
