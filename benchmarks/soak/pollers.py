"""Worker processes that poll as Lambda does: take a batch, invoke, acknowledge what succeeded."""

from __future__ import annotations

import multiprocessing
import os
import pkgutil
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import runtime
from benchmarks.model import Json
from onceward.outcomes import Outcome, Result, watcher

TIMEOUT = 8  # far below the template's, so that a killed batch and its claims are soon free
BATCH_SIZES = (1, 10, 10, 30, 100)  # a batching window closes on batches of every size
LOST_DELETES = 0.01

_FORKS = multiprocessing.get_context("forkserver")


class Mapping(NamedTuple):
    """Which consumers poll which queues."""

    consumers: str  # the name of their list
    urls: Sequence[str]  # one is drawn for each batch
    per_request: int = 10  # SQS's limit on the messages of one receive or delete


def preload(module: str) -> None:
    """Workers are forked from a process that has imported this, so a new one starts at once."""
    _FORKS.set_forkserver_preload([module, __name__])


class Poller:
    """A place for one worker. Its counters are in shared memory, so they outlive a kill."""

    def __init__(self, log: Path, poll: Callable[..., None], *arguments: Any) -> None:
        self._receives = _FORKS.RawValue("i", 0)
        self._arguments = (log, poll, self._receives, *arguments)
        self.start()

    def start(self) -> None:
        self._receives.value = 0
        self.process = _FORKS.Process(target=_run, args=self._arguments, daemon=True)
        self.process.start()

    def kill(self) -> bool:
        """SIGKILL. Returns whether it landed inside an invocation."""
        self.process.kill()
        self.process.join()
        return self.receives > 0

    @property
    def receives(self) -> int:
        """The highest receive count in the batch that is running, or 0 between invocations."""
        return int(self._receives.value)


class QueuePoller(Poller):
    def __init__(self, log: Path, mapping: Mapping, place: int) -> None:
        self._outcomes = _FORKS.RawArray("q", len(Outcome))
        super().__init__(log, _poll_queue, mapping, place, self._outcomes)

    @property
    def outcomes(self) -> Counter[str]:
        return Counter(dict(zip(Outcome, self._outcomes, strict=True)))


class StreamPoller(Poller):
    def __init__(self, log: Path, iterator: str) -> None:
        self._checkpoint: Any = _FORKS.RawArray("c", 2048)
        self._checkpoint.value = iterator.encode()
        super().__init__(log, _poll_stream, self._checkpoint)

    @property
    def iterator(self) -> str:
        """Of the first record that the relay has not finished."""
        return str(self._checkpoint.value.decode())


def _run(log: Path, poll: Callable[..., None], *arguments: Any) -> None:
    runtime.enter(dict(os.environ), log)
    poll(*arguments)


def _poll_stream(receives: Any, checkpoint: Any) -> None:
    import boto3

    from benchmarks.soak.function import relay

    streams = boto3.client("dynamodbstreams")
    while True:
        page = streams.get_records(ShardIterator=checkpoint.value.decode(), Limit=100)
        records = [r for r in page["Records"] if "outbox" in r["dynamodb"].get("NewImage", {})]
        if records:
            receives.value = 1
            response = relay({"Records": records}, runtime.Context(TIMEOUT))
            receives.value = 0
            if runtime.failed_ids(response):
                continue
        checkpoint.value = page["NextShardIterator"].encode()
        if len(page["Records"]) < 100:
            time.sleep(0.1)


def _poll_queue(receives: Any, mapping: Mapping, place: int, outcomes: Any) -> None:
    import boto3

    def count(results: Sequence[Result]) -> None:
        for result in results:
            outcomes[list(Outcome).index(result.outcome)] += 1

    watcher.set(count)
    consumers, step = pkgutil.resolve_name(mapping.consumers), mapping.per_request
    consumer, rng, sqs = consumers[place % len(consumers)], random.Random(), boto3.client("sqs")
    while True:
        url, size = rng.choice(mapping.urls), rng.choice(BATCH_SIZES)
        records = _receive(sqs, url, min(size, 10) if url.endswith(".fifo") else size, step)
        if not records:
            time.sleep(0.1)
            continue
        receives.value = max(int(r["attributes"]["ApproximateReceiveCount"]) for r in records)
        response = consumer({"Records": records}, runtime.Context(TIMEOUT))
        receives.value = 0
        failed = runtime.failed_ids(response)
        done = [
            {"Id": record["messageId"], "ReceiptHandle": record["receiptHandle"]}
            for record in records
            if record["messageId"] not in failed
        ]
        for start in range(0, len(done), step):
            if rng.random() >= LOST_DELETES:
                sqs.delete_message_batch(QueueUrl=url, Entries=done[start : start + step])


def _receive(sqs: Any, url: str, size: int, step: int) -> list[Json]:
    records: list[Json] = []
    while len(records) < size:
        reply = sqs.receive_message(
            QueueUrl=url,
            MaxNumberOfMessages=min(size - len(records), step),
            MessageSystemAttributeNames=["All"],
        )
        if not reply.get("Messages"):
            break
        records += [runtime.from_received(m, url.rpartition("/")[2]) for m in reply["Messages"]]
    return records
