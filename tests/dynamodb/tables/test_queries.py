"""tx.query and tx.candidates."""

from dataclasses import dataclass, replace
from decimal import Decimal

import pytest
from boto3.dynamodb.conditions import Attr, Key

from onceward import Table, UsageError
from onceward._stores.dynamodb.algebra import queries
from tests.support import ids, items, operations, outside, requests

shop = Table("shop", key="pk", sort_key="sk", queried=True)
ORDERS = Key("sk").begins_with("ORDER#")
records = Table("idempotency", key="id")
COUNTER = queries.counter_of(records, shop, "c").key


def place(message: dict, tx):
    customer = message.get("customer", "c")
    if len(tx.query(shop, customer, ORDERS)) < 3:
        tx.put(shop[customer, f"ORDER#{message['id']}"], {})


def rows(*keys):
    return [{"pk": "c", "sk": key} for key in keys]


def test_a_batch_shares_one_query_and_one_transaction(consume):
    stack = consume(place, shop)
    stack.seed(shop, *rows("PROFILE", "ORDER#old"))
    stack.send(*ids(*range(5)))
    assert operations(stack.deliver()) == ["BatchGetItem", "Query", "TransactWriteItems"]
    assert stack.items(shop) == rows("ORDER#0", "ORDER#1", "ORDER#old", "PROFILE")


def test_the_counters_of_many_partitions_are_read_together(consume, quick):
    stack = consume(place, shop)
    stack.send(*({"id": n, "customer": str(n)} for n in range(10)))
    assert operations(stack.deliver()).count("BatchGetItem") <= 2
    assert len(stack.items(shop)) == 10


@pytest.mark.parametrize("count", [1, 2])
def test_a_row_that_a_rival_adds_before_the_commit_is_seen(consume, count):
    def rival():
        stack.seed(shop, *rows("ORDER#x", "ORDER#y"))
        stack.seed("idempotency", COUNTER | {"changes": count})

    stack = consume(place, shop)
    outside(stack, rival)
    stack.send(*ids(0, 1, 2))
    assert stack.deliver().outcomes == ["committed"] * 3
    assert len(stack.items(shop)) == 3


def test_the_counter_is_stored_where_every_release_looks_for_it(consume):
    stack = consume(place, shop)
    stack.send({"id": 1})
    stack.drain()
    digest = "2e7d2c03a9507ae265ecf5b5356885a53393a2029d241394997265a1a25aefc6"
    stored = stack.item("idempotency", f"onceward:partition#shop#{digest}")
    assert stored.keys() == {"id", "changes", "expiration"}
    by_arn = Table("arn:aws:dynamodb:eu-west-1:1:table/shop", key="pk", sort_key="sk")
    hundreds = [by_arn.partition(n) for n in (100, 100.0, Decimal("1E2"))]
    assert {queries.counter_of(records, by_arn, n) for n in hundreds} == {
        queries.counter_of(records, shop, "1E+2")
    }


def test_a_counter_that_expires_does_not_come_back_to_the_same_value(consume):
    stack, counts = consume(place, shop), []
    for name in "ab":
        stack.send({"id": name})
        stack.drain()
        counts.append(stack.item("idempotency", COUNTER["id"])["changes"])
        stack.client("dynamodb").delete_item(
            TableName="idempotency", Key={"id": {"S": COUNTER["id"]}}
        )
    assert counts[0] != counts[1]


def test_after_an_unanswered_commit_a_querys_counter_is_read_again(consume, shrink):
    shrink(window=1)
    stack = consume(place, shop)
    stack.inject("reply lost", "TransactWriteItems")
    stack.send({"id": "1"}, {"id": "2", "customer": "d"})
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed"] * 2
    assert operations(invocation)[-3:] == ["Query", "BatchGetItem", "TransactWriteItems"]


def test_a_limit_reads_few_rows_and_makes_up_for_staged_deletes(run):
    taken = {}

    def take(n):
        def step(tx):
            tx.delete(shop["c", "19"])
            (first,) = tx.query(shop, "c", reverse=True, limit=1)
            tx.delete(shop["c", first["sk"]])
            taken[n] = first["sk"]

        return step

    _, invocation = run(shop, rows(*map(str, range(10, 20))), *map(take, range(4)), fifo=True)
    assert taken == {0: "18", 1: "17", 2: "16", 3: "15"}
    assert requests(invocation)[1].params["Limit"] == 2


