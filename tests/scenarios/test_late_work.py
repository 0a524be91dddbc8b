"""A handler that returns while some of its work is still to come."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from onceward import ConditionFailed, Discard
from tests.scenarios.stores import store
from tests.scenarios.test_savepoints_and_tasks import run
from tests.support import count, ids, value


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
        store.add(tx, "a", -1)
        kept.append(asyncio.create_task(Ledger(tx, go).credit_later()))
        kept[-1].add_done_callback(lambda task: task.exception())

    def with_a_pool(message: dict, tx):
        store.add(tx, "a", -1)
        pool.submit(Ledger(tx, go).credit)

    with ThreadPoolExecutor(1) as pool:
        if where == "warm pool":
            pool.submit(int).result()
        stack = consume(with_a_task if where == "task" else with_a_pool)
        store.seed(stack, {"pk": "a", "n": 5})
        stack.send(*ids("a"))
        (result,) = stack.deliver().results
        go.set()
    assert ("still held tx" in result.reason, value(stack, "a")) == (True, 5)


def test_a_task_can_discard_while_others_are_at_work(consume):
    async def handler(message: dict, tx):
        async def discard():
            raise Discard("no")

        await asyncio.gather(store.get(tx, "a"), tx.call("look", lambda **_: 1), discard())

    assert run(consume, handler)[1].outcome == "discarded"


def test_a_librarys_background_task_is_no_fault(consume):
    stop = asyncio.Event()

    async def handler(message: dict, tx):
        kept.append(asyncio.create_task(stop.wait()))
        current.set(tx)
        try:
            store.add(tx, "a", -1, floor=0)
        except ConditionFailed as error:
            cycle = error  # noqa: F841
        count({}, tx)

    kept, current = [], ContextVar("current")
    assert value(run(consume, handler, a=0)[0]) == 1
    kept[0].get_loop().call_soon_threadsafe(stop.set)
