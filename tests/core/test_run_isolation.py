"""A run's state is its own, and whatever it raises is its own failure."""

import asyncio
import contextlib
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from pydantic import BaseModel, field_validator

from onceward import Discard, Retry
from tests.support import count, delays, ids, items, outside, value

current = ContextVar("current", default="unset")


def test_what_one_run_changes_does_not_reach_the_next(consume):
    seen = []

    def handler(message: dict, tx):
        raw = tx.message.raw
        seen.append(
            (
                tx.message.attributes.pop("tenant", None),
                len(raw.pop("messageAttributes", ())),
                raw["attributes"].pop("ApproximateReceiveCount", None),
                message.pop("id", None),
                current.get(),
            )
        )
        current.set("set")
        tx.put(items["copy"], {"n": tx.get(items["total"])["n"]})

    stack = consume(handler)
    stack.seed(items, {"pk": "total", "n": 1})
    outside(stack, lambda: stack.seed(items, {"pk": "total", "n": 2}))
    stack.send(*ids("a"), attributes={"tenant": "acme"})
    stack.drain()
    assert seen == [("acme", 1, "1", "a", "unset")] * 2


@pytest.fixture
def eager_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_a_handlers_threads_can_share_its_transaction(consume, eager_threads):
    def handler(message: dict, tx):
        def work(n):
            tx.add(items["total"], "n", 1, create=True)
            if n % 100 == 0:
                tx.get(items[str(n)])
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


@pytest.mark.parametrize("then", [None, Discard("no")])
@pytest.mark.parametrize(
    "misuse",
    [
        lambda tx: tx.put("not an item", {}),
        lambda tx: tx.check(items["a"], "not a condition"),
        lambda tx: tx.publish("not a destination", {}),
        lambda tx: [tx.call("mail", lambda idempotency_key: None) for _ in "12"],
    ],
)
def test_a_usage_error_fails_the_message_even_if_it_is_caught(consume, misuse, then):
    def handler(message: dict, tx):
        count(message, tx)
        with contextlib.suppress(Exception):
            misuse(tx)
        if then:
            raise then

    stack = consume(handler)
    stack.send(*ids("a"))
    (result,) = stack.deliver().results
    assert (result.outcome, result.error_type, value(stack)) == ("failed", "UsageError", None)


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


def test_a_retry_inside_an_exception_group_is_a_retry(consume):
    def handler(message: dict, tx):
        raise ExceptionGroup("from a TaskGroup", [Retry(after=7)])

    stack = consume(handler)
    stack.send(*ids("a"))
    assert delays(stack.deliver()) == [7]


@pytest.mark.parametrize(("stages_first", "outcome"), [(True, "failed"), (False, "committed")])
def test_a_retrying_decorator_cannot_stage_effects_twice(consume, stages_first, outcome):
    errors = [ConnectionError()]

    def handler(message: dict, tx):
        tx.get(items["other"])
        if stages_first or not errors:
            count(message, tx)
        if errors:
            raise errors.pop()

    @functools.wraps(handler)
    def retrying(message, tx):
        try:
            handler(message, tx)
        except ConnectionError:
            handler(message, tx)

    stack = consume(retrying)
    stack.send(*ids("a"))
    assert stack.drain()[0].outcomes == [outcome]
    assert value(stack) == 1
