import asyncio
import signal

import pytest

from onceward import Consumer


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("kind", ["plain", "threads", "async"])
def test_ctrl_c_in_a_handler_stops_the_test(onceward, kind):
    consumer, seen = Consumer("interrupted", concurrency=1 if kind == "plain" else 2), []

    def plain(message: dict, tx):
        seen.append(message["id"])
        if len(seen) == 1:
            signal.raise_signal(signal.SIGINT)

    async def waiting(message: dict, tx):
        plain(message, tx)
        await asyncio.sleep(0)

    consumer.handler(key="id")(waiting if kind == "async" else plain)
    stack = onceward(consumer)
    stack.send({"id": "a"}, {"id": "b"})
    with pytest.raises(KeyboardInterrupt):
        stack.drain()
    assert len(stack.invocations) == 1
    assert stack.invocations[0].killed
