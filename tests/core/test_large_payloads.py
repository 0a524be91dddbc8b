"""Pointers to S3, in the forms that AWS's extended clients send."""

import gc
import json
import threading
import tracemalloc

import pytest

from onceward import Consumer, SetupError
from onceward.local import faults
from tests.outbox.test_offloading import extended_session  # noqa: F401
from tests.support import count, delays, pass_time, time_left, value

CURRENT = "software.amazon.payloadoffloading.PayloadS3Pointer"


@pytest.fixture
def start(consume):
    def begin(handler=count, options=None, **settings):
        stack = consume(
            handler, options={"payload_buckets": ["large"], **(options or {})}, **settings
        )
        stack.client("s3").create_bucket(Bucket="large")
        return stack

    return begin


def offload(stack, key, body, claim=None, bucket="large"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    if body is not None:
        stack.client("s3").put_object(Bucket="large", Key=key, Body=data)
    pointer = [CURRENT, {"s3BucketName": bucket, "s3Key": key}]
    stack.send(pointer, attributes={"ExtendedPayloadSize": str(claim or len(data))})


def fetches(invocation):
    return [each.method for each in invocation.requests if each.service == "s3"]


def test_a_resend_under_another_name_is_a_duplicate_and_no_object_is_deleted(start):
    stack = start()
    offload(stack, "one", {"id": "a", "n": 5})
    offload(stack, "two/é +%", b'\xef\xbb\xbf{"n": 5, "id": "a"}\r\n')
    stack.send({"id": "a", "n": 5})
    invocation = stack.deliver()
    assert (invocation.outcomes, value(stack)) == (["committed", "duplicate", "duplicate"], 5)
    assert fetches(invocation) == ["GET", "GET"]


@pytest.mark.parametrize("legacy", [False, True])
def test_what_the_real_extended_client_sends(extended_session, start, legacy):  # noqa: F811
    stack, sqs = start(), extended_session().client("sqs")
    sqs.large_payload_support, sqs.use_legacy_attribute = "large", legacy
    body = json.dumps({"id": "a", "pad": "é" * 600_000}, ensure_ascii=False)
    for _ in range(2):
        sqs.send_message(QueueUrl=stack.physical_id("Queue"), MessageBody=body)
    invocation = stack.deliver()
    assert (invocation.outcomes, fetches(invocation)) == (["committed", "duplicate"], ["GET"] * 2)


def test_objects_are_fetched_together(start):
    stack, meeting = start(), threading.Barrier(4, timeout=10)
    for name in "abcd":
        offload(stack, name, {"id": name})

    def together(request, send):
        meeting.wait()
        return send()

    stack.inject(together, when=lambda request: request.service == "s3", times=None)
    assert stack.deliver().outcomes == ["committed"] * 4


@pytest.mark.parametrize("claim", [None, 1])
def test_no_more_is_fetched_ahead_than_fits_whatever_the_sender_claims(start, claim):
    def decode(body):
        opened_at.append(len(stack.requests))
        return body

    stack, opened_at = start(options={"max_payload_bytes": 100, "decode": decode}), []
    for name in "abcdef":
        offload(stack, name, {"id": name, "pad": "x" * 20}, claim)
    assert stack.deliver().outcomes == ["committed"] * 6
    # A request that finds its object too large reads none of it, so only the last one counts.
    fetched_at = {each.url: at for at, each in enumerate(stack.requests) if each.method == "GET"}
    fetched = [sum(at < now for at in fetched_at.values()) for now in opened_at]
    assert max(number - opened for opened, number in enumerate(fetched, 1)) == 2


@pytest.mark.parametrize(
    ("key", "body", "bucket", "words", "requests"),
    [
        ("k", {"id": "a"}, "secret", "payload_buckets=", 0),
        ("", None, "large", "names no object", 0),
        ("../secret/k", None, "large", "names no object", 0),
        ("k", {"id": "secret" * 50}, "large", "over max_payload_bytes (200)", 1),
        ("k", b"secret\xff", "large", "not UTF-8", 1),
        ("k", [CURRENT, {"s3BucketName": "large", "s3Key": "k"}], "large", "another pointer", 1),
    ],
)
def test_what_can_never_be_read_is_poison(start, key, body, bucket, words, requests):
    stack = start(options={"max_payload_bytes": 200})
    offload(stack, key, body, claim=10, bucket=bucket)
    stack.send({"id": "mate"})
    invocation = stack.deliver()
    reason = invocation.results[0].reason
    assert (invocation.outcomes, len(fetches(invocation))) == (["poison", "committed"], requests)
    assert words in reason and "secret" not in reason


@pytest.mark.parametrize(
    ("code", "status"), [("AccessDenied", 403), ("NoSuchKey", 404), ("Oops", 500)]
)
def test_a_fault_of_s3_is_never_poison(start, code, status):
    stack = start(options={"poison": Exception})
    offload(stack, "k", {"id": "a"})
    fault = stack.inject(
        lambda request, send: faults.error(request, code, status),
        when=lambda request: request.service == "s3",
        times=4 if status == 500 else 1,
    )
    invocation = stack.deliver()
    assert (invocation.outcomes, invocation.results[0].error_type) == (["failed"], "StoreError")
    assert fault.fired and delays(invocation)[0] >= 15
    stack.drain()
    assert value(stack) == 1


def test_a_slow_s3_is_no_hang_and_leaves_time_for_the_others(start, quick):
    stack, released = start(timeout=1.5), threading.Event()
    offload(stack, "k", {"id": "a"})
    stack.send({"id": "mate"})

    def slow(request, send):
        pass_time(time_left())
        released.wait(10)
        return send()

    stack.inject(slow, when=lambda request: request.service == "s3")
    invocation = stack.deliver()
    released.set()
    assert invocation.outcomes == ["failed", "committed"]
    (failure,) = (each for each in stack.items("idempotency") if "attempt" in each)
    assert failure["error_type"] == "StoreError" and "overruns" not in failure


@pytest.mark.parametrize("in_decode", [False, True])
def test_failed_payloads_do_not_pile_up_in_memory(start, shrink, request, in_decode):
    size, in_use = 500_000, []

    def fail(message: dict, tx=None):
        gc.collect()
        in_use.append(tracemalloc.get_traced_memory()[0])
        raise ValueError

    def unrecorded(request, send):
        response, request.response = send(), None  # or the stack itself would keep each payload
        return response

    shrink(open_bytes=2 * size)
    options = {"max_payload_bytes": size + 100, "decode": fail if in_decode else None}
    stack = start(fail, options)
    stack.inject(unrecorded, when=lambda request: request.service == "s3", times=None)
    for name in "abcdefghij":
        offload(stack, name, {"id": name, "pad": "x" * size})
    gc.freeze()  # so that each collection has little to look through
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    invocation = stack.deliver()
    assert invocation.outcomes == ["failed"] * 10
    assert max(in_use[6:]) - max(in_use[:6]) < size
    assert invocation.results[-2].where and invocation.results[-2].error_type == "ValueError"


def test_fifo_followers_wait_for_a_payload(start):
    stack = start(fifo=True)
    offload(stack, "missing", None)
    stack.send({"id": "b"})
    assert stack.deliver().outcomes == ["failed", "held"]


@pytest.mark.parametrize("buckets", [["arn:aws:s3:::large"], ["*"], [None], None, "s3://large"])
def test_buckets_are_plain_names(onceward, buckets):
    with pytest.raises(SetupError, match="names of buckets"):
        Consumer("c", payload_buckets=buckets)
