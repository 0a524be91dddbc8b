"""CPU time and peak memory of each feature, on a small and a large input.

Each case has a process of its own, in which AWS answers at once. So the figures leave out the
network and botocore, and show what Onceward itself spends.
"""

from __future__ import annotations

import asyncio
import json
import multiprocessing
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import boto3
from botocore.exceptions import ClientError
from pydantic import BaseModel, create_model

from benchmarks import producers, runtime
from benchmarks.gateway import WrongResult
from benchmarks.model import Json
from benchmarks.producers import ACCOUNTS, CONTEXT, Job
from benchmarks.worker import Bench
from onceward import AsyncTransaction, Consumer, Queue, Relay, Table, Transaction
from onceward._aws import sdk
from onceward.decoders import csv_rows

ORDERS = Table("orders", key="account", sort_key="id", queried=True)
REMINDERS = Queue("https://sqs.us-east-1.amazonaws.com/000000000000/reminders")
SETTINGS = {
    "IDEMPOTENCY_TABLE": "idempotency",
    "ONCEWARD_SCHEDULER_ROLE_ARN": "arn:aws:iam::000000000000:role/scheduler",
}


class Services(producers.Services):
    """Every account exists and has `attributes`, and every query finds `rows`."""

    def __init__(self) -> None:
        self.attributes: Json = {}
        self.rows: list[Json] = []
        self.receipts: list[Json] = []  # those that hold published messages
        self.schedules: list[str] = []
        self.calls: Json = {}  # what is written outside transactions: the records of calls
        self.closed: set[str] = set()  # accounts that have been deleted

    def put_item(self, Item: Json, **_: Any) -> Json:
        self.calls[Item["id"]["S"]] = Item
        return {}

    def batch_write_item(self, RequestItems: Json) -> Json:
        for entry in RequestItems[SETTINGS["IDEMPOTENCY_TABLE"]]:
            if "PutRequest" in entry:
                self.put_item(**entry["PutRequest"])
        return {}

    def get_item(self, TableName: str, Key: Json, **_: Any) -> Json:
        name = Key["id"]["S"]
        if TableName == ACCOUNTS.name:
            return {} if name in self.closed else {"Item": Key | self.attributes}
        return {"Item": self.calls[name]} if name in self.calls else {}

    def batch_get_item(self, RequestItems: Json) -> Json:
        found = {
            table: [reply["Item"] for key in asked["Keys"] if (reply := self.get_item(table, key))]
            for table, asked in RequestItems.items()
        }
        return {"Responses": found}

    def query(self, **_: Any) -> Json:
        return {"Items": self.rows}

    def create_schedule(self, Name: str, **_: Any) -> Json:
        self.schedules.append(Name)
        return {}

    def transact_write_items(self, TransactItems: list[Json], **_: Any) -> Json:
        updated = (
            action.get("Update", {}).get("Key", {}).get("id", {}) for action in TransactItems
        )
        codes = ["ConditionalCheckFailed" if k.get("S") in self.closed else "None" for k in updated]
        if "ConditionalCheckFailed" in codes:
            error: Any = {"Error": {"Code": "TransactionCanceledException"}}
            error["CancellationReasons"] = [{"Code": code} for code in codes]
            raise ClientError(error, "TransactWriteItems")
        items = (action["Put"]["Item"] for action in TransactItems if "Put" in action)
        self.receipts += (item for item in items if "outbox" in item)
        return {}


AWS = Services()


def _handled(handle: Callable[..., Any], count: int, consumer: Consumer | None = None) -> Job:
    consumer = consumer or Consumer("features")
    consumer.handler(key="id")(handle)
    return producers.batch(consumer, [json.dumps(producers.payment(n)) for n in range(count)])


def nested_edits(count: int) -> Job:
    def handle(payment: Json, tx: Transaction) -> None:
        tx.add(ACCOUNTS["a"], ("spent", payment["account"]), payment["cents"])
        tx.append(ACCOUNTS["a"], "payments", [payment["id"]])
        tx.add_to_set(ACCOUNTS["a"], "payers", [payment["account"]])

    AWS.attributes = {"spent": {"M": {}}}
    return _handled(handle, count)


def typed_get(fields: int) -> Job:
    declared: Json = {f"f{n}": (int, ...) for n in range(fields)}
    model = create_model("Account", **declared)

    def handle(payment: Json, tx: Transaction) -> None:
        assert tx.get(ACCOUNTS[payment["account"]], model)

    AWS.attributes = {name: {"N": "1"} for name in declared}
    return _handled(handle, 100)


def query(rows: int, count: int = 1) -> Job:
    def handle(payment: Json, tx: Transaction) -> None:
        orders = tx.query(ORDERS, "a")
        assert len(orders) >= rows
        tx.put(ORDERS["a", payment["id"]], {"cents": len(orders)})

    row = {"account": {"S": "a"}, "status": {"S": "open"}, "cents": {"N": "100"}}
    AWS.rows = [row | {"id": {"S": f"{n:06}"}} for n in range(rows)]
    return _handled(handle, count)


def delayed(count: int) -> Job:
    def handle(payment: Json, tx: Transaction) -> None:
        tx.publish(REMINDERS, payment, after=timedelta(days=30))

    return _handled(handle, count)


def scheduled(count: int) -> Job:
    AWS.receipts, AWS.schedules = [], []
    delayed(count)()
    changes = [{"SequenceNumber": str(n), "NewImage": new} for n, new in enumerate(AWS.receipts)]
    event, relay = {"Records": [{"eventName": "INSERT", "dynamodb": c} for c in changes]}, Relay()

    def run() -> None:
        assert relay(event, CONTEXT) == {"batchItemFailures": []}
        assert len(AWS.schedules) == count

    return run


