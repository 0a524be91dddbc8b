"""Rule 8: slow handlers and hanging ones."""

import threading

from tests.support import (
    count,
    ids,
    items,
    leave_for_the_network,
    pass_time,
    record,
    time_left,
    value,
)


def test_slow_handlers_work_is_committed_as_it_goes(consume, work):
    seen = []

    def handler(message: dict, tx):
        seen.append(value(stack))
        work(2)
        count(message, tx)

    stack = consume(handler)
    stack.send(*ids(*"abc"))
    stack.drain()
    assert seen == [None, 1, 2]


def test_a_commit_that_never_answers_is_reported_in_time(consume):
    release = threading.Event()

    def stall(request, send):
        leave_for_the_network()
        pass_time(time_left())
        return release.wait(10) and send()

    stack = consume(count)
    stack.inject(stall, "TransactWriteItems")
    stack.send(*ids("a"))
    invocation = stack.deliver()
    release.set()
    assert (invocation.error, invocation.outcomes) == (None, ["unknown"])


def test_a_hang_is_not_run_again_when_what_it_read_has_changed(consume, work):
    def handler(message: dict, tx):
        seen = tx.get(items["busy"])["n"]
        if message["id"] == "h":
            stack.seed(items, {"pk": "busy", "n": seen + 1})
            work(1e6)
        count(message, tx)

    stack = consume(handler, fifo=True)
    stack.seed(items, {"pk": "busy", "n": 0})
    stack.send(*ids(*"hab"))
    stack.drain(dead_letters=1)
    assert (value(stack), value(stack, "busy")) == (2, 4)


def test_slow_work_is_not_repeated_to_share_a_read(consume, work):
    runs = []

    def handler(message: dict, tx):
        runs.append(message["id"])
        work(2)
        tx.get(items[message["id"]])

    stack = consume(handler)
    stack.send(*ids("a", "b"))
    stack.drain()
    assert runs == ["a", "b"]


def test_a_stuck_last_receive_leaves_time_for_later_rounds_and_says_why(consume):
    def handler(message: dict, tx):
        count({"to": message["id"]}, tx)

    stack = consume(handler)
    stack.inject(
        "throttled", "TransactWriteItems", times=None, when=lambda r: "'hot'" in str(r.params)
    )
    records = [record(stack, "fresh", 1), record(stack, "hot", 5)]
    assert stack.invoke("test", {"Records": records}).outcomes == ["committed", "failed"]
    assert "Throttling" in stack.item("idempotency", "onceward:failure#hot")["reason"]
