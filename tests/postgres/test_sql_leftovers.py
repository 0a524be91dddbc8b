"""A handler fails while a thread or a task of its own is using its connection."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from onceward._stores.postgres.channel import Channel
from tests.postgres.harness import NOTE, deliver


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2, "job") as made:
        yield made


def test_a_thread_that_is_about_to_begin_the_transaction(db, pool, monkeypatch):
    opening, inside, next_has_begun, jobs = Channel._opening, *(threading.Event() for _ in "12"), []

    def slowly(self):
        if threading.current_thread().name.startswith("job"):
            inside.set()
            next_has_begun.wait(0.1)
        return opening(self)

    def handler(message: dict, tx):
        if message["id"] == "a":
            jobs.append(pool.submit(tx.connection.execute, NOTE, message))
            assert inside.wait(60)
            raise ValueError
        next_has_begun.set()
        wait(jobs)
        tx.stage(NOTE, message)

    monkeypatch.setattr(Channel, "_opening", slowly)
    assert deliver(db.consumer(handler), "ab").outcomes == ["failed", "committed"]
    assert db.holds("b")


@pytest.mark.parametrize("kind", ["thread", "task"])
def test_one_that_gets_there_at_any_moment(db, pool, kind):
    def plain(message: dict, tx):
        if int(message["id"]) % 2:
            pool.submit(tx.connection.execute, NOTE, message)
            time.sleep(int(message["id"]) / 100_000)
            raise ValueError
        tx.stage(NOTE, message)

    async def gathering(message: dict, tx):
        async def write():
            for _ in range(int(message["id"]) // 2 % 4):
                await asyncio.sleep(0)
            await tx.connection.execute(NOTE, message)

        async def check():
            if int(message["id"]) % 2:
                raise ValueError

        await asyncio.gather(check(), write())

    ids = [str(n) for n in range(32)]
    consumer = db.consumer(plain) if kind == "thread" else db.consumer(gathering, concurrency=4)
    results = deliver(consumer, ids)
    assert [result.error_type for result in results] == [None, "ValueError"] * 16
    assert db.holds(ids[::2])
