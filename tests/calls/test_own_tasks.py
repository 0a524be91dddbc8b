"""A handler's own tasks and threads: right every time, or refused every time."""

import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from onceward import ConditionFailed, Consumer, Discard, NotMade, Queue
from tests.support import count, ids, items, value

OUT = Queue("https://sqs.us-east-1.amazonaws.com/123456789012/out")


def run(consume, handler, *parts, **stock):
    stack = consume(handler, *parts)
    stack.seed(items, *({"pk": name, "n": n} for name, n in stock.items()))
    stack.send(*ids("order"))
    return stack, stack.deliver().results[0]


async def by_gather(*steps):
    await asyncio.gather(*steps)


async def by_group(*steps):
    async with asyncio.TaskGroup() as group:
        for step in steps:
            group.create_task(step)


async def by_wait_for(*steps):
    await asyncio.wait_for(by_gather(*steps), 5)


@pytest.mark.parametrize("together", [by_gather, by_group, by_wait_for])
@pytest.mark.parametrize("late", ["a", "sold out"])
@pytest.mark.parametrize("lingers", [False, True])
def test_a_savepoint_drops_what_its_tasks_stage_then_or_later(consume, together, late, lingers):
    async def handler(message: dict, tx):
        first = asyncio.Event()

        async def reserve(sku):
            if sku == late:
                await first.wait()
                await tx.get(items[sku])
            first.set()
            tx.publish(OUT, sku)
            tx.add(items[sku], "n", -1, floor=0)

        try:
            with tx.savepoint():
                await together(reserve("a"), reserve("sold out"))
        except* ConditionFailed:
            tx.put(items["order"], {"status": "refused"})
        if lingers:
            await tx.call("apology", lambda idempotency_key: None)

    stack, result = run(consume, handler, OUT, **{"a": 5, "sold out": 0})
    stack.drain()
    assert (result.outcome, value(stack, "order", "status")) == ("committed", "refused")
    assert (value(stack, "a"), stack.published()) == (5, [])


@pytest.mark.parametrize("order", [1, -1])
def test_with_no_savepoint_a_caught_decline_is_refused_in_either_order(consume, order):
    async def handler(message: dict, tx):
        async def reserve(sku):
            tx.add(items[sku], "n", -1, floor=0)

        await asyncio.gather(tx.get(items["a"]), tx.get(items["b"]))
        with contextlib.suppress(ConditionFailed):
            await asyncio.gather(*map(reserve, "ab"[::order]))

    assert "unclear" in run(consume, handler, a=5, b=0)[1].reason


def test_but_tasks_begun_after_the_catch_may_stage(consume):
    async def handler(message: dict, tx):
        async def note():
            count({}, tx)

        try:
            tx.add(items["b"], "n", -1, floor=0)
        except ConditionFailed:
            await asyncio.gather(note(), note())

    assert value(run(consume, handler, b=0)[0]) == 2


def overlapping(inside, beside):
    """One task stages in a savepoint and rolls it back. Meanwhile, another acts."""

    async def handler(message: dict, tx):
        staged, acted = asyncio.Event(), asyncio.Event()

        async def one():
            with contextlib.suppress(KeyError), tx.savepoint():
                inside(tx)
                staged.set()
                await acted.wait()
                raise KeyError

        async def other():
            await staged.wait()
            with contextlib.suppress(ConditionFailed), tx.savepoint():
                await beside(tx)
            acted.set()

        await asyncio.gather(one(), other())
        tx.publish(OUT, "last")

    return handler


def test_a_rollback_keeps_what_other_tasks_staged_meanwhile(consume):
    def inside(tx):
        tx.add(items["total"], "n", 10)
        tx.publish(OUT, "dropped")

    async def beside(tx):
        tx.add(items["total"], "n", -1, floor=0)
        tx.publish(OUT, "kept")

    stack, _ = run(consume, overlapping(inside, beside), OUT, total=5)
    stack.drain()
    assert (value(stack), [each.body for each in stack.published()]) == (4, ["kept", "last"])
    assert len({each.id for each in stack.published()}) == 2


async def spends_it(tx):
    tx.add(items["total"], "n", -12, floor=0)


async def copies_it(tx):
    tx.put(items["copy"], {"n": (await tx.get(items["total"]))["n"]})


async def is_declined(tx):
    await tx.get(items["total"])
    raise ConditionFailed("", items["total"], None)


@pytest.mark.parametrize("beside", [spends_it, copies_it, is_declined])
def test_nothing_commits_that_relied_on_what_was_rolled_back(consume, beside):
    handler = overlapping(lambda tx: tx.add(items["total"], "n", 10), beside)
    stack, result = run(consume, handler, OUT, total=5)
    assert ("had relied on" in result.reason, len(stack.items(items))) == (True, 1)


def test_a_thread_that_carries_the_context_is_covered(consume):
    def handler(message: dict, tx):
        with ThreadPoolExecutor() as pool, contextlib.suppress(ConditionFailed), tx.savepoint():
            jobs = [pool.submit(copy_context().run, tx.add, items[n], "n", -1, 0) for n in "ab"]
            for job in jobs:
                job.result()
        count({}, tx)

    stack, _ = run(consume, handler, a=5, b=0)
    assert (value(stack, "a"), value(stack)) == (5, 1)


@pytest.mark.parametrize(("failures", "outcome"), [(1, "failed"), (0, "committed")])
def test_a_retrying_decorator_cannot_stage_effects_twice_through_a_pool(consume, failures, outcome):
    errors = [ConnectionError()] * failures

    def handler(message: dict, tx):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(count, [{}, {}], [tx, tx]))
        if errors:
            raise errors.pop()

    @functools.wraps(handler)
    def retrying(message, tx):
        try:
            handler(message, tx)
        except ConnectionError:
            handler(message, tx)

    stack, result = run(consume, retrying)
    stack.drain()
    assert (result.outcome, value(stack)) == (outcome, 2)


