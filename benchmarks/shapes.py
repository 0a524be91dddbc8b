"""Onceward alone, on batches of growing size: crowded items, envelopes and failures."""

from __future__ import annotations

import json
import random
import statistics
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import chain

from benchmarks import envelopes, runtime, workloads
from benchmarks.books import Books
from benchmarks.gateway import Usage, WrongResult
from benchmarks.model import Json
from benchmarks.worker import Bench, Timing, Worker

LARGE = 200_000  # bytes, which SNS still takes


@dataclass(frozen=True)
class Shape:
    title: str
    job: str
    sizes: tuple[int, ...]
    make: Callable[[random.Random, int], Json]  # one that has "fails" must be reported as failed
    body: Callable[[list[Json]], str] = lambda messages: envelopes.raw(messages[0])
    records: int = 1  # in each message
    receive_count: int = 1
    committed: bool = False  # beforehand, so that the timed delivery is all duplicates


def _apart(rng: random.Random, n: int) -> Json:
    return {"source": f"s{n}", "target": f"t{n}", "cents": rng.randint(1, 10_000)}


def _payment(rng: random.Random, n: int) -> Json:
    return {"account": f"a{n}", "cents": 1000}


def _unknown_account(rng: random.Random, n: int) -> Json:
    return {"account": f"missing{n}", "cents": 1000, "fails": True}


def _half_failing(rng: random.Random, n: int) -> Json:
    return _unknown_account(rng, n) if n % 2 else _payment(rng, n)


def _overdraft(rng: random.Random, n: int) -> Json:
    return _apart(rng, n) | {"source": "hot", "cents": 2 * workloads.OPENING}


def _wrapped(title: str, job: str, wrap: Callable[[Json, int], str]) -> list[Shape]:
    return [
        Shape(f"{title}, small", job, (100,), _payment, lambda one: wrap(one[0], 0)),
        Shape(f"{title}, 200 KB each", job, (20,), _payment, lambda one: wrap(one[0], LARGE)),
    ]


GROWING, BOTH = (100, 1_000, 10_000), (10, 1_000)
SECTIONS = {
    "scale": [
        Shape("Transfers, all items distinct", "transfers", GROWING, _apart),
        Shape(
            "Transfers among 20,000 accounts",
            "transfers",
            GROWING,
            lambda rng, n: workloads.transfer(rng),
        ),
        Shape("All read and write one item", "purchases", GROWING, lambda r, n: _payment(r, 0)),
        Shape("Half fail in the handler", "purchases", GROWING, _half_failing),
    ],
    "envelopes": [
        *_wrapped("Raw JSON", "inserts", envelopes.raw),
        *_wrapped("SNS", "inserts", envelopes.sns),
        *_wrapped("EventBridge", "inserts", envelopes.eventbridge),
        *_wrapped("Plain text", "lines", envelopes.text),
        Shape("S3, one record each", "uploads", (100,), _payment, envelopes.s3),
        Shape("S3, 50 records each", "uploads", (20,), _payment, envelopes.s3, records=50),
    ],
    "failures": [
        Shape("All invalid (poison)", "inserts", BOTH, lambda r, n: {"cents": -1, "fails": True}),
        Shape("All fail in the handler", "purchases", BOTH, _unknown_account),
        Shape("All declined, on one item", "transfers", BOTH, _overdraft),
        Shape("All duplicates", "transfers", BOTH, _apart, committed=True),
        Shape("Redelivered after a kill", "transfers", (10, 100), _apart, receive_count=2),
    ],
}


def measure(bench: Bench, shape: Shape) -> list[Json]:
    """Sizes rise within one process, so its peak memory belongs to the latest size."""
    rng = random.Random(1)

    def batch(size: int) -> list[Json]:
        numbers = range(size * shape.records)
        return [{"id": f"{rng.getrandbits(128):032x}", **shape.make(rng, n)} for n in numbers]

    sizes = [size for size in shape.sizes if size <= 1_000 or not bench.quick]
    warm_up = batch(sizes[0])
    planned = {n: [batch(n) for _ in range(1 if bench.quick or n > 100 else 3)] for n in sizes}
    healthy = [m for m in chain(warm_up, *chain(*planned.values())) if "fails" not in m]
    books = Books(bench.gateway, "onceward", shape.job, healthy)
    rows = []
    with closing(Worker(bench, f"benchmarks.contenders.ours:{shape.job}", books.tables)) as worker:
        _deliver(bench, worker, shape, warm_up)
        for size, repeats in planned.items():
            runs = [_deliver(bench, worker, shape, messages) for messages in repeats]
            timings = [timing for timing, _ in runs]
            rows.append(
                {
                    "title": shape.title,
                    "messages": size,
                    "event_bytes": runs[-1][1],
                    "seconds": statistics.median(timing.seconds for timing in timings),
                    "cpu_seconds": statistics.median(timing.cpu_seconds for timing in timings),
                    "peak_mb": timings[-1].peak_mb,
                    **asdict(bench.gateway.usage),
                }
            )
    books.audit(healthy)
    return rows


def _deliver(
    bench: Bench, worker: Worker, shape: Shape, messages: list[Json]
) -> tuple[Timing, int]:
    """Invoke once. Returns the timing and the event's size."""
    groups = [messages[n : n + shape.records] for n in range(0, len(messages), shape.records)]
    for _ in range(2 if shape.committed else 1):
        records = [runtime.record(shape.body(group)) for group in groups]
        for record in records:
            record["attributes"]["ApproximateReceiveCount"] = str(shape.receive_count)
        worker.load([records], receives=1)
        bench.gateway.usage = Usage()
        worker.start()
        (timing,) = worker.finish()
    doomed = {
        r["messageId"] for r, group in zip(records, groups, strict=True) if "fails" in group[0]
    }
    if timing.failed != doomed:
        raise WrongResult(
            f"{shape.title}: {len(timing.failed ^ doomed)} of {len(records)} messages "
            f"had the wrong outcome; see {bench.log}"
        )
    return timing, len(json.dumps(records, separators=(",", ":")))
