"""A handler that returns while some of its work is still to come."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from onceward import ConditionFailed, Discard
from tests.calls.test_own_tasks import run
from tests.support import count, ids, items, value


class Ledger:
    def __init__(self, tx, go):
        self.tx, self.go = tx, go

    async def credit_later(self):
        await asyncio.to_thread(self.go.wait, 5)
        count({}, self.tx)

    def credit(self):
        self.go.wait(5)
        count({}, self.tx)


@pytest.mark.parametrize("where", ["task", "pool", "warm pool"])
def test_a_debit_does_not_commit_while_its_credit_is_still_to_come(consume, where):
    go, kept = threading.Event(), []

    async def with_a_task(message: dict, tx):
        tx.add(items["a"], "n", -1)
        kept.append(asyncio.create_task(Ledger(tx, go).credit_later()))
        kept[-1].add_done_callback(lambda task: task.exception())

    def with_a_pool(message: dict, tx):
        tx.add(items["a"], "n", -1)
        pool.submit(Ledger(tx, go).credit)

    with ThreadPoolExecutor(1) as pool:
        if where == "warm pool":
            pool.submit(int).result()
        stack = consume(with_a_task if where == "task" else with_a_pool)
        stack.seed(items, {"pk": "a", "n": 5})
        stack.send(*ids("a"))
        (result,) = stack.deliver().results
        go.set()
    assert ("still held tx" in result.reason, value(stack, "a")) == (True, 5)


def test_nor_if_the_credit_comes_just_too_late(consume):
    async def handler(message: dict, tx):
        async def credit():
            await asyncio.sleep(0.02)
            count({}, tx)

        tx.add(items["a"], "n", -1)
        asyncio.create_task(credit()).add_done_callback(lambda task: task.exception())

    stack, _ = run(consume, handler, a=5)
    assert (value(stack, "a"), value(stack)) in [(5, None), (4, 1)]


def test_nor_while_it_waits_for_a_worker_that_an_earlier_run_began(consume):
    jobs, workers = asyncio.Queue(), []

    async def handler(message: dict, tx):
        if workers:
            jobs.put_nowait(tx)
        else:
            workers.append(asyncio.create_task(asyncio.Event().wait()))

    stack = consume(handler, batch_size=1)
    stack.send(*ids("a", "b"))
    assert [stack.deliver().outcomes for _ in "ab"] == [["committed"], ["failed"]]
    workers[0].get_loop().call_soon_threadsafe(workers[0].cancel)


def test_a_slow_task_of_a_rolled_back_savepoint_is_waited_for(consume):
    async def handler(message: dict, tx):
        async def slow():
            await asyncio.to_thread(time.sleep, 1.2)
            count({}, tx)

        async def fail():
            raise KeyError

        with contextlib.suppress(KeyError), tx.savepoint():
            await asyncio.gather(slow(), fail())

    stack, result = run(consume, handler)
    assert (result.outcome, value(stack)) == ("committed", None)


def test_a_task_can_discard_while_others_are_at_work(consume):
    async def handler(message: dict, tx):
        async def discard():
            raise Discard("no")

        await asyncio.gather(tx.get(items["a"]), tx.call("look", lambda **_: 1), discard())

    assert run(consume, handler)[1].outcome == "discarded"


def test_a_librarys_background_task_is_no_fault(consume):
    stop = asyncio.Event()

    async def handler(message: dict, tx):
        kept.append(asyncio.create_task(stop.wait()))
        current.set(tx)
        try:
            tx.add(items["a"], "n", -1, floor=0)
        except ConditionFailed as error:
            cycle = error  # noqa: F841
        count({}, tx)

    kept, current = [], ContextVar("current")
    assert value(run(consume, handler, a=0)[0]) == 1
    kept[0].get_loop().call_soon_threadsafe(stop.set)


def test_a_late_use_does_not_hide_the_handlers_own_error(consume):
    async def handler(message: dict, tx):
        async def fail():
            raise KeyError

        async def go_on():
            while True:
                await asyncio.sleep(0)
                count({}, tx)

        await asyncio.gather(fail(), go_on())

    assert run(consume, handler)[1].error_type == "KeyError"
