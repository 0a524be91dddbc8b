"""A message that ends the process goes alone."""

import pytest
from pydantic import BaseModel, field_validator

from onceward import Retry
from onceward.local.faults import Killed
from tests.support import append, ids, value


def drain_together(stack, dead_letters):
    """The worst case: every redelivery brings the whole batch back."""
    while stack.deliver():
        stack.clock.advance(2000)
    assert len(stack.dead_letters()) == dead_letters
    assert stack.waiting() == []
    return stack.invocations


def killing(message: dict, tx):
    append(message, tx)
    if message["id"].isupper():
        raise Killed


@pytest.mark.parametrize(
    ("fifo", "max_receives", "batch"),
    [
        (False, 5, "aKbLcMd"),
        (False, 10, "KLMNOPQRab"),
        (True, 5, "aKb"),
        (True, 10, "aKbLcMdNe"),
    ],
)
def test_how_many_killers_a_batch_survives(consume, fifo, max_receives, batch):
    stack = consume(killing, fifo=fifo, max_receives=max_receives)
    stack.send(*ids(*batch))
    drain_together(stack, sum(map(str.isupper, batch)))
    assert value(stack, "log", "ids") == list(filter(str.islower, batch))
    assert {letter.record["error_type"] for letter in stack.dead_letters()} == {"ProcessDied"}


@pytest.mark.parametrize("fifo", [False, True])
def test_a_message_that_kills_while_it_is_parsed(consume, fifo):
    class Job(BaseModel):
        id: str

        @field_validator("id")
        @classmethod
        def _die(cls, name):
            if name == "K":
                raise Killed
            return name

    def handler(job: Job, tx):
        append({"id": job.id}, tx)

    stack = consume(handler, fifo=fifo)
    stack.send(*ids(*"aKb"))
    drain_together(stack, 1)
    assert value(stack, "log", "ids") == ["a", "b"]


@pytest.mark.parametrize(("fifo", "deaths"), [(False, 3), (True, 2)])
def test_a_message_that_was_only_running_at_the_time_is_not_convicted(consume, fifo, deaths):
    def handler(message: dict, tx):
        if message["id"] == "b" and tx.message.receive_count <= deaths:
            raise Killed
        append(message, tx)

    stack = consume(handler, fifo=fifo)
    stack.send(*ids(*"abc"))
    drain_together(stack, 0)
    assert sorted(value(stack, "log", "ids")) == list("abc")


def test_a_suspects_failed_mates_are_reported_before_it_runs(consume):
    stack = consume(killing)
    stack.send(*ids("K"), "junk")
    drain_together(stack, 2)
    errors = {letter.body: letter.record["error_type"] for letter in stack.dead_letters()}
    assert errors == {'{"id":"K"}': "ProcessDied", "junk": "InvalidMessage"}


def test_a_last_receive_is_not_lost_to_a_fresh_killer(consume):
    def handler(message: dict, tx):
        if message["id"] == "a" and not tx.message.last_attempt:
            raise Retry
        killing(message, tx)

    stack = consume(handler)
    stack.send(*ids("a"))
    for _ in range(4):
        stack.deliver()
        stack.clock.advance(2000)
    stack.send(*ids("K"))
    drain_together(stack, 1)
    assert value(stack, "log", "ids") == ["a"]
