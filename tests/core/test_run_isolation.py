"""A run's state is its own, and whatever it raises is its own failure."""

import contextlib
import functools
from contextvars import ContextVar

import pytest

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
