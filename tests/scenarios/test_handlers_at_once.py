"""Several handlers in flight, under the same rules."""

import threading

import pytest
from aws_lambda_powertools import Logger

from onceward.errors import Interrupt
from onceward.local.faults import Killed
from tests.scenarios.stores import store
from tests.support import (
    count,
    ids,
    pass_time,
    value,
)

MANY = {"concurrency": 10}


class Remote:
    """Notes each call. With `together`, no call returns until that many are under way."""

    def __init__(self, together=1):
        self.calls, self._barrier = [], threading.Barrier(together, timeout=5)

    def __call__(self, name, *, idempotency_key):
        self.calls.append(name)
        self._barrier.wait()


def test_no_more_than_the_limit_run_at_once(consume):
    barrier, running, met, most = threading.Barrier(3, timeout=5), set(), set(), []

    def handler(message: dict, tx):
        running.add(message["id"])
        if message["id"] not in met:  # a conflict makes it run again, maybe alone
            met.add(message["id"])
            barrier.wait()
        most.append(len(running))
        running.discard(message["id"])
        count(message, tx)

    stack = consume(handler, options={"concurrency": 3})
    stack.send(*ids(*range(9)))
    stack.drain()
    assert (value(stack), max(most)) == (9, 3)


def test_by_default_plain_handlers_run_on_the_calling_thread(consume):
    def handler(message: dict, tx):
        tx.call("where", lambda idempotency_key: threads.add(threading.current_thread()))

    stack, threads = consume(handler), set()
    stack.send(*ids("a", "b"))
    stack.drain()
    assert threads == {threading.current_thread()}


@pytest.mark.thorough
def test_fifo_groups_overlap_and_each_keeps_its_calls_in_order(consume):
    remote = Remote(together=2)

    def handler(message: dict, tx):
        tx.call("ship", remote, message["id"])

    stack = consume(handler, options=MANY, fifo=True)
    for group in "ab":
        stack.send(*ids(*(f"{group}{n}" for n in range(4))), group=group)
    assert stack.deliver().outcomes == ["committed"] * 8
    for group in "ab":
        assert [name[1] for name in remote.calls if name[0] == group] == list("0123")


@pytest.mark.thorough
def test_a_follower_makes_no_call_if_its_head_fails_to_commit(consume):
    remote = Remote()

    def handler(message: dict, tx):
        tx.call("ship", remote, message["id"])

    stack = consume(handler, options=MANY, fifo=True)
    stack.inject(store.NO_ANSWER, store.COMMIT, times=None)
    stack.send(*ids("a", "b"))
    assert (stack.deliver().outcomes, remote.calls) == (["unknown", "held"], ["a"])


def test_two_copies_in_a_batch_make_one_call(consume):
    remote = Remote()

    def handler(message: dict, tx):
        tx.call("charge", remote, message["id"])

    stack = consume(handler, options=MANY)
    stack.send(*ids("a", "a"))
    assert (stack.deliver().outcomes, remote.calls) == (["committed", "duplicate"], ["a"])


def test_a_handler_that_outlives_its_time_can_do_nothing_and_takes_no_place(consume):
    wake, finished, remote, stopped = threading.Event(), threading.Semaphore(0), Remote(), []
    both_hang = threading.Barrier(2, lambda: pass_time(20), timeout=10)

    def handler(message: dict, tx):
        if message["id"].startswith("hang"):
            both_hang.wait()
            wake.wait(10)
            for step in (lambda: count(message, tx), lambda: tx.call("late", remote, "late")):
                try:
                    step()
                except Interrupt:
                    stopped.append(1)
            finished.release()
        else:
            count(message, tx)

    stack = consume(handler, options={"concurrency": 2})
    stack.send(*ids("hang 1", "hang 2", "a"))
    first = stack.deliver()
    assert first.outcomes == ["failed", "failed", "committed"]
    assert first.results[0].where.endswith("in handler")
    wake.set()
    assert finished.acquire(timeout=5) and finished.acquire(timeout=5)
    assert (len(stopped), remote.calls, value(stack)) == (4, [], 1)


def test_a_process_killer_goes_alone(consume):
    def handler(message: dict, tx):
        count(message, tx)
        if message["id"] == "killer":
            raise Killed

    stack = consume(handler, options=MANY)
    stack.send(*ids("a", "b", "killer", "c", "d"))
    stack.drain(dead_letters=1)
    assert (stack.dead_letters()[0].record["error_type"], value(stack)) == ("ProcessDied", 4)


def test_log_lines_carry_their_own_messages_id(consume):
    barrier = threading.Barrier(3, timeout=5)

    def handler(message: dict, tx):
        barrier.wait()
        Logger("mine").info(tx.message.id)

    stack = consume(handler, options=MANY)
    sent = stack.send(*ids(*"abc"))
    lines = [line for line in stack.deliver().logs if line["service"] == "mine"]
    assert sorted(line["message_id"] for line in lines) == sorted(sent)
    assert all(line["message_id"] == line["message"] for line in lines)
