"""`async def` handlers, on one event loop that lasts."""

import asyncio
import contextlib
import time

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


def test_a_call_that_hangs_is_cancelled_at_the_deadline_and_remembered(consume):
    async def charge(*, idempotency_key):
        started.set()
        await asyncio.Event().wait()

    async def handler(message: dict, tx):
        if tx.message.receive_count == 1:
            call = asyncio.ensure_future(tx.call("charge", charge))
            await started.wait()
            await asyncio.wait_for(call, 0)

    stack, started = consume(handler, timeout=2), asyncio.Event()
    stack.send(*ids("a"))
    assert stack.drain(dead_letters=1)[0].results[0].error_type == "HandlerTimeout"
    assert "may have been made" in stack.dead_letters()[0].reason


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


def test_overlapping_savepoints_cannot_bring_back_what_was_rolled_back(consume):
    second_is_open, first_is_gone = asyncio.Event(), asyncio.Event()

    async def first(tx):
        with contextlib.suppress(KeyError), tx.savepoint():
            count({}, tx)
            await second_is_open.wait()
            raise KeyError
        first_is_gone.set()

    async def second(tx):
        with contextlib.suppress(KeyError), tx.savepoint():
            second_is_open.set()
            await first_is_gone.wait()
            raise KeyError

    async def handler(message: dict, tx):
        await asyncio.gather(first(tx), second(tx))

    stack = consume(handler)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, value(stack)) == (["committed"], None)
