"""A handler that returns while some of its work is still to come."""

import asyncio
import contextlib
import time

from tests.scenarios.test_savepoints_and_tasks import run
from tests.support import count, ids, items, value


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
