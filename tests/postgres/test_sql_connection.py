"""`tx.connection` is a real one, also while the message before is still on its way."""

import asyncio

import psycopg
import pytest
from psycopg.rows import dict_row

from tests.postgres.harness import NOTE, deliver


def server_side_cursor(connection, id):
    with connection.cursor("named") as cursor:
        connection.execute(NOTE, {"id": cursor.execute("SELECT %s::text", [id]).fetchone()[0]})


def stream(connection, id):
    ((found,),) = connection.cursor().stream("SELECT %s::text", [id])
    connection.execute(NOTE, {"id": found})


def copy(connection, id):
    with connection.cursor().copy("COPY notes (id) FROM STDIN") as copying:
        copying.write_row([id])


def executemany(connection, id):
    cursor = connection.cursor()
    cursor.executemany(NOTE, [{"id": id}])
    assert cursor.rowcount == 1


def pipeline(connection, id):
    with connection.pipeline():
        connection.execute(NOTE, {"id": id})


def transaction(connection, id):
    with connection.transaction():
        connection.execute(NOTE, {"id": id})
    with connection.transaction(force_rollback=True):
        connection.execute(NOTE, {"id": "rolled back"})


def several_statements(connection, id):
    connection.execute(f"SELECT 1; INSERT INTO notes (id) VALUES ('{id}')".encode())


@pytest.mark.parametrize(
    "use",
    [server_side_cursor, stream, copy, executemany, pipeline, transaction, several_statements],
)
@pytest.mark.parametrize("stages_first", [False, True], ids=["first", "after stage"])
def test_what_psycopg_offers_works_as_a_handlers_first_use(db, use, stages_first):
    def handler(message: dict, tx):
        if stages_first:
            tx.stage("SELECT 1")
        use(tx.connection, message["id"])
        if message["id"] == "c":
            raise ValueError

    results = deliver(db.consumer(handler), "abcd")
    assert [result.error_type for result in results] == [None, None, "ValueError", None]
    assert db.holds("abd")


def test_a_row_factory_and_a_server_side_cursor_stay_with_their_message(db):
    rows = []

    def handler(message: dict, tx):
        cursor = tx.connection.cursor("same_name")
        rows.append(cursor.execute("SELECT generate_series(1, 3) AS n").fetchone())
        tx.connection.row_factory = dict_row

    with pytest.warns(ResourceWarning):
        assert deliver(db.consumer(handler), "ab").outcomes == ["committed"] * 2
    assert rows == [(1,), (1,)]


def test_a_task_may_stage_while_another_is_in_executemany(db):
    async def handler(message: dict, tx):
        async def stage():
            await asyncio.sleep(0)
            tx.stage(NOTE, {"id": "c"})

        many = tx.connection.cursor().executemany(NOTE, [{"id": "a"}, {"id": "b"}])
        await asyncio.gather(many, stage())

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert sorted(db.notes) == ["a", "b", "c"]


@pytest.mark.parametrize("rows", [3, 500])
def test_an_error_in_executemany_is_contained_by_a_savepoint(db, rows):
    def handler(message: dict, tx):
        accounts = [["x" if n == 1 else str(n)] for n in range(rows)]
        try:
            with tx.savepoint():
                tx.connection.cursor().executemany("INSERT INTO accounts VALUES (%s)", accounts)
        except psycopg.errors.UniqueViolation:
            tx.stage(NOTE, message)

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db.holds("a")
    assert db("SELECT count(*) FROM accounts") == [2]


def test_what_is_staged_inside_a_stream_follows_it(db):
    def handler(message: dict, tx):
        for (n,) in tx.connection.cursor().stream("SELECT generate_series(1, 3)"):
            tx.stage(NOTE, {"id": str(n)})

    assert deliver(db.consumer(handler), "a").outcomes == ["committed"]
    assert db.notes == ["1", "2", "3"]


def test_staging_inside_a_pipeline_is_refused(db):
    def handler(message: dict, tx):
        with tx.connection.pipeline():
            tx.stage(NOTE, {"id": "first"})
            tx.connection.execute(NOTE, {"id": "would overtake it"})

    assert "pipeline()" in deliver(db.consumer(handler), "a")[0].reason
    assert db.holds("")


def test_a_statement_that_is_staged_after_an_error_does_not_hide_it(db):
    def handler(message: dict, tx):
        try:
            tx.connection.execute("SELECT 1 / 0")
        finally:
            tx.stage(NOTE, message)

    (result,) = deliver(db.consumer(handler), "a")
    assert (result.outcome, result.error_type) == ("failed", "DivisionByZero")
