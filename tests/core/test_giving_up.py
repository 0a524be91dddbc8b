"""A FIFO head is given up in a way that no commit of its own can pass afterwards."""

import time
from functools import partial

import pytest
from botocore.exceptions import ClientError

from onceward import Poison
from onceward.decoders import json_array
from onceward.local import faults
from tests.scenarios.stores import store
from tests.scenarios.test_given_up_heads import done, never_answer, put
from tests.support import (
    TRIES,
    append,
    ids,
    inject,
    pass_time,
    transactions,
    value,
)


def lands(stack, params):
    """Let DynamoDB apply a request late. Returns whether it committed."""
    try:
        stack.client("dynamodb").transact_write_items(TransactItems=params["TransactItems"])
    except ClientError as error:
        assert error.response["Error"]["Code"] == "TransactionCanceledException"
        return False
    return True


@pytest.mark.parametrize("max_receives", [5, 10])
@pytest.mark.parametrize("names", ["BAD a", "BAD a b c d e f g h i", "a BAD", "a b c BAD d e"])
def test_the_head_goes_alone_and_cannot_land_later(consume, names, max_receives):
    stack = consume(put, fifo=True, max_receives=max_receives)
    sent = never_answer(stack)
    stack.send(*ids(*names.split()))
    invocations = stack.drain(dead_letters=1)
    before, _, after = (len(part.split()) for part in names.partition("BAD"))
    assert invocations[0].outcomes == ["committed"] * before + ["unknown"] + ["held"] * after
    assert not any(lands(stack, params) for params in sent)
    assert done(stack) == sorted(set(names.split()) - {"BAD"})


def test_a_commit_that_lands_just_before_the_fence_counts(consume):
    stack = consume(append, fifo=True, max_receives=1)
    sent = never_answer(stack, times=4)

    def land_first(request, send):
        assert lands(stack, sent[-1])
        return send()

    assert not inject(stack, land_first, when=partial(store.stores_a_fence, stack)).fired
    stack.send(*ids("BAD", "a"))
    assert stack.drain()[0].outcomes == ["committed", "committed"]
    assert value(stack, "log", "ids") == ["BAD", "a"]


@pytest.mark.parametrize("fault", ["server error", "conflict"])
def test_followers_wait_until_the_fence_stands(consume, fault):
    stack = consume(put, fifo=True, max_receives=10)
    sent = never_answer(stack)
    refusing = inject(stack, fault, when=partial(store.stores_a_fence, stack), times=None)
    stack.send(*ids("BAD", "a"))
    for _ in range(8):
        assert stack.deliver().outcomes[1] == "held"
        stack.clock.advance(7200)
    assert refusing.fired
    refusing.cancel()
    assert stack.deliver().outcomes == ["unknown", "committed"]  # it had no verdict, so it ran
    assert not any(lands(stack, params) for params in sent)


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
    assert sent and not any(lands(stack, params) for params in sent)
    assert done(stack) == ["a"] * (then != "alone")


@pytest.mark.parametrize("records", [3, 150])
def test_a_message_of_several_records_stops_at_the_one_with_no_answer(consume, records):
    stack = consume(put, fifo=True, options={"decode": json_array})
    sent = never_answer(stack)
    rest = ", ".join(f'{{"id": "later{n}"}}' for n in range(records - 2))
    stack.send(f'[{{"id": "a"}}, {{"id": "BAD"}}, {rest}]', '[{"id": "b"}]')
    stack.drain(dead_letters=1)
    assert not any(lands(stack, params) for params in sent)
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
    assert not any(lands(stack, params) for params in sent)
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
