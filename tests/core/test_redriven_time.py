"""`tx.time` is the same after a redrive, which gives the message a new date."""

from tests.scenarios import test_time_after_a_redrive as scenarios
from tests.scenarios.test_time_after_a_redrive import redrive_later
from tests.support import count, ids, inject, operations, value

dated = scenarios.dated


def test_it_survives_a_last_receive_that_dies(dated):
    stack = dated(max_receives=3)
    stack.send(*ids("a"))
    for _ in range(2):
        stack.deliver()
        stack.clock.advance(3600)
    inject(stack, "killed before", "BatchGetItem")
    assert stack.drain(dead_letters=1)[0].killed
    redrive_later(stack)
    stack.broken.clear()
    stack.drain()
    assert value(stack, "a", "at") == stack.seen[0].isoformat()


def test_a_message_with_receives_to_spare_pays_nothing(consume):
    def handler(message: dict, tx):
        if message["id"] == "bad":
            raise RuntimeError
        count(message, tx)

    stack = consume(handler)
    stack.send(*ids("a"))
    assert operations(stack.deliver()) == ["TransactWriteItems"]
    stack.send(*ids("bad"))
    writes = [operations(each).count("PutItem") for each in stack.drain(dead_letters=1)]
    assert writes == [0, 0, 0, 1, 0]
