"""How time is shared between `decode`, validators and the records of one message.

The clock is moved by hand, so nothing here waits.
"""

import pytest
from pydantic import BaseModel, field_validator

from onceward.decoders import json_array
from tests.support import count, ids, value


@pytest.mark.parametrize("fifo", [False, True])
def test_slow_decodes_leave_time_for_handlers(consume, work, fifo):
    def decode(body):
        work(4)
        return json_array(body)

    stack = consume(count, options={"decode": decode}, timeout=30, fifo=fifo)
    stack.send(*(ids(f"{n}a", f"{n}b") for n in range(10)), group="g" if fifo else None)
    outcomes = stack.deliver().outcomes
    assert outcomes[:7] == ["committed"] * 6 + ["deferred"]


def validated(wait):
    class Row(BaseModel):
        id: str

        @field_validator("id")
        @classmethod
        def look_up(cls, name):
            wait(name)
            return name

    def handler(message: Row, tx):
        count({}, tx)

    return handler


def test_slow_validators_leave_time_for_handlers(consume, work):
    stack = consume(validated(lambda name: work(2)), options={"decode": json_array}, timeout=30)
    stack.send(ids(*"abcdefghijklmnopqrst"))
    assert stack.deliver().outcomes == ["deferred"]
    assert value(stack) >= 10


@pytest.mark.parametrize("in_validator", [False, True])
def test_a_record_that_hangs_does_not_stop_the_others(consume, work, in_validator):
    def wait(name):
        work(999 * (name == "hangs"))

    def handler(message: dict, tx):
        wait(message["id"])
        if message["id"] == "c" and tx.message.receive_count == 1:
            raise RuntimeError
        count(message, tx)

    chosen = validated(wait) if in_validator else handler
    stack = consume(chosen, options={"decode": json_array}, timeout=30)
    stack.send(ids("a", "hangs", "b", "c"))
    assert (stack.deliver().outcomes, value(stack)) == (["failed"], 3 if in_validator else 2)
    stack.drain(dead_letters=1)
    assert value(stack) == 3


def test_a_slow_record_gets_all_the_time_once_the_others_are_done(consume, work):
    def handler(message: dict, tx):
        work(24 * (message["id"] == "slow"))
        count(message, tx)

    stack = consume(handler, timeout=30)
    stack.send({"Records": [{"eventSource": "aws:s3", "id": name} for name in ("slow", "b")]})
    assert [each.outcomes for each in stack.drain() if each.outcomes] == [["failed"], ["committed"]]


def test_a_slow_decode_is_no_excuse_for_a_handler_that_hangs(consume, work):
    def handler(message: dict, tx):
        work(999)

    stack = consume(handler, options={"decode": lambda body: work(10) or body}, timeout=30)
    stack.send({"id": "a"})
    assert stack.deliver().results[0].error_type == "HandlerTimeout"
