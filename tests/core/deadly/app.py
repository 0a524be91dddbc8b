"""A consumer whose messages can end its process."""

import ctypes
import os
import signal
import time

from pydantic import BaseModel

from onceward import Consumer, Table

items = Table(os.environ["ITEMS_TABLE"], key="pk")
consumer = Consumer("deadly")


def hog():
    held = []
    for _ in range(400):
        held.append(bytearray(b"x") * 2**20)
    time.sleep(60)


def block():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    time.sleep(60)


WAYS = {
    "exit": lambda: os._exit(1),
    "segfault": lambda: ctypes.string_at(0),
    "memory": hog,
    "block": block,
}


class Job(BaseModel):
    id: str
    dies: str | None = None


@consumer.handler(key="id")
def run(job: Job, tx):
    log = tx.get(items["log"]) or {"ids": []}
    tx.put(items["log"], {"ids": [*log["ids"], job.id]})
    if job.dies:
        WAYS[job.dies]()
