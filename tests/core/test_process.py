"""`consumer.process`: one message, with no queue."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from onceward import ConditionFailed, Consumer, Discard, Pause, Retry, SetupError
from onceward.errors import HandlerTimeout, InvalidMessage, KeyReused, OutcomeUnknown
from tests.support import count, items, stored, value


def made(handler=count, key="id", **options):
    consumer = Consumer("test", **options)
    consumer.handler(key=key)(handler)
    return consumer


@pytest.fixture
def stack(onceward):
    return onceward(made(), items)


def lasting(seconds):
    return SimpleNamespace(get_remaining_time_in_millis=lambda: int(seconds * 1000))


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


def test_a_warm_call_makes_one_request(stack):
    api = made()
    api.process({"id": "a"})
    stack.requests.clear()
    api.process({"id": "b"})
    assert [each.operation for each in stack.requests] == ["TransactWriteItems"]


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
    assert {each.service for each in stack.requests} == {"dynamodb"}


def test_a_decline_that_is_not_caught_is_raised_and_a_discard_is_returned(stack):
    def handler(message: dict, tx):
        if message["id"] == "test":
            raise Discard("a test")
        tx.add(items["total"], "n", -1, floor=0)

    stack.seed(items, {"pk": "total", "n": 0})
    with pytest.raises(ConditionFailed) as raised:
        made(handler).process({"id": "a"})
    assert raised.value.item["n"] == 0
    assert made(handler).process({"id": "test"}) == "discarded"


def test_an_unknown_outcome_says_so(stack):
    stack.inject("server error", "TransactWriteItems", times=4, outside=True)
    with stack.clock.skipping_pauses(), pytest.raises(OutcomeUnknown):
        made().process({"id": "a"})
    stack.inject("reply lost", "TransactWriteItems", outside=True)
    assert (made().process({"id": "a"}), value(stack)) == ("committed", 1)


def test_an_id_that_a_retry_would_not_keep_is_no_key(stack):
    with pytest.raises(InvalidMessage, match="lacks its key"):
        made(key="message_id()").process({})


def test_a_client_cannot_forge_attributes_with_an_envelope(stack):
    api = made(key="attribute('key')")
    forged = {"Type": "Notification", "TopicArn": "t", "MessageId": "m", "Message": "{}"}
    with pytest.raises(InvalidMessage):
        api.process(forged | {"MessageAttributes": {"key": {"Type": "String", "Value": "k"}}})
    assert api.process({}, attributes={"key": "k"}) == "committed"


def test_twins_on_many_threads_commit_once(stack):
    api = made()
    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(api.process, [{"id": n % 4} for n in range(16)]))
    assert (outcomes.count("committed"), outcomes.count("duplicate"), value(stack)) == (4, 12, 4)


def test_a_twin_in_the_middle_of_a_call_is_a_retry(stack):
    calling, done, calls = threading.Event(), threading.Event(), []

    def remote(idempotency_key):
        calls.append(idempotency_key)
        calling.set()
        done.wait(10)

    def handler(message: dict, tx):
        tx.call("charge", remote)

    api = made(handler)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(api.process, {"id": "a"})
        assert calling.wait(10)
        with pytest.raises(Retry):
            api.process({"id": "a"})
        done.set()
    assert (first.result(), api.process({"id": "a"}), len(calls)) == ("committed", "duplicate", 1)


@pytest.mark.parametrize("on_main", [True, False])
def test_a_hang_ends_at_the_deadline_on_any_thread(stack, on_main):
    released = threading.Event()

    def handler(message: dict, tx):
        if message["id"] == "h":
            released.wait(10)
        count(message, tx)

    api = made(handler)
    api.process({"id": "a"})
    with ThreadPoolExecutor(1) as pool, pytest.raises(HandlerTimeout):
        if on_main:
            api.process({"id": "h"}, lasting(0.3))
        pool.submit(api.process, {"id": "h"}, lasting(0.3)).result()
    released.set()
    assert value(stack) == 1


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


def test_powertools_switch_stays_hidden_until_the_last_caller_is_done(stack, monkeypatch):
    began, may_end = ({name: threading.Event() for name in "ab"} for _ in range(2))

    def handler(message: dict, tx):
        began[message["id"]].set()
        assert may_end[message["id"]].wait(10)

    monkeypatch.setenv(switch := "POWERTOOLS_IDEMPOTENCY_DISABLED", "1")
    api, callers, seen = made(handler), {}, []
    with ThreadPoolExecutor(2) as pool:
        for name in "ab":
            callers[name] = pool.submit(api.process, {"id": name})
            assert began[name].wait(10)
        for name in "ab":
            may_end[name].set()
            seen.append((callers[name].result(), os.environ.get(switch)))
    assert seen == [("committed", None), ("committed", "1")]


def test_a_request_without_its_body_or_its_header_is_invalid(stack):
    api = made(key="attribute('key')")
    with pytest.raises(InvalidMessage, match="missing"):
        api.process(None, attributes={"key": "k"})
    with pytest.raises(InvalidMessage, match="lacks its key"):
        api.process({}, attributes={"key": None})
