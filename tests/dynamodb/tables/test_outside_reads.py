"""Reads that bypass tx, by plain boto3."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import boto3
import pytest
from boto3.dynamodb.conditions import Key

from onceward import Table
from onceward.testing import UnguardedRead
from tests.support import ids, items, operations

shop = Table("shop", key="pk", sort_key="sk", queried=True)


def by_resource(customer):
    table = boto3.resource("dynamodb").Table("shop")
    return lambda: table.query(KeyConditionExpression=Key("pk").eq(customer))["Items"]


def by_scan(customer):
    client = boto3.client("dynamodb")
    return lambda: client.scan(TableName="shop")["Items"]


def on_a_thread(customer):
    read = by_resource(customer)

    def threaded():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(read).result()

    return threaded


@pytest.mark.parametrize("reader", [by_resource, by_scan, on_a_thread])
@pytest.mark.parametrize("settings", [{}, {"fifo": True}, {"options": {"concurrency": 5}}])
def test_a_read_that_bypasses_tx_sees_earlier_messages(consume, reader, settings):
    def handler(message: dict, tx):
        runs.append(message["id"])
        if len(read()) < 3:
            tx.put(shop["c", str(message["id"])], {})

    stack, runs = consume(handler, shop, **settings), []
    read = reader("c")
    stack.send(*ids(*range(5)))
    with pytest.warns(UnguardedRead, match="tx.query") as warnings:
        assert stack.deliver().outcomes == ["committed"] * 5
    assert len(stack.items(shop)) == 3
    if "options" not in settings:  # a pool's thread cannot wait for the core, so it runs again
        assert max(map(runs.count, runs)) == (2 if reader is on_a_thread else 1)
    assert {each.filename for each in warnings if each.category is UnguardedRead} == {__file__}


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
def test_a_read_of_another_partition_does_not_split_the_batch(consume):
    def handler(message: dict, tx):
        tx.put(shop["c", str(message["id"])], {"settings": len(read())})

    stack = consume(handler, shop)
    read = by_resource("settings")
    stack.send(*ids(*range(5)))
    assert operations(stack.deliver()).count("TransactWriteItems") == 1


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
def test_handlers_that_share_a_read_through_run_in_executor_lose_no_update(consume):
    flights, have_come = [], asyncio.Barrier(3)

    def read():
        found = client.get_item(TableName="items", Key={"pk": {"S": "total"}})
        return int(found.get("Item", {}).get("n", {"N": 0})["N"])

    async def handler(message: dict, tx):
        if is_first := len(runs) < 3:
            runs.append(message["id"])
            await have_come.wait()
        if not (is_first and flights):
            flights.append(asyncio.get_running_loop().run_in_executor(None, read))
        tx.put(items["total"], {"n": await flights[-1] + 1})

    stack, client, runs = consume(handler), boto3.client("dynamodb"), []
    stack.send(*ids("a", "b", "c"))
    assert stack.deliver().outcomes == ["committed"] * 3
    assert stack.item(items, "total")["n"] == 3


def total_of(client, name):
    found = client.get_item(TableName="items", Key={"pk": {"S": name}})
    return int(found.get("Item", {}).get("n", {"N": 0})["N"])


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
def test_handlers_that_read_through_run_in_executor_still_call_together(consume):
    runs, first_runs, later_calls = [], asyncio.Barrier(4), asyncio.Barrier(3)

    async def handler(message: dict, tx):
        runs.append(name := message["id"])
        is_first = runs.count(name) == 1

        async def charge(idempotency_key):
            if not is_first:  # of the first runs only one may call, as each has had every read
                await asyncio.wait_for(later_calls.wait(), 5)

        if is_first:
            await first_runs.wait()
        n = await asyncio.get_running_loop().run_in_executor(None, total_of, client, name)
        if is_first:
            await first_runs.wait()
        await tx.call("charge", charge)
        tx.put(items[name], {"n": n + 1})

    stack, client = consume(handler), boto3.client("dynamodb")
    stack.send(*ids(*"abcd"))
    assert stack.deliver().outcomes == ["committed"] * 4


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
@pytest.mark.parametrize("first_to_call", ["tx", "boto3"])
def test_callers_take_turns_at_an_item_that_only_one_read_through_tx(consume, first_to_call):
    charged, runs, have_read, is_calling = [], [], asyncio.Barrier(2), asyncio.Event()

    async def charge(n, idempotency_key):
        charged.append(n)
        is_calling.set()
        await asyncio.sleep(0.1)

    async def handler(message: dict, tx):
        runs.append(way := message["id"])
        if way == "tx":
            n = int((await tx.get(items["a"]) or {"n": 0})["n"])
        else:
            n = await asyncio.to_thread(total_of, client, "a")
        if runs.count(way) == 1:
            await have_read.wait()
            if way != first_to_call:
                await is_calling.wait()
        await tx.call("charge", partial(charge, n))
        tx.put(items["a"], {"n": n + 1})

    stack, client = consume(handler), boto3.client("dynamodb")
    stack.send(*ids("tx", "boto3"))
    assert stack.deliver().outcomes == ["committed"] * 2
    assert charged == [0, 1]


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
@pytest.mark.parametrize("with_tx", [True, False])
def test_waiting_for_another_reader_does_not_let_it_spoil_an_earlier_call(consume, with_tx):
    has_charged, is_calling = asyncio.Event(), asyncio.Event()

    async def charge(n, idempotency_key):
        has_charged.set()

    async def slow(idempotency_key):
        is_calling.set()
        await asyncio.sleep(0.2)

    async def handler(message: dict, tx):
        if message["id"] == "payer":
            await tx.call("charge", charge, await tx.get(items["x"]))
            await is_calling.wait()
            await (tx.get(items["y"]) if with_tx else asyncio.to_thread(total_of, client, "y"))
            await tx.call("mail", charge, 0)
        else:
            await has_charged.wait()
            await tx.get(items["y"])
            await tx.call("slow", slow)
            tx.put(items["x"], {"n": 5})

    stack, client = consume(handler), boto3.client("dynamodb")
    stack.send(*ids("payer", "writer"))
    assert stack.deliver().outcomes == ["committed"] * 2


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
@pytest.mark.parametrize("seed", range(3))
def test_callers_that_read_through_run_in_executor_all_finish_and_lose_no_update(consume, seed):
    rng, charged = random.Random(seed), []
    accounts = [rng.choice("abcd") for _ in range(8)]

    async def charge(account, n, idempotency_key):
        await asyncio.sleep(rng.random() / 20)
        charged.append((account, n))

    async def handler(message: dict, tx):
        account = accounts[message["id"]]
        n = await asyncio.get_running_loop().run_in_executor(None, total_of, client, account)
        await tx.call("charge", partial(charge, account, n))
        tx.put(items[account], {"n": n + 1})

    stack, client = consume(handler), boto3.client("dynamodb")
    stack.send(*ids(*range(8)))
    assert stack.deliver().outcomes == ["committed"] * 8
    assert sorted(charged) == [(a, n) for a in "abcd" for n in range(accounts.count(a))]
    assert [total_of(client, a) for a in "abcd"] == [accounts.count(a) for a in "abcd"]


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
def test_a_read_through_run_in_executor_sees_earlier_messages(consume):
    async def handler(message: dict, tx):
        if len(await asyncio.get_running_loop().run_in_executor(None, read)) < 3:
            tx.put(shop["c", str(message["id"])], {})

    stack = consume(handler, shop, options={"concurrency": 5})
    read = by_resource("c")
    stack.send(*ids(*range(5)))
    assert stack.deliver().outcomes == ["committed"] * 5
    assert len(stack.items(shop)) == 3


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
@pytest.mark.parametrize("with_tx", [True, False])
def test_only_one_concurrent_caller_gets_the_last_place(consume, with_tx):
    calls, barrier, met = [], threading.Barrier(3, timeout=5), set()

    def handler(message: dict, tx):
        if tx.query(shop, "c") if with_tx else read():
            return
        if message["id"] not in met:
            met.add(message["id"])
            barrier.wait()
        tx.call("charge", lambda idempotency_key: calls.append(message["id"]))
        tx.put(shop["c", message["id"]], {})

    stack = consume(handler, shop, options={"concurrency": 3})
    read = by_resource("c")
    stack.send(*ids("a", "b", "c"))
    assert stack.deliver().outcomes == ["committed"] * 3
    assert stack.items(shop) == [{"pk": "c", "sk": key} for key in calls] and len(calls) == 1


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
def test_a_read_that_bypasses_tx_gives_way_to_a_commit_whose_reply_was_lost(consume):
    has_read, settled = threading.Event(), threading.Event()

    def handler(message: dict, tx):
        if message["id"] == "writer":
            assert has_read.wait(10)
            tx.put(items["source"], {})
        elif message["id"] == "follower":  # its call waits until the writer is known to be done
            tx.call("tell", lambda idempotency_key: settled.set())
        else:
            found = table.get_item(Key={"pk": "source"})
            has_read.set()
            assert settled.wait(10)
            tx.put(items["copy"], {"found": "Item" in found})

    stack = consume(handler, options={"concurrency": 2}, fifo=True)
    table = boto3.resource("dynamodb").Table("items")
    stack.inject("reply lost", "TransactWriteItems")
    stack.send(*ids("writer", "follower"), group="g")
    stack.send(*ids("reader"), group="h")
    assert stack.deliver().outcomes == ["committed"] * 3
    assert stack.item(items, "copy")["found"] is True
