"""`async def` handlers, on one event loop that lasts."""

import asyncio
import contextlib
import functools
import threading
import time

import pytest

from onceward import Pause
from tests.scenarios.stores import store
from tests.support import count, ids, items, value, wait_until_free


def test_a_forgotten_await_fails_the_message(consume):
    async def handler(message: dict, tx):
        forgotten.append(tx.call("charge", lambda idempotency_key: None))
        count(message, tx)

    stack, forgotten = consume(handler), []
    stack.send(*ids("a"))
    assert "without awaiting tx.call('charge')" in stack.deliver().results[0].reason
    assert forgotten[0].__qualname__ == "tx.call('charge')"  # for Python's own warning
    forgotten[0].close()  # or that warning would come in whichever test next collects garbage


@pytest.mark.parametrize("blocks", [False, True])
def test_an_async_handler_that_hangs_goes_alone(consume, blocks):
    hanging, wake, loops = threading.Event(), threading.Event(), []

    async def handler(message: dict, tx):
        loops.append(asyncio.get_running_loop())
        if message["id"] == "hang":
            hanging.set()
            wake.wait(10) if blocks else await asyncio.Event().wait()
        await asyncio.to_thread(hanging.wait, 5)
        count(message, tx)

    stack = consume(handler, timeout=2)
    stack.send(*ids("a", "hang", "b"))
    invocation = stack.deliver()
    wake.set()
    assert invocation.outcomes == ["committed", "failed", "committed"]
    assert invocation.results[1].where.endswith("in handler")

    wait_until_free(loops[0])
    stack.send(*ids("c"))
    assert (stack.deliver().outcomes, loops[-1]) == (["committed"], loops[0])


def test_plain_handlers_beside_async_ones_still_run_one_at_a_time(onceward):
    consumer, running, most = store.consumer("test"), [], []

    @consumer.handler(key="id", type="async")
    async def one(message: dict, tx):
        count(message, tx)

    @consumer.handler(key="id", type="plain")
    def other(message: dict, tx):
        running.append(1)
        time.sleep(0.005)
        most.append(len(running))
        running.pop()

    stack = onceward(consumer, items)
    stack.send(*({"id": n, "type": kind} for n in range(4) for kind in ("plain", "async")))
    stack.drain()
    assert (value(stack), most) == (4, [1] * 4)


def test_a_call_that_completes_after_the_handler_gave_up_on_it_is_undone(onceward):
    consumer, refunds = store.consumer("test"), []
    started, gave_up = threading.Event(), threading.Event()
    consumer.undo("charge")(lambda result, idempotency_key: refunds.append(result))

    def charge(*, idempotency_key):
        started.set()
        gave_up.wait(5)
        return "charge"

    @consumer.handler(key="id")
    async def handler(message: dict, tx):
        call = asyncio.ensure_future(tx.call("charge", charge))
        await asyncio.to_thread(started.wait, 5)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(call, 0)
        gave_up.set()

    stack = onceward(consumer)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, refunds) == (["committed"], ["charge"])


def test_calls_that_a_failing_handler_leaves_behind_end_with_its_run(consume):
    async def fail():
        raise ValueError

    async def handler(message: dict, tx):
        if message["id"] == "bad":
            try:
                await asyncio.gather(*(tx.call(name, dict) for name in "abc"), fail())
            finally:
                failed.set()
        await failed.wait()

    stack, failed = consume(handler), asyncio.Event()
    stack.send(*ids("bad", "good"))
    assert stack.deliver().outcomes == ["failed", "committed"]


def test_a_call_under_way_when_its_handler_pauses_is_finished_and_not_repeated(consume):
    calls, started, paused = [], asyncio.Event(), asyncio.Event()

    async def charge(*, idempotency_key):
        calls.append(idempotency_key)
        started.set()
        await paused.wait()

    async def limited():
        if not calls:
            await started.wait()
            raise Pause(after=0)

    async def handler(message: dict, tx):
        try:
            await asyncio.gather(tx.call("charge", charge), limited())
        finally:
            paused.set()

    stack = consume(handler)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, len(calls)) == (["committed"], 1)


def test_a_task_that_is_left_running_with_tx_fails_the_message(consume):
    async def later(tx):
        await go.wait()
        count({}, tx)

    async def handler(message: dict, tx):
        left.append(asyncio.create_task(later(tx) if message["id"] == "tx" else go.wait()))

    stack, left, go = consume(handler), [], asyncio.Event()
    stack.send(*ids("tx", "other"))
    assert stack.deliver().outcomes == ["failed", "committed"]
    for task in left:
        task.get_loop().call_soon_threadsafe(task.cancel)


@pytest.mark.parametrize("stages_at_once", [True, False])
def test_a_retrying_decorator_cannot_stage_effects_twice_through_tasks(consume, stages_at_once):
    errors, retried = [ConnectionError()], asyncio.Event()

    async def credit(tx):
        if not stages_at_once:
            await retried.wait()
        count({}, tx)

    async def look_up():
        if errors:
            raise errors.pop()
        retried.set()

    async def handler(message: dict, tx):
        await asyncio.gather(credit(tx), look_up())

    @functools.wraps(handler)
    async def retrying(message, tx):
        try:
            await handler(message, tx)
        except ConnectionError:
            await handler(message, tx)

    stack = consume(retrying)
    stack.send(*ids("a"))
    first, _ = stack.drain()
    assert ("called the handler again" in first.results[0].reason, value(stack)) == (True, 1)


def test_an_ordinary_decorator_may_start_tasks_as_its_handler_does(consume):
    async def credit(tx):
        count({}, tx)

    async def handler(message: dict, tx):
        for _ in range(2):
            await asyncio.gather(credit(tx), credit(tx))

    @functools.wraps(handler)
    async def traced(message, tx):
        await asyncio.gather(handler(message, tx), credit(tx))

    stack = consume(traced)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, value(stack)) == (["committed"], 5)


@pytest.mark.thorough
def test_async_handlers_read_together_and_each_commits(consume):
    async def handler(message: dict, tx):
        price = await store.get(tx, "price")
        readers.add(message["id"])
        if len(readers) == 4:
            all_have_read.set()
        await asyncio.wait_for(all_have_read.wait(), 10)
        store.put(tx, message["id"], {"paid": int(price["n"])})

    stack, readers, all_have_read = consume(handler), set(), asyncio.Event()
    store.seed(stack, {"pk": "price", "n": 5})
    stack.send(*ids(*"abcd"))
    assert stack.deliver().outcomes == ["committed"] * 4
    assert [value(stack, name, "paid") for name in "abcd"] == [5] * 4
