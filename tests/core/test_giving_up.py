"""A FIFO head is given up in a way that no commit of its own can pass afterwards."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError

from onceward import Poison
from onceward.decoders import json_array
from onceward.local import faults
from onceward.local.runtime.worker import Context
from tests.support import (
    TRIES,
    append,
    ids,
    inject,
    items,
    pass_time,
    receipts,
    record,
    transactions,
    value,
)


def put(message: dict, tx):
    tx.put(items[message["id"]], {})


def done(stack):
    return sorted(item["pk"] for item in stack.items(items))


def never_answer(stack, name="BAD", fault="server error", **options):
    """Each commit of this message gets no answer. Returns the list that collects them."""
    sent = []

    def concerns_it(request):
        if found := f"'{name}'" in str(request.params):
            sent.append(request.params["TransactItems"])
        return found

    inject(stack, fault, "TransactWriteItems", when=concerns_it, **{"times": None, **options})
    return sent


def lands(stack, actions):
    """Let DynamoDB apply a request late. Returns whether it committed."""
    try:
        stack.client("dynamodb").transact_write_items(TransactItems=actions)
    except ClientError as error:
        assert error.response["Error"]["Code"] == "TransactionCanceledException"
        return False
    return True


def is_a_fence(request):
    return "given_up" in request.params.get("Item", ())


@pytest.mark.parametrize("max_receives", [5, 10])
@pytest.mark.parametrize("names", ["BAD a", "BAD a b c d e f g h i", "a BAD", "a b c BAD d e"])
def test_the_head_goes_alone_and_cannot_land_later(consume, names, max_receives):
    stack = consume(put, fifo=True, max_receives=max_receives)
    sent = never_answer(stack)
    stack.send(*ids(*names.split()))
    invocations = stack.drain(dead_letters=1)
    before, _, after = (len(part.split()) for part in names.partition("BAD"))
    assert invocations[0].outcomes == ["committed"] * before + ["unknown"] + ["held"] * after
    assert not any(lands(stack, actions) for actions in sent)
    assert done(stack) == sorted(set(names.split()) - {"BAD"})


def test_followers_go_on_in_order_without_what_the_head_staged(consume):
    stack = consume(append, fifo=True, max_receives=10)
    never_answer(stack)
    stack.send(*ids("a", "BAD", "b", "c"))
    passing = stack.drain(dead_letters=1)[6]
    assert passing.outcomes == ["unknown", "committed", "committed"]
    assert value(stack, "log", "ids") == ["a", "b", "c"]


def test_a_commit_that_lands_just_before_the_fence_counts(consume):
    stack = consume(append, fifo=True, max_receives=1)
    sent = never_answer(stack, times=4)

    def land_first(request, send):
        assert lands(stack, sent[-1])
        return send()

    assert not inject(stack, land_first, "PutItem", when=is_a_fence).fired
    stack.send(*ids("BAD", "a"))
    assert stack.drain()[0].outcomes == ["committed", "committed"]
    assert value(stack, "log", "ids") == ["BAD", "a"]


@pytest.mark.parametrize("fault", ["server error", "conflict"])
def test_followers_wait_until_the_fence_stands(consume, fault):
    stack = consume(put, fifo=True, max_receives=10)
    sent = never_answer(stack)
    refusing = inject(stack, fault, "PutItem", when=is_a_fence, times=None)
    stack.send(*ids("BAD", "a"))
    for _ in range(8):
        assert stack.deliver().outcomes[1] == "held"
        stack.clock.advance(7200)
    assert refusing.fired
    refusing.cancel()
    assert stack.deliver().outcomes == ["unknown", "committed"]  # it had no verdict, so it ran
    assert not any(lands(stack, actions) for actions in sent)


@pytest.mark.parametrize("then", ["poison", "failing", "unreadable", "alone"])
def test_a_commit_of_an_earlier_receive_cannot_land_either(consume, then):
    def decode(text):
        if then == "unreadable" and sent and "BAD" in text:
            raise Poison("a deploy has broken the decoder")
        return json_array(text)

    def handler(message: dict, tx):
        if message["id"] == "BAD" and tx.message.receive_count > 1:
            raise Poison("no") if then == "poison" else RuntimeError()
        put(message, tx)

    stack = consume(handler, fifo=True, options={"decode": decode})
    sent = never_answer(stack)
    stack.send('[{"id": "BAD"}]', *['[{"id": "a"}]'] * (then != "alone"))
    stack.drain(dead_letters=1)
    assert sent and not any(lands(stack, actions) for actions in sent)
    assert done(stack) == ["a"] * (then != "alone")


@pytest.mark.parametrize("records", [3, 150])
def test_a_message_of_several_records_stops_at_the_one_with_no_answer(consume, records):
    stack = consume(put, fifo=True, options={"decode": json_array})
    sent = never_answer(stack)
    rest = ", ".join(f'{{"id": "later{n}"}}' for n in range(records - 2))
    stack.send(f'[{{"id": "a"}}, {{"id": "BAD"}}, {rest}]', '[{"id": "b"}]')
    stack.drain(dead_letters=1)
    assert not any(lands(stack, actions) for actions in sent)
    assert done(stack) == ["a", "b"]


def test_a_head_whose_commit_takes_all_the_time_is_given_up_too(consume):
    def hang(request, send):
        pass_time(60)  # the local clock skips to the request's deadline
        return faults.error(request, "InternalServerError", 500)

    stack = consume(put, fifo=True, max_receives=10)
    sent = never_answer(stack, fault=hang)
    stack.send(*ids("BAD", "a", "b"))
    invocations = stack.drain(dead_letters=1)
    assert len(transactions(invocations[0])) == 1
    assert invocations[0].outcomes == ["unknown", "held", "held"]
    assert not any(lands(stack, actions) for actions in sent)
    assert done(stack) == ["a", "b"]


def test_a_head_whose_last_reply_comes_too_late_gets_no_verdict(consume):
    def handler(message: dict, tx):
        if message["id"] == "head" and not tx.message.last_attempt:
            raise ConnectionError
        append(message, tx)

    def land(request, send):
        send()
        pass_time(60)  # the local clock skips to the request's deadline
        return faults.error(request, "InternalServerError", 500)

    stack = consume(handler, fifo=True, options={"decode": json_array})
    never_answer(stack, "head", fault=land, times=1)
    stack.send('[{"id": "head"}]', '[{"id": "a"}]')
    stack.drain()
    assert value(stack, "log", "ids") == ["head", "a"]


def test_a_receipt_that_only_the_fence_finds_counts(consume):
    def handler(message: dict, tx):
        if message["id"] == "BAD" and tx.message.receive_count > 1:
            if tx.message.last_attempt:
                assert lands(stack, sent[-1])
                inject(stack, "server error", "BatchGetItem", times=TRIES)
            raise ConnectionError
        put(message, tx)

    stack = consume(handler, fifo=True, options={"decode": json_array})
    sent = never_answer(stack, times=4)
    stack.send('[{"id": "BAD"}]', '[{"id": "a"}]')
    assert stack.drain()[-1].outcomes == ["duplicate", "committed"]


@pytest.mark.parametrize("fault", ["killed after", "verdict refused"])
def test_a_fence_without_its_verdict_does_not_keep_followers_waiting(consume, fault):
    runs = []

    def handler(message: dict, tx):
        runs.append(message["id"])
        if message["id"] == "BAD":
            raise Poison("no")
        put(message, tx)

    def is_a_verdict(request):
        return "onceward:verdict#" in str(request.params)

    stack = consume(handler, fifo=True, max_receives=10)
    if fault == "killed after":
        injected = inject(stack, fault, "PutItem", when=is_a_fence)
    else:
        injected = inject(stack, "server error", when=is_a_verdict, times=None)
    stack.send(*ids("BAD", "a"))
    stack.deliver()
    assert injected.fired and not done(stack)
    injected.cancel()
    assert stack.drain(dead_letters=1)[0].outcomes == ["failed", "committed"]
    assert runs.count("BAD") == 1


@pytest.mark.parametrize("calls", [False, True])
def test_an_invocation_that_was_overtaken_does_not_run_the_head_again(consume, calls):
    made = []

    def deliver(receive):
        event = {"Records": [record(stack, name, receive) for name in ("head", "a")]}
        return spec.handler(event, Context(spec, time.monotonic() + 30))["batchItemFailures"]

    def handler(message: dict, tx):
        if message["id"] == "head":
            if tx.message.receive_count == 2:
                raise Poison("no")
            if not done(stack):  # this invocation stalls, and the next receive gives the head up
                with ThreadPoolExecutor() as pool:
                    assert pool.submit(deliver, 2).result() == [{"itemIdentifier": "head"}]
            if calls:
                tx.call("charge", lambda idempotency_key: made.append(idempotency_key))
        put(message, tx)

    stack = consume(handler, fifo=True)
    spec = stack.blueprint.functions["testFunction"]
    assert {"itemIdentifier": "head"} in deliver(1)
    assert (done(stack), made) == (["a"], [])


def test_the_fence_keeps_the_calls_that_were_made(consume):
    made, broken = [], [True]

    def handler(message: dict, tx):
        if message["id"] == "paid":
            tx.call("charge", lambda idempotency_key: made.append(idempotency_key))
            if broken:
                raise Poison("no")
        put(message, tx)

    stack = consume(handler, fifo=True)
    stack.send(*ids("paid", "a"))
    stack.drain(dead_letters=1)
    (fence,) = (item for item in receipts(stack) if "given_up" in item)
    assert len(fence["calls"]) == 1
    broken.clear()
    stack.redrive()
    stack.drain()
    assert (done(stack), len(made)) == (["a", "paid"], 1)


def test_the_fence_leaves_another_functions_claim_alone(consume):
    stack = consume(put, fifo=True, max_receives=1)
    (id,) = stack.blueprint.functions["testFunction"].handler.receipt_ids('{"id": "theirs"}')
    until = int(time.time()) + 600
    claim = {"id": id, "status": "INPROGRESS", "expiration": until}
    claim["in_progress_expiration"] = until * 1000
    stack.seed("idempotency", claim)
    stack.send(*ids("theirs", "a"))
    assert stack.deliver().outcomes == ["failed", "committed"]
    assert stack.item("idempotency", id) == claim