def test_a_decorated_handler_may_call_itself_in_its_tasks(consume):
    async def handler(message: dict, tx):
        count({}, tx)
        await asyncio.gather(*(traced(part, tx) for part in message.get("parts", ())))

    @functools.wraps(handler)
    async def traced(message, tx):
        await handler(message, tx)

    stack = consume(traced)
    stack.send({"id": "a", "parts": [{}, {"parts": [{}]}]})
    assert (stack.deliver().outcomes, value(stack)) == (["committed"], 4)


@pytest.fixture
def trip(onceward):
    """The hotel is booked, and its reply comes only after the handler has stopped waiting."""

    def start(how, *, undo=True):
        consumer, booked, events = Consumer("test"), set(), []

        async def hotel(*, idempotency_key):
            booked.add(idempotency_key)
            events[-1][0].set()
            await events[-1][1].wait()
            return idempotency_key

        async def flight(*, idempotency_key):
            await events[-1][0].wait()
            raise NotMade

        consumer.undo("hotel" if undo else "other")(lambda key, idempotency_key: booked.remove(key))

        @consumer.handler(key="id")
        async def book(message: dict, tx):
            events.append((asyncio.Event(), asyncio.Event()))
            if booked:
                events[-1][0].set()
            try:
                await how(tx, lambda: (tx.call("hotel", hotel), tx.call("flight", flight)))
            except* NotMade:
                tx.put(items["trip"], {"status": "refused"})
            events[-1][1].set()

        stack = onceward(consumer, items)
        stack.send(*ids("trip"))
        return stack, booked

    return start


async def cancelled(tx, calls):
    await by_group(*calls())


async def rolled_back(tx, calls):
    with tx.savepoint():
        await by_gather(*calls())


@pytest.mark.parametrize("how", [cancelled, rolled_back])
def test_a_call_that_nobody_waits_for_runs_to_its_end_and_is_undone(trip, how):
    stack, booked = trip(how)
    assert (stack.deliver().outcomes, booked) == (["committed"], set())
    assert value(stack, "trip", "status") == "refused"


@pytest.mark.parametrize("how", [cancelled, rolled_back])
def test_or_else_it_is_reported(trip, how):
    stack, booked = trip(how, undo=False)
    reason = stack.deliver().results[0].reason
    assert "tx.call('hotel') was made, but its savepoint was rolled back, or its `await`" in reason
    assert (len(booked), stack.items(items), "`undone`" in reason) == (1, [], False)


def test_a_task_of_a_rolled_back_savepoint_starts_no_call(consume, provider):
    async def handler(message: dict, tx):
        async def later():
            await tx.call("charge", provider.charge, 5)

        async with asyncio.TaskGroup() as group:
            with contextlib.suppress(KeyError), tx.savepoint():
                group.create_task(later())
                raise KeyError

    assert (run(consume, handler)[1].outcome, provider.requests) == ("committed", 0)


def test_a_second_try_after_a_timeout_waits_for_the_first(consume):
    started, reply, requests = asyncio.Event(), asyncio.Event(), []

    async def charge(*, idempotency_key):
        requests.append(idempotency_key)
        started.set()
        await reply.wait()
        return 7

    async def handler(message: dict, tx):
        first = asyncio.create_task(tx.call("charge", charge))
        await started.wait()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(first, 0)
        asyncio.get_running_loop().call_soon(reply.set)
        count({"n": await tx.call("charge", charge)}, tx)

    assert (value(run(consume, handler)[0]), len(requests)) == (7, 1)


def test_a_discard_undoes_the_calls_that_have_an_undo(onceward, provider):
    consumer = Consumer("test")
    consumer.undo("charge")(provider.refund)

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        tx.call("charge", provider.charge, 5)
        tx.call("fee", provider.charge, 1)
        raise Discard("fraud")

    stack = onceward(consumer)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, provider.kept) == (["discarded"], [1])


def test_one_undo_can_cover_the_calls_of_many_lines(onceward, provider):
    consumer = Consumer("test")
    consumer.undo("*")(lambda result, idempotency_key: None)
    consumer.undo("line *")(provider.refund)

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        with contextlib.suppress(KeyError), tx.savepoint():
            for name, cents in {"line 1": 1, "line 2": 2, "fee": 3}.items():
                tx.call(name, provider.charge, cents)
            raise KeyError

    stack = onceward(consumer)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, provider.kept) == (["committed"], [3])


def test_a_calls_function_cannot_take_a_number_from_the_unnamed_ids(consume):
    def handler(message: dict, tx):
        tx.call("pay", lambda idempotency_key: str(tx.uuid()))

    assert "inside the function" in run(consume, handler)[1].reason


async def in_a_task(tx, *name):
    async def ask():
        return tx.uuid(*name)

    await asyncio.gather(ask())


async def in_a_thread(tx, *name):
    await asyncio.to_thread(tx.uuid, *name)


@pytest.mark.parametrize("ask", [in_a_task, in_a_thread])
@pytest.mark.parametrize(("name", "outcome"), [((), "failed"), (("parcel",), "committed")])
def test_only_the_handlers_own_task_may_ask_for_an_unnamed_id(consume, ask, name, outcome):
    async def handler(message: dict, tx):
        with tx.savepoint():
            tx.uuid()
        await ask(tx, *name)
        tx.uuid()

    result = run(consume, handler)[1]
    assert result.outcome == outcome
    assert name or "give each a name" in result.reason
