"""Slow handlers and hanging ones."""

import threading
import time

import pytest
from botocore.exceptions import ConnectTimeoutError

from tests.support import (
    append,
    count,
    delays,
    ids,
    pass_time,
    record,
    remember,
    skip_to_the_alarm,
    value,
)


def hanging(how):
    def handler(message: dict, tx):
        append(message, tx)
        if message["id"] == "h":
            how(tx)

    return handler


def sleeps(tx):
    ring_soon = skip_to_the_alarm()
    ring_soon()
    time.sleep(60)


def swallows_exceptions(tx):
    ring_soon = skip_to_the_alarm()
    while True:
        try:
            ring_soon()
            time.sleep(60)
        except Exception:
            continue


def swallows_the_interrupt(tx):
    ring_soon = skip_to_the_alarm()
    try:
        ring_soon()
        threading.Event().wait(60)
    except BaseException:
        return


@pytest.mark.parametrize("how", [sleeps, swallows_exceptions, swallows_the_interrupt])
def test_a_hang_costs_only_its_own_message(consume, how):
    stack = consume(hanging(how))
    stack.send(*ids(*"ahb"))
    invocation = stack.deliver()
    assert (invocation.error, invocation.outcomes) == (None, ["committed", "failed", "committed"])
    assert invocation.results[1].error_type == "HandlerTimeout"
    assert invocation.results[1].where.endswith(f"in {how.__name__}")
    assert value(stack, "log", "ids") == ["a", "b"]


@pytest.mark.parametrize("fifo", [False, True])
def test_only_hanging_messages_are_dead_lettered(consume, work, fifo):
    stack = consume(hanging(lambda tx: work(1e6)), fifo=fifo)
    stack.send(*ids(*"ahb"))
    assert not any(each.error for each in stack.drain(dead_letters=1))
    assert stack.dead_letters()[0].record["error_type"] == "HandlerTimeout"
    assert value(stack, "log", "ids") == ["a", "b"]


def test_one_that_hung_before_runs_after_its_new_mates(consume, work):
    runs = []

    def handler(message: dict, tx):
        runs.append(message["id"])
        work(1e6 if message["id"] == "h" else 0)

    stack = consume(handler)
    stack.send(*ids("h"))
    stack.deliver()
    stack.send(*ids("a"))
    stack.clock.advance(30)
    stack.deliver()
    assert runs == list("hah")


@pytest.mark.parametrize("fifo", [False, True])
def test_a_backlog_drains_when_a_third_of_a_batch_fits(consume, work, fifo):
    def handler(message: dict, tx):
        work(8)
        count(message, tx)

    stack = consume(handler, fifo=fifo, batch_size=9)
    stack.send(*ids(*range(45)))
    first = stack.drain()[0]
    assert value(stack) == 45
    assert first.outcomes.count("committed") == 3
    # A FIFO group comes back together. Otherwise they come back in the lots that fit.
    assert delays(first) == ([0] * 6 if fifo else [0, 0, 0, 27, 27, 27])
    assert "Batch too large for the timeout" in first.logs[0]["message"]


def test_the_most_received_go_first(consume):
    stack = consume(append)
    records = [record(stack, name, name) for name in "132"]
    stack.invoke("test", {"Records": records})
    assert value(stack, "log", "ids") == list("321")


def test_a_handler_that_needs_nearly_all_the_time_gets_it(consume, work):
    def handler(message: dict, tx):
        work(23)
        count(message, tx)

    stack = consume(handler)
    stack.send(*ids("a", "b"))
    stack.drain()
    assert value(stack) == 2


def test_a_hanging_head_leaves_its_followers_time_on_their_last_receive(consume, work):
    def handler(message: dict, tx):
        work(1e6 if message["id"] == "h" else 2)
        count(message, tx)

    stack = consume(handler, fifo=True)
    stack.send(*ids(*"habcdefgij"))
    stack.drain(dead_letters=1)
    assert value(stack) == 9


def test_one_that_overran_does_not_starve_behind_a_backlog(consume, work):
    def handler(message: dict, tx):
        work(1e6 if (message["id"], tx.message.receive_count) == ("h", 1) else 8)

    stack = consume(handler)
    outcomes = []
    for receive in range(1, 6):
        fresh = [record(stack, f"{receive}.{index}", 1) for index in range(9)]
        outcomes += stack.invoke(
            "test", {"Records": [record(stack, "h", receive), *fresh]}
        ).outcomes[:1]
    assert outcomes[-1] == "committed"


def test_redeliveries_run_when_sqs_cannot_be_reached(consume):
    def stall(request, send):
        pass_time(60)
        raise ConnectTimeoutError(endpoint_url=request.url)

    stack = consume(count)
    stack.inject(stall, times=None, when=lambda request: request.service == "sqs")
    assert stack.invoke("test", {"Records": [record(stack, "a", 2)]}).outcomes == ["committed"]


@pytest.mark.parametrize(("fifo", "last"), [(False, "deferred"), (True, "held")])
def test_what_time_did_not_reach_says_so(consume, work, fifo, last):
    def handler(message: dict, tx):
        work(10)

    stack = consume(handler, fifo=fifo)
    stack.send(*ids(*"abcd"))
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed", "committed", "deferred", last]
    assert "ran out of time" in invocation.results[2].reason
    assert 27_000 < invocation.logs[0]["milliseconds"] < 30_000


@pytest.mark.parametrize(
    ("fifo", "overruns", "suspect", "part"),
    [
        (True, 1, False, 2 / 3),
        (False, 2, False, 2 / 3),
        (False, 1, True, 2 / 3),
        (True, 2, False, 1 / 4),
    ],
)
def test_one_that_overran_leaves_time_for_those_behind_it(
    consume, work, fifo, overruns, suspect, part
):
    def handler(message: dict, tx):
        work(1e6 if message["id"] == "h" else 0)

    stack = consume(handler, fifo=fifo)
    receive = 4 if suspect else 5
    remember(stack, "h", receive - 1, overruns=overruns)
    remember(stack, "a", receive - 1, overruns=overruns, deaths=int(suspect))
    records = [record(stack, name, receive) for name in "ha"]
    assert stack.invoke("test", {"Records": records}).outcomes == ["failed", "committed"]
    assert stack.clock.skipped == pytest.approx(27.5 * part, abs=2)


@pytest.mark.parametrize(("overruns", "names"), [(0, "a"), (1, "ab")])
def test_alone_or_after_overrunning_a_handler_gets_all_the_time(consume, work, overruns, names):
    def handler(message: dict, tx):
        work(25 if message["id"] == "a" else 0)

    stack = consume(handler)
    for name in names:
        remember(stack, name, 1, overruns=overruns)
    invocation = stack.invoke("test", {"Records": [record(stack, name, 2) for name in names]})
    assert set(invocation.outcomes) == {"committed"}
