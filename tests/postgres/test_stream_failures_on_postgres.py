"""Which of PostgreSQL's errors are a stream record's own, and which are an outage."""

import psycopg
import pytest

from onceward import Consumer
from tests.scenarios.stores import PostgreSQL
from tests.streams.shard import FAILURES, Shard

pytestmark = pytest.mark.postgres


@pytest.mark.parametrize(
    ("state", "staged", "is_moved"),
    [
        ("57014", True, True),
        ("53400", False, True),
        ("XX000", True, True),
        ("55P03", True, False),
        ("53100", False, False),
    ],
)
def test_a_statement_that_always_fails(onceward, quick, state, staged, is_moved):
    consumer = Consumer(
        "test", failure_queue=FAILURES, **PostgreSQL(isolation="read committed").options()
    )
    statement = f"DO $$ BEGIN RAISE EXCEPTION 'no' USING ERRCODE = '{state}'; END $$"

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        (tx.stage if staged else tx.connection.execute)(statement)

    shard = Shard(onceward(consumer, queue=FAILURES)).put("a1")
    for _ in range(3):
        if not shard.is_done:
            shard.deliver(after=901)
    assert shard.is_done is is_moved


def test_a_staged_statement_that_meets_its_own_lock_timeout_stays(onceward, postgres_server):
    store = PostgreSQL(isolation="read committed")
    consumer = Consumer("test", failure_queue=FAILURES, **store.options())

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        tx.stage("SET LOCAL lock_timeout = '10ms'")
        tx.stage("UPDATE items SET n = n + 1")

    stack = onceward(consumer, queue=FAILURES, schema="../scenarios/schema.sql")
    store.seed(stack, {"pk": "a", "n": 0})
    (row,) = stack.sql("SELECT current_database() AS name")
    with psycopg.connect(postgres_server.url(row["name"])) as other:
        other.execute("SELECT FROM items FOR UPDATE")
        shard = Shard(stack).put("a1")
        assert [shard.deliver(after=901) for _ in range(3)] == ["failed"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("table", ["receipts", "outbox"])
def test_a_lock_on_one_of_our_own_tables_moves_no_record(onceward, postgres_server, table):
    store = PostgreSQL(isolation="read committed")
    consumer = Consumer("test", failure_queue=FAILURES, **store.options())

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        tx.publish(FAILURES, {})

    stack = onceward(consumer, queue=FAILURES, timeout=3)
    shard = Shard(stack).put("a1")
    assert shard.deliver() == "committed"
    (row,) = stack.sql("SELECT current_database() AS name")
    with psycopg.connect(postgres_server.url(row["name"])) as other:
        other.execute(f"LOCK onceward.{table} IN SHARE MODE")  # as CREATE INDEX does
        shard.put("a2")
        assert [shard.deliver(after=901) for _ in range(3)] == ["failed"] * 3
    assert shard.deliver() == "committed"