def test_an_async_handler_gets_models(consume):
    @dataclass
    class Row:
        sk: int

    async def handler(message: dict, tx):
        tx.put(shop["c", 10], {})
        seen[:] = await tx.query(shop, "c", Key("sk").gt(1), model=Row)
        seen.append(await tx.get(shop["c", 1], Row))

    stack, seen = consume(handler, shop, key_types={"sk": "N"}), []
    stack.seed(shop, *rows(1, 9, 11))
    stack.send({"id": 1})
    stack.drain()
    assert seen == [Row(9), Row(10), Row(11), Row(1)]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda tx: tx.query(items, "c"), "queried=True"),
        (lambda tx: tx.query(shop, "c", Key("pk").eq("c") & ORDERS), "one test of the sort key"),
        (lambda tx: tx.query(shop, "c", Attr("status").eq("open")), "one test of the sort key"),
        (lambda tx: tx.query(shop, "c", limit=-1), "limit="),
        (lambda tx: tx.query(shop, "c", model=dict), "Pydantic model or a dataclass"),
        (lambda tx: tx.candidates(shop, "by-email", "a@example.com"), "Key('email')"),
    ],
)
def test_a_mistake_is_named(run, step, reason):
    assert reason in run(shop, [], step)[1].results[0].reason


def test_an_index_suggests_stored_and_staged_items(run):
    def add_index(stack):
        index = {
            "IndexName": "by-email",
            "KeySchema": [{"AttributeName": "email", "KeyType": "HASH"}],
            "Projection": {"ProjectionType": "KEYS_ONLY"},
        }
        stack.client("dynamodb").update_table(
            TableName="shop",
            AttributeDefinitions=[{"AttributeName": "email", "AttributeType": "S"}],
            GlobalSecondaryIndexUpdates=[{"Create": index}],
        )

    def look_up(tx):
        seen[:] = tx.candidates(shop, "by-email", Key("email").eq("x"))

    seen, seed = [], [{"pk": "c", "sk": email, "email": email} for email in "xy"]
    run(shop, seed, lambda tx: tx.put(shop["d", "z"], {"email": "x"}), look_up, before=add_index)
    assert seen == [shop["c", "x"], shop["d", "z"]]


def test_a_query_after_a_commit_sees_a_write_from_outside(consume, shrink):
    def handler(message: dict, tx):
        if message["id"] == "b":
            stack.seed(shop, *rows("refund"))
        seen[message["id"]] = len(tx.query(shop, "c"))

    shrink(window=1)
    stack, seen = consume(handler, shop, fifo=True), {}
    stack.send(*ids("a", "b"), group="g")
    stack.drain()
    assert seen == {"a": 0, "b": 1}


def test_a_query_for_the_latest_row_does_not_sort_the_rows_committed_so_far(consume, shrink, sorts):
    def handler(message: dict, tx):
        last = tx.query(shop, "c", reverse=True, limit=1)
        tx.put(shop["c", str(int(last[0]["sk"]) + 1 if last else 0)], {})

    shrink(window=2)
    stack = consume(handler, shop)
    stack.send(*ids(*range(6)))
    stack.drain()
    assert stack.items(shop) == rows(*"012345")
    assert max(sorts) <= 2


ARN = "arn:aws:dynamodb:us-east-1:123456789012:table/shop"


@pytest.mark.parametrize("one_message", [True, False])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (replace(shop, queried=False), "queried="),
        (replace(shop, version="v"), "version="),
        (replace(shop, name=ARN), "by its ARN"),
    ],
)
def test_a_table_declared_in_two_ways_is_refused(consume, other, reason, order, one_message):
    steps = [lambda tx: tx.query(shop, "c"), lambda tx: tx.put(other["c", "x"], {})][::order]

    def handler(message: dict, tx):
        for step in steps if one_message else [steps[message["id"]]]:
            step(tx)

    stack = consume(handler, shop)
    stack.send({"id": 0}, {"id": 1})
    error = stack.deliver().results[1].error
    assert isinstance(error, UsageError) and reason in str(error)


def test_declarations_that_cannot_hide_a_write_may_be_mixed(consume):
    def handler(message: dict, tx):
        tx.put(shop["c", "x"], {})
        tx.put(replace(shop)["c", "y"], {})
        assert tx.get(replace(shop, queried=False, read_only=True)["c", "x"]) is not None
        assert len(tx.query(shop, "c")) == 2

    stack = consume(handler, shop)
    stack.send({"id": "a"})
    assert stack.deliver().outcomes == ["committed"]


def test_tables_of_one_name_in_two_regions_do_not_share_rows():
    here, there = replace(shop, name=ARN), replace(shop, name=ARN.replace("east", "west"))
    counter = queries.counter_of(records, here, "c")
    query = queries.Query(counter, there, "c", None, False, None)
    assert [query.matches(table["c", "x"]) for table in (here, there)] == [False, True]
    assert len({queries.Query(counter, t, "c", None, False, None) for t in (here, there)}) == 2


@pytest.mark.parametrize(
    "read", [lambda tx, m: tx.get(shop["c", "x"], m), lambda tx, m: tx.query(shop, "c", model=m)]
)
def test_an_item_that_fails_its_model_is_never_poison(consume, read):
    @dataclass
    class Row:
        cents: int

    def handler(message: dict, tx):
        read(tx, Row)

    stack = consume(handler, shop, options={"poison": ValueError})
    stack.seed(shop, {"pk": "c", "sk": "x", "cents": "secret"})
    stack.send({"id": 1})
    (result,) = stack.deliver().results
    assert result.outcome == "failed"
    assert "Row: cents:" in result.reason and "secret" not in result.reason