def undone(count: int) -> Job:
    """Each account is deleted while it is being charged, so each charge is refunded."""
    consumer, refunds = Consumer("features"), []

    def charge(account: str, *, idempotency_key: str) -> str:
        AWS.closed.add(account)
        return account

    @consumer.undo("charge")
    def refund(account: str, *, idempotency_key: str) -> None:
        refunds.append(account)

    def handle(payment: Json, tx: Transaction) -> None:
        if tx.get(ACCOUNTS[payment["account"]]):
            tx.call("charge", charge, payment["account"])
            tx.add(ACCOUNTS[payment["account"]], "balance", payment["cents"])

    def run() -> None:
        batch()
        assert len(refunds) == len(set(refunds)) == count

    AWS.closed, AWS.calls = set(), {}
    batch = _handled(handle, count, consumer)
    return run


def csv_file(rows: int) -> Job:
    lines = (f"p-{n},a-{n},{n}.50,EUR\r\n" for n in range(rows))
    data = "".join(["id,account,amount,currency\r\n", *lines]).encode()

    def run() -> None:
        assert sum(1 for _ in csv_rows(data, columns=["id", "amount"])) == rows

    return run


def read_in_executor(count: int) -> Job:
    """Each read counts for every running handler, so they run again and take turns to read."""
    client = boto3.client("dynamodb")
    client.meta.events.register("before-call", lambda **_: (SimpleNamespace(status_code=200), {}))

    async def charge(*, idempotency_key: str) -> None:
        await asyncio.sleep(0.1)

    async def handle(payment: Json, tx: AsyncTransaction) -> None:
        key = {"id": {"S": payment["account"]}}
        read = partial(client.get_item, TableName=ACCOUNTS.name, Key=key)
        await asyncio.get_running_loop().run_in_executor(None, read)
        await tx.call("charge", charge)
        tx.add(ACCOUNTS[payment["account"]], "balance", payment["cents"])

    AWS.calls = {}
    return _handled(handle, count, Consumer("features", concurrency=100))


def _credit(payment: Json, tx: Transaction) -> None:
    tx.add(ACCOUNTS[payment["account"]], "balance", payment["cents"])


def hooked(count: int) -> Job:
    consumer = Consumer("features")
    consumer.on_outcome(lambda result: result.outcome)
    return _handled(_credit, count, consumer)


def traced(count: int) -> Job:
    from opentelemetry.sdk.trace import TracerProvider

    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("features")
    return _handled(_credit, count, Consumer("features", tracer=tracer))


class Line(BaseModel):
    sku: str
    cents: int


def responded(lines: int) -> Job:
    consumer, invoice = Consumer("features"), [Line(sku=str(n), cents=n) for n in range(lines)]

    @consumer.handler(key="id")
    def handle(payment: Json, tx: Transaction) -> list[Line]:
        _credit(payment, tx)
        return invoice

    def run() -> None:
        assert consumer.respond(producers.payment(0), CONTEXT) == invoice

    return run


# What is measured, what its size counts, and the two sizes.
CASES: dict[str, tuple[Callable[[int], Job], str, int, int]] = {
    "One `tx.add`, for comparison": (partial(producers.routed, types=1), "messages", 10, 1_000),
    "Three nested edits of one item": (nested_edits, "messages", 10, 1_000),
    "100 typed gets": (typed_get, "fields", 5, 100),
    "One query": (query, "rows", 10, 5_000),
    "100 queries and puts in one partition": (partial(query, count=100), "rows", 10, 5_000),
    "`decode`": (producers.decoded, "records", 10, 10_000),
    "`csv_rows` alone": (csv_file, "rows", 100, 100_000),
    "A payload in S3": (lambda size: producers.fetched(1, size * 1024), "KB", 300, 8_192),
    "`process`": (lambda size: producers.direct(1, size * 1024), "KB", 1, 1_024),
    "`respond`": (responded, "models", 1, 5_000),
    "One `tx.add`, with a hook": (hooked, "messages", 10, 1_000),
    "One `tx.add`, with a tracer": (traced, "messages", 10, 1_000),
    "A delayed publish": (delayed, "messages", 10, 1_000),
    "The relay schedules it": (scheduled, "messages", 10, 1_000),
    "A boto3 read in an executor, then a call": (read_in_executor, "messages", 10, 100),
    "A call that is undone": (undone, "messages", 10, 1_000),
}


def measure(bench: Bench, title: str) -> list[Json]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    rows = []
    for size in CASES[title][2:]:
        with context.Pool(1) as pool:
            try:
                rows.append(
                    pool.apply(_case, (title, size, bench.environment(**SETTINGS), bench.log))
                )
            except AssertionError as error:
                raise WrongResult(f"{title} did not do its work; see {bench.log}") from error
    return rows


def _case(title: str, size: int, variables: dict[str, str], log: Path) -> Json:
    runtime.enter(variables, log)
    make, unit, small, _ = CASES[title]
    with patch.object(sdk, "client", lambda _: AWS):
        make(small)()  # so that imports and threads are not counted
        job = make(size)
        before, start = runtime.megabytes("VmRSS"), time.process_time()
        job()
        seconds = time.process_time() - start
    added = runtime.megabytes("VmHWM") - before
    return {"title": title, "size": size, "unit": unit, "cpu_seconds": seconds, "added_mb": added}
