"""`consumer.process`: one message, with no queue."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from onceward import Pause, Retry, SetupError
from onceward.errors import InvalidMessage, KeyReused, OutcomeUnknown
from tests.scenarios.stores import store
from tests.support import count, items, stored, value


def made(handler=count, key="id", **options):
    consumer = store.consumer("test", **options)
    consumer.handler(key=key)(handler)
    return consumer


@pytest.fixture
def stack(onceward):
    return onceward(made(), items)


@pytest.mark.thorough
def test_a_retry_is_a_duplicate_in_any_form(stack):
    class Order(BaseModel):
        id: str
        trace: UUID = Field(default_factory=uuid4)

    api = made()
    assert api.process(Order(id="a")) == "committed"
    assert {api.process(m) for m in (Order(id="a"), {"id": "a"}, b'{"id":"a"}')} == {"duplicate"}
    with pytest.raises(KeyReused, match="key reused"):
        api.process({"id": "a", "n": 2})
    assert value(stack) == 1


@pytest.mark.parametrize("queue_first", [True, False])
def test_it_shares_receipts_with_the_queue_of_another_function(stack, queue_first):
    def another(message: dict, tx):
        count(message, tx)

    def by_queue():
        stack.send({"id": "a"})
        return stack.deliver().outcomes[0]

    steps = [by_queue, lambda: made(another).process({"id": "a"})]
    assert [step() for step in steps[:: 1 if queue_first else -1]] == ["committed", "duplicate"]
    with pytest.raises(SetupError, match=r"key .* changed"):
        made(another, key="[id]").process({"id": "a"})


@pytest.mark.parametrize("error", [ValueError("x"), Retry(), Pause(after=1), SystemExit()])
def test_it_raises_what_the_handler_raised_and_stores_nothing(stack, error):
    runs = []
    stack.requests.clear()

    def handler(message: dict, tx):
        runs.append(tx.message.last_attempt)
        count(message, tx)
        raise error

    with pytest.raises(type(error)) as raised:
        made(handler).process({"id": "a"})
    assert (raised.value, runs, value(stack)) == (error, [False], None)
    assert stored(stack) == []
    assert {each.service for each in stack.requests} == {store.service}


@pytest.mark.thorough
def test_an_unknown_outcome_says_so(stack):
    stack.inject(store.NO_ANSWER, store.COMMIT, times=4, outside=True)
    with stack.clock.skipping_pauses(), pytest.raises(OutcomeUnknown):
        made().process({"id": "a"})
    stack.inject("reply lost", store.COMMIT, outside=True)
    assert (made().process({"id": "a"}), value(stack)) == ("committed", 1)


@pytest.mark.thorough
def test_twins_on_many_threads_commit_once(stack):
    api = made()
    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(api.process, [{"id": n % 4} for n in range(16)]))
    assert (outcomes.count("committed"), outcomes.count("duplicate"), value(stack)) == (4, 12, 4)


async def count_async(message: dict, tx):
    await asyncio.sleep(0)
    count(message, tx)


@pytest.mark.parametrize("handler", [count, count_async])
def test_from_a_running_event_loop(stack, handler):
    api = made(handler)

    async def serve():
        both = await asyncio.gather(*(api.process_async({"id": "a"}) for _ in range(2)))
        with pytest.raises(InvalidMessage):
            await api.process_async({})
        return [*sorted(both), api.process({"id": "b"})]

    assert asyncio.run(serve()) == ["committed", "duplicate", "committed"]
