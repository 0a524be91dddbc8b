"""A run's state is its own, and whatever it raises is its own failure."""

import asyncio
import contextlib
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel, field_validator

from onceward import ConditionFailed
from tests.scenarios.stores import store
from tests.support import count, ids, value


@pytest.fixture
def eager_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_a_handlers_threads_can_share_its_transaction(consume, eager_threads):
    def handler(message: dict, tx):
        def work(n):
            store.add(tx, "total", 1)
            if n % 100 == 0:
                store.get(tx, str(n))
                tx.call(f"call {n}", lambda idempotency_key: None)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(500)))

    stack = consume(handler)
    stack.send(*ids("a", "b"))
    stack.drain()
    assert value(stack) == 1000


@pytest.mark.parametrize("order", [1, -1])
def test_a_savepoint_is_refused_beside_a_thread_that_has_no_context(consume, order):
    def in_a_pool(tx):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(count, {}, tx)

    def in_a_savepoint(tx):
        with contextlib.suppress(Exception), tx.savepoint():
            count({}, tx)

    def handler(message: dict, tx):
        for step in (in_a_pool, in_a_savepoint)[::order]:
            step(tx)

    stack = consume(handler)
    stack.send(*ids("a"))
    assert "copy_context().run" in stack.deliver().results[0].reason


class Unprintable(BaseException):
    def __str__(self):
        raise RuntimeError


ERRORS = [
    BaseExceptionGroup("two", [KeyboardInterrupt(), ValueError()]),
    KeyboardInterrupt(),
    GeneratorExit(),
    asyncio.CancelledError(),
    Unprintable(),
]


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("place", ["handler", "validator"])
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_exception_of_any_class_fails_its_message_alone(consume, error, place, concurrency):
    class Job(BaseModel):
        id: str

        @field_validator("id")
        @classmethod
        def _check(cls, name):
            if (name, place) == ("bad", "validator"):
                raise error
            return name

    def handler(job: Job, tx):
        if job.id == "bad":
            raise error
        count({}, tx)

    stack = consume(handler, options={"concurrency": concurrency, "log_content": True})
    stack.send(*ids("a", "bad", "b"))
    assert stack.deliver().outcomes == ["committed", "failed", "committed"]


def test_a_decline_is_freed_as_soon_as_it_is_handled(consume):
    declines = []

    def handler(message: dict, tx):
        try:
            store.add(tx, "missing", -1, floor=0)
        except ConditionFailed as error:
            watched = weakref.ref(error)
        else:
            return
        declines.append(watched())

    stack = consume(handler)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, declines) == (["committed"], [None])
