"""`async def` handlers, on one event loop that lasts."""

import asyncio
import contextlib
import threading
import time

import pytest

from onceward import Consumer, Pause
from onceward._concurrency import event_loop
from tests.support import count, ids, items, value


def test_async_handlers_overlap_by_default_on_a_loop_that_lasts(consume):
    loops, barrier = set(), asyncio.Barrier(5)

    async def charge(cents, *, idempotency_key):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(barrier.wait(), 5)
        return cents

    async def handler(message: dict, tx):
        assert await tx.get(items[str(message["id"])]) is None
        both = tx.call("charge", charge, 2), tx.call("plain", lambda idempotency_key: 1)
        tx.add(items["total"], "n", sum(await asyncio.gather(*both)), create=True)

    stack = consume(handler, batch_size=5)
    stack.send(*ids(*range(10)))
    assert (len(stack.drain()), value(stack), len(loops)) == (2, 30, 1)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_forgotten_await_fails_the_message(consume):
    async def handler(message: dict, tx):
        tx.call("charge", lambda idempotency_key: None)
        count(message, tx)

    stack = consume(handler)
    stack.send(*ids("a"))
    assert "without awaiting tx.call('charge')" in stack.deliver().results[0].reason


@pytest.mark.parametrize("blocks", [False, True])
def test_an_async_handler_that_hangs_goes_alone(consume, blocks):
    wake = threading.Event()

    async def handler(message: dict, tx):
        if message["id"] == "hang":
            wake.wait(10) if blocks else await asyncio.Event().wait()
        await asyncio.sleep(0.01)
        count(message, tx)

    stack, loop = consume(handler, timeout=2), event_loop._current()
    stack.send(*ids("a", "hang", "b"))
    invocation = stack.deliver()
    wake.set()
    assert invocation.outcomes == ["committed", "failed", "committed"]
    assert invocation.results[1].where.endswith("in handler")
    assert loop.responsive.wait(5) and event_loop._current() is loop


def test_a_call_that_hangs_is_cancelled_at_the_deadline_and_remembered(consume):
    async def charge(*, idempotency_key):
        started.set()
        await asyncio.Event().wait()

    async def handler(message: dict, tx):
        if tx.message.receive_count == 1:
            call = asyncio.ensure_future(tx.call("charge", charge))
            await started.wait()
            await asyncio.wait_for(call, 0.01)

    stack, started = consume(handler, timeout=2), asyncio.Event()
    stack.send(*ids("a"))
    assert stack.drain(dead_letters=1)[0].results[0].error_type == "HandlerTimeout"
    assert "may have been made" in stack.dead_letters()[0].reason


def test_plain_handlers_beside_async_ones_still_run_one_at_a_time(onceward):
    consumer, running, most = Consumer("test"), [], []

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
    consumer, started, refunds = Consumer("test"), threading.Event(), []
    consumer.undo("charge")(lambda result, idempotency_key: refunds.append(result))

    def charge(*, idempotency_key):
        started.set()
        time.sleep(0.05)
        return "charge"

    @consumer.handler(key="id")
    async def handler(message: dict, tx):
        call = asyncio.ensure_future(tx.call("charge", charge))
        await asyncio.to_thread(started.wait, 5)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(call, 0.001)

    stack = onceward(consumer)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, refunds) == (["committed"], ["charge"])


def test_calls_that_a_failing_handler_leaves_behind_end_with_its_run(consume):
    async def fail():
        raise ValueError

    async def handler(message: dict, tx):
        if message["id"] == "bad":
            await asyncio.gather(*(tx.call(name, dict) for name in "abc"), fail())
        await asyncio.sleep(0.05)

    stack = consume(handler)
    stack.send(*ids("bad", "good"))
    assert stack.deliver().outcomes == ["failed", "committed"]


def test_a_fan_out_uses_a_bounded_number_of_threads(consume, monkeypatch):
    monkeypatch.setattr(event_loop.in_thread, "__defaults__", (event_loop.Slots(2),))
    running, most = [], []

    def mail(*, idempotency_key):
        running.append(1)
        time.sleep(0.02)
        most.append(len(running))
        running.pop()

    async def handler(message: dict, tx):
        await asyncio.gather(*(tx.call(name, mail) for name in "abc"))

    stack = consume(handler)
    stack.send(*ids("x", "y"))
    stack.drain()
    assert (len(most), max(most) <= 2) == (6, True)


def test_a_call_under_way_when_its_handler_pauses_is_finished_and_not_repeated(consume):
    calls, started = [], asyncio.Event()

    async def charge(*, idempotency_key):
        calls.append(idempotency_key)
        started.set()
        await asyncio.sleep(0.05)

    async def limited():
        if not calls:
            await started.wait()
            raise Pause(after=0)

    async def handler(message: dict, tx):
        await asyncio.gather(tx.call("charge", charge), limited())

    stack = consume(handler)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, len(calls)) == (["committed"], 1)


def test_a_task_that_is_left_running_with_tx_fails_the_message(consume):
    async def later(tx):
        await asyncio.sleep(0.2)
        count({}, tx)

    async def handler(message: dict, tx):
        left.append(asyncio.create_task(later(tx) if message["id"] == "tx" else asyncio.sleep(0.2)))

    stack, left = consume(handler), []
    stack.send(*ids("tx", "other"))
    assert stack.deliver().outcomes == ["failed", "committed"]


def test_overlapping_savepoints_cannot_bring_back_what_was_rolled_back(consume):
    async def leg(tx, stages, seconds):
        with contextlib.suppress(KeyError), tx.savepoint():
            if stages:
                count({}, tx)
            await asyncio.sleep(seconds)
            raise KeyError

    async def handler(message: dict, tx):
        await asyncio.gather(leg(tx, True, 0), leg(tx, False, 0.01))

    stack = consume(handler)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, value(stack)) == (["committed"], None)
