"""CPU time and peak memory of large payloads, `decode`, routing and `process`.

Run it with `python -m benchmarks.producers`. Each case has a process of its own, in which AWS
answers at once and stores nothing, so the figures leave out the network and botocore.
"""

from __future__ import annotations

import base64
import gzip
import io
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from onceward import Consumer, Table, Transaction
from onceward._aws import sdk
from onceward.decoders import from_base64, gunzip, json_array

ACCOUNTS = Table("accounts", key="id")
CONTEXT = SimpleNamespace(get_remaining_time_in_millis=lambda: 900_000, function_name="f")
POINTER = "software.amazon.payloadoffloading.PayloadS3Pointer"
Job = Callable[[], object]


class Services:
    """Stands in for every client. Each object in S3 is `payload` under an id of its own."""

    payload = b""

    def get_object(self, Bucket: str, Key: str) -> dict[str, Any]:
        data = self.payload.replace(b"KEY", Key.encode(), 1)
        return {"Body": io.BytesIO(data), "ContentLength": len(data)}

    def __getattr__(self, operation: str) -> Callable[..., dict[str, Any]]:
        return lambda **_: {}


def payment(number: int, kind: str = "t0") -> dict[str, Any]:
    return {"type": kind, "id": f"p-{number}", "account": f"a-{number}", "cents": number}


def consumer(types: list[str] | None = None, **options: Any) -> Consumer:
    def pay(message: dict[str, Any], tx: Transaction) -> None:
        tx.add(ACCOUNTS[message["account"]], "balance", message["cents"], create=True)

    made = Consumer("producers", **options)
    made.handler(key="id", type=types)(pay)
    return made


def batch(handler: Consumer, bodies: list[str], queue: str = "q", **more: Any) -> Job:
    shared = {"eventSourceARN": f"arn:aws:sqs:us-east-1:1:{queue}", **more}
    records = [{"messageId": str(n), "body": body, **shared} for n, body in enumerate(bodies)]

    def run() -> None:
        assert handler({"Records": records}, CONTEXT) == {"batchItemFailures": []}

    return run


def routed(count: int, types: int) -> Job:
    bodies = [json.dumps(payment(n, f"t{n % types}")) for n in range(count)]
    return batch(consumer([f"t{n}" for n in range(types)]), bodies)


def decoded(count: int, queue: str = "q") -> Job:
    packed = io.BytesIO()
    with gzip.open(packed, "wt") as file:
        file.writelines("[,"[n > 0] + json.dumps(payment(n)) for n in range(count))
        file.write("]")
    handler = consumer(decode=lambda body: json_array(gunzip(from_base64(body))))
    body = base64.b64encode(packed.getvalue()).decode()
    return batch(handler, [body], queue, attributes={"MessageGroupId": "g"})


def fetched(count: int, size: int) -> Job:
    line = json.dumps(payment(1000))
    lines = ",".join([line] * (size // (len(line) + 1) - 2))
    Services.payload = f'{{"id":"KEY","account":"a","cents":1,"lines":[{lines}]}}'.encode()
    pointers = [[POINTER, {"s3BucketName": "large", "s3Key": str(n)}] for n in range(count)]
    claim = {"ExtendedPayloadSize": {"dataType": "Number", "stringValue": str(size)}}
    handler = consumer(payload_buckets=["large"])
    return batch(handler, list(map(json.dumps, pointers)), messageAttributes=claim)


def direct(count: int, size: int = 0) -> Job:
    handler, lines = consumer(), [payment(1000)] * (size // 70)
    return lambda: [handler.process(payment(n) | {"lines": lines}) for n in range(count)]


CASES: dict[str, Callable[[], Job]] = {
    "10,000 messages of one type": partial(routed, 10_000, 1),
    "10,000 messages of 100 types": partial(routed, 10_000, 100),
    "`decode`: 100 records": partial(decoded, 100),
    "`decode`: 10,000 records": partial(decoded, 10_000),
    "`decode`: 10,000 records, FIFO": partial(decoded, 10_000, "q.fifo"),
    "`decode`: 100,000 records": partial(decoded, 100_000),
    "100 payloads of 1 KB": partial(fetched, 100, 1024),
    "100 payloads of 300 KB": partial(fetched, 100, 300 * 1024),
    "1 payload of 32 MiB": partial(fetched, 1, 32 * 1024**2),
    "3 payloads of 32 MiB": partial(fetched, 3, 32 * 1024**2),
    "`process`: 1,000 small messages": partial(direct, 1000),
    "`process`: 1 message of 1 MiB": partial(direct, 1, 1024**2),
}


def measure(name: str) -> None:
    os.environ["IDEMPOTENCY_TABLE"] = "idempotency"
    with patch.object(sdk, "client", lambda _: Services()), redirect_stdout(io.StringIO()):
        routed(1, 1)()  # so that imports and threads are not counted
        job = CASES[name]()
        start = time.process_time()
        job()
        seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB
    print(f"| {name} | {seconds:.2f} s | {peak:.0f} MB |")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        for case in CASES:
            subprocess.run([sys.executable, "-m", "benchmarks.producers", case], check=True)
