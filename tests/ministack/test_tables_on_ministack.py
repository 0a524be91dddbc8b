"""Tables on MiniStack, which is atomic under concurrency and quick with large tables."""

import multiprocessing
from collections import Counter
from pathlib import Path

import boto3
import pytest
from boto3.dynamodb.conditions import Key

from benchmarks.gateway import Gateway
from benchmarks.loopback import serving
from onceward import Consumer, Table
from tests.dynamodb.tables import differential
from tests.dynamodb.tables.differential import create, deliver
from tests.support import forget_clients

PYTHON = Path(__file__).parents[2] / ".tools/ministack/bin/python"
shop = Table("shop", key="pk", sort_key="sk", queried=True)


class Plain(Gateway):
    """With no modelled latency."""

    def answer(self, target, body):
        return self.emulate(target, body)


@pytest.fixture(autouse=True)
def ministack(monkeypatch):
    with serving(Plain(PYTHON)) as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
        monkeypatch.setenv("IDEMPOTENCY_TABLE", "idempotency")
        monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
        forget_clients()
        create("idempotency", "id")
        yield
        forget_clients()


@pytest.mark.parametrize(("version", "seeds"), [(None, range(60)), ("version", range(60, 90))])
def test_batches_through_tx_equal_plain_boto3_one_at_a_time(version, seeds):
    assert differential.compare(seeds, version) > 800


def place_orders(worker, barrier):
    consumer = Consumer("orders")

    @consumer.handler(key="id")
    def place(order: dict, tx):
        earlier = tx.query(shop, order["customer"], Key("sk").begins_with("ORDER#"))
        status = "open" if sum(each["status"] == "open" for each in earlier) < 3 else "refused"
        tx.put(shop[order["customer"], f"ORDER#{order['id']}"], {"status": status})

    for turn in range(10):
        orders = [{"id": f"{worker}-{turn}-{n}", "customer": f"{turn}-{n % 3}"} for n in range(5)]
        barrier.wait(60)
        assert deliver(consumer, orders, "orders") == []


def test_at_most_three_open_orders_under_eight_racing_processes():
    table, context = create("shop", "pk", "sk"), multiprocessing.get_context("spawn")
    barrier = context.Barrier(8)
    workers = [context.Process(target=place_orders, args=(n, barrier)) for n in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 8
    orders = table.scan()["Items"]
    opened = Counter(order["pk"] for order in orders if order["status"] == "open")
    assert (len(orders), list(opened.values())) == (400, [3] * 30)


@pytest.mark.parametrize("version", [None, "v"])
@pytest.mark.parametrize("width", [400, 1500])
def test_every_attribute_of_a_wide_item_is_changed_only_under_a_version(version, width):
    stored, consumer = create("wide", "pk"), Consumer("wide")
    stored.put_item(Item={"pk": "a"} | {f"a{n}": n for n in range(width)})
    item = Table("wide", key="pk", version=version)["a"]

    @consumer.handler(key="id")
    def raise_all(message: dict, tx):
        tx.put(item, {name: n + 1 for name, n in tx.get(item).items() if name[0] == "a"})

    # With no version, an item this wide cannot be guarded, so both messages are refused.
    failed, added = (0, 2) if version else (2, 0)
    assert len(deliver(consumer, [{"id": "x"}, {"id": "y"}])) == failed
    expected = {"pk": "a"} | {f"a{n}": n + added for n in range(width)}
    expected |= {"v": 2} if version else {}
    assert stored.scan()["Items"] == [expected]


def test_a_query_of_5000_rows_over_several_pages():
    table, consumer, seen = create("shop", "pk", "sk"), Consumer("totals"), {}
    with table.batch_writer() as batch:
        for n in range(5000):
            batch.put_item({"pk": "a", "sk": f"{n:05}", "n": n, "note": "x" * 500})
    assert "LastEvaluatedKey" in table.query(KeyConditionExpression=Key("pk").eq("a"))

    @consumer.handler(key="id")
    def total(message: dict, tx):
        seen[message["id"]] = [row["n"] for row in tx.query(shop, "a")]
        tx.put(shop["a", message["id"]], {"n": len(seen[message["id"]])})

    assert deliver(consumer, [{"id": "x"}, {"id": "y"}]) == []
    assert seen == {"x": [*range(5000)], "y": [*range(5001)]}
