"""Our locks and threads never wait for a handler's, and only one thread runs the core."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import boto3
import pytest

from onceward import NotMade
from onceward._concurrency import event_loop
from onceward._stores.dynamodb.batching.committer import Committer
from tests.support import count, ids, items, value, wait_until_free


async def api(*, idempotency_key):
    await asyncio.sleep(0)


def test_a_semaphore_around_calls(consume):
    limit = asyncio.Semaphore(2)

    async def handler(message: dict, tx):
        await tx.get(items["shop"])
        for name in ("charge", "ship"):
            async with limit:
                await tx.call(name, api)

    stack = consume(handler, timeout=10)
    stack.send(*ids(*range(6)))
    assert stack.deliver().outcomes == ["committed"] * 6


def test_a_lock_around_calls_on_threads(consume):
    lock, together = threading.Lock(), threading.Barrier(3, timeout=5)

    def handler(message: dict, tx):
        tx.get(items["shop"])
        if not together.broken:
            together.wait()
        for name in ("charge", "ship"):
            with lock:
                tx.call(name, lambda idempotency_key: together.abort())
            time.sleep(0.01)  # lets another take the lock

    stack = consume(handler, options={"concurrency": 3}, timeout=10)
    stack.send(*ids(*range(3)))
    assert stack.deliver().outcomes == ["committed"] * 3


def test_a_fan_out_that_is_wider_than_our_threads(consume, monkeypatch):
    monkeypatch.setattr(event_loop, "OUR_THREADS", event_loop.Slots(2))
    everyone = asyncio.Barrier(5)

    async def meet(*, idempotency_key):
        await everyone.wait()

    async def handler(message: dict, tx):
        await tx.get(items["campaign"])
        await asyncio.gather(*(tx.call(f"mail {n}", meet) for n in range(5)))
        await tx.call("report", api)

    stack = consume(handler, timeout=10)
    stack.send(*ids(*range(3)))
    assert stack.deliver().outcomes == ["committed"] * 3


def test_a_paced_fan_out_stores_its_results_and_goes_on_from_them(consume, monkeypatch):
    monkeypatch.setattr(event_loop, "OUR_THREADS", event_loop.Slots(4))
    made = Counter()

    async def pay(number, *, idempotency_key):
        made[number] += 1

    async def handler(message: dict, tx):
        await asyncio.gather(*(tx.call(f"pay {n}", pay, n) for n in range(20)))

    stack = consume(handler, options={"calls_per_second": 8}, timeout=2, max_receives=10)
    stack.send(*ids("a"))
    assert stack.drain()[0].outcomes == ["deferred"]
    assert (len(made), made.total() < 23) == (20, True)  # the deadline can cut one off


@pytest.mark.slow
def test_a_run_that_has_ended_is_not_waited_for(consume):
    never, gave_up = threading.Event(), []

    def handler(message: dict, tx):
        try:
            tx.delete("not an item")
        finally:
            gave_up.append(never.wait(20))

    stack = consume(handler, options={"concurrency": 2})
    stack.send(*ids("a"))
    assert stack.deliver().results[0].error_type == "UsageError"
    assert not gave_up
    never.set()


def test_a_restart_lets_a_siblings_call_finish(consume):
    shipping, declined, requests = asyncio.Event(), asyncio.Event(), []

    async def ship(*, idempotency_key):
        requests.append(idempotency_key)
        shipping.set()
        await declined.wait()

    async def handler(message: dict, tx):
        async def sold_out():
            await shipping.wait()
            try:
                with tx.savepoint():
                    tx.add(items["stock"], "n", -1, floor=0)
                await tx.get(items["stock"])  # the run starts again here, to raise at the add
            finally:
                declined.set()

        await asyncio.gather(tx.call("ship", ship), sold_out(), return_exceptions=True)

    stack = consume(handler)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, len(requests)) == (["committed"], 1)


def test_a_new_call_and_a_second_try_can_get_their_permits_together(consume):
    tried = set()

    async def flaky(*, idempotency_key):
        if idempotency_key not in tried:
            tried.add(idempotency_key)
            raise NotMade

    async def handler(message: dict, tx):
        with contextlib.suppress(NotMade):
            await tx.call("flaky", flaky)
        await asyncio.gather(tx.call("new", api), tx.call("flaky", flaky))

    stack = consume(handler)
    stack.send(*ids(*range(10)))
    assert stack.deliver().outcomes == ["committed"] * 10


def test_a_call_that_a_blocked_loop_holds_up_is_made_on_the_spare_one(consume):
    calling, wake, keys = asyncio.Event(), threading.Event(), []

    async def charge(*, idempotency_key):
        keys.append(idempotency_key)
        calling.set()
        await asyncio.sleep(0.01)

    async def handler(message: dict, tx):
        if message["id"] == "caller":
            await tx.call("charge", charge)
        else:
            loops.append(asyncio.get_running_loop())
            await calling.wait()
            wake.wait(10)

    stack, loops = consume(handler, timeout=3), []
    stack.send(*ids("blocker", "caller"))
    outcomes = stack.deliver().outcomes
    wake.set()
    wait_until_free(loops[0])
    assert (outcomes[1], len(set(keys))) == ("committed", 1)


@pytest.fixture
def core_threads(monkeypatch):
    seen, send = set(), Committer.send

    def noting(*args, **kwargs):
        seen.add(threading.current_thread())
        return send(*args, **kwargs)

    monkeypatch.setattr(Committer, "send", noting)
    return seen


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ThreadPool])
def test_a_handlers_threads_read_and_call_without_running_the_core(consume, core_threads, kind):
    def handler(message: dict, tx):
        def work(name):
            tx.get(items[name])
            count({"n": tx.call(name, lambda idempotency_key: 1)}, tx)

        with kind(2) as pool:
            list(pool.map(work, "ab"))

    stack = consume(handler)
    stack.send(*ids(*range(3)))
    assert (stack.deliver().outcomes, value(stack)) == (["committed"] * 3, 6)
    assert core_threads == {threading.current_thread()}


@pytest.mark.filterwarnings("ignore::onceward.testing.UnguardedRead")
def test_nor_does_a_thread_that_reads_with_boto3(consume, core_threads):
    runs = Counter()

    def read():
        found = client.get_item(TableName="items", Key={"pk": {"S": "total"}})
        return int(found["Item"]["n"]["N"])

    def handler(message: dict, tx):
        runs[message["id"]] += 1
        tx.put(items["total"], {"n": pool.submit(read).result() + 1})

    stack, client = consume(handler), boto3.client("dynamodb")
    stack.seed(items, {"pk": "total", "n": 0})
    stack.send(*ids(*range(8)))
    with ThreadPoolExecutor(1) as pool:
        assert (stack.deliver().outcomes, value(stack)) == (["committed"] * 8, 8)
    assert (core_threads, max(runs.values())) == ({threading.current_thread()}, 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_a_handler_that_is_out_of_time_can_clean_up(consume, is_async):
    cleaned = threading.Event()

    def plain(message: dict, tx):
        try:
            threading.Event().wait()
        finally:
            time.sleep(0.15)
            cleaned.set()

    async def awaiting(message: dict, tx):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.15)
            cleaned.set()

    stack = consume(awaiting if is_async else plain, timeout=3)
    stack.send(*ids("a"))
    assert stack.deliver().results[0].error_type == "HandlerTimeout"
    assert cleaned.wait(5)


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_the_followers_of_a_head_that_hangs_go_on_when_it_is_given_up(consume, is_async):
    def plain(message: dict, tx):
        if message["id"] == "head":
            threading.Event().wait()

    async def awaiting(message: dict, tx):
        if message["id"] == "head":
            await asyncio.Event().wait()

    stack = consume(awaiting if is_async else plain, fifo=True, timeout=2)
    stack.send(*ids("head", "next"), group="g")
    followers = [each.outcomes[1:] for each in stack.drain(dead_letters=1)]
    assert followers == [["held"]] * 3 + [["committed"], []]
