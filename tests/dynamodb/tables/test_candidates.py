"""An index suggests the same items in a batch as it would to one message at a time."""

import threading
from datetime import datetime

import pytest
from boto3.dynamodb.conditions import Key

from onceward import Table
from onceward.local import Response
from tests.support import ids, inject, items, transactions

seats = Table("seats", key="id")
FREE = Key("status").eq("free")


def add_index(stack):
    index = {
        "IndexName": "by-status",
        "KeySchema": [
            {"AttributeName": "status", "KeyType": "HASH"},
            {"AttributeName": "rank", "KeyType": "RANGE"},
        ],
        "Projection": {"ProjectionType": "KEYS_ONLY"},
    }
    stack.client("dynamodb").update_table(
        TableName="seats",
        AttributeDefinitions=[
            {"AttributeName": name, "AttributeType": "S"} for name in ("status", "rank")
        ],
        GlobalSecondaryIndexUpdates=[{"Create": index}],
    )


def free(*ranks):
    return [{"id": rank, "status": "free", "rank": rank} for rank in ranks]


def book(message: dict, tx):
    for seat in tx.candidates(seats, "by-status", FREE, limit=2):
        if tx.get(seat)["status"] == "free":
            tx.update(seat, {"status": "taken"})
            return tx.put(items[message["id"]], {"seat": seat.key["id"]})
    return None


async def book_async(message: dict, tx):
    for seat in await tx.candidates(seats, "by-status", FREE, limit=2):
        if (await tx.get(seat))["status"] == "free":
            tx.update(seat, {"status": "taken"})
            return tx.put(items[message["id"]], {"seat": seat.key["id"]})
    return None


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize("handler", [book, book_async])
def test_every_booking_of_a_batch_finds_a_seat(consume, handler, concurrency):
    stack = consume(handler, seats, options={"concurrency": concurrency})
    add_index(stack)
    stack.seed(seats, *free(*"abcdefghijkl"))
    stack.send(*ids(*"12345678"))
    assert stack.deliver().outcomes == ["committed"] * 8
    assert sorted(item["seat"] for item in stack.items(items)) == [*"abcdefgh"]


def freeze_index(stack):
    """From here on, the index answers as it would now."""
    client = stack.client("dynamodb")
    rows = client.scan(TableName="seats", IndexName="by-status")["Items"]
    rows = sorted((r for r in rows if r["status"]["S"] == "free"), key=lambda r: r["rank"]["S"])

    def answer(request, send):
        page = rows[: request.params.get("Limit")]
        more = {"LastEvaluatedKey": page[-1]} if len(page) < len(rows) else {}
        return Response.of({"Items": page} | more)

    stack.inject(answer, "Query", times=None)


@pytest.mark.parametrize("handler", [book, book_async])
def test_every_booking_finds_a_seat_while_the_index_lags(consume, handler):
    stack = consume(handler, seats)
    add_index(stack)
    stack.seed(seats, *free(*"abcdefghijkl"))
    freeze_index(stack)
    stack.send(*ids(*"12345678"))
    assert stack.deliver().outcomes == ["committed"] * 8
    assert sorted(item["seat"] for item in stack.items(items)) == [*"abcdefgh"]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda tx: tx.delete(seats["b"]), "c"),
        (lambda tx: tx.update(seats["b"], {"status": "taken"}), "c"),
        (lambda tx: tx.update(seats["z"], {"status": "free"}), "bcz"),
        (lambda tx: tx.add(seats["b"], "views", 1), "bc"),
    ],
)
def test_a_write_that_committed_before_anyone_asked_counts_while_the_index_lags(
    run, shrink, step, expected
):
    def look(tx):
        found[:] = (item.key["id"] for item in tx.candidates(seats, "by-status", FREE))

    def before(stack):
        add_index(stack)
        freeze_index(stack)

    shrink(window=1)
    found, seed = [], [*free(*"bc"), {"id": "z", "status": "taken", "rank": "a"}]
    run(seats, seed, step, look, before=before, fifo=True)
    assert found == [*expected]


def test_a_handler_runs_again_if_a_batch_mate_takes_what_was_suggested_to_it(consume):
    asked, taken = threading.Event(), threading.Event()

    def handler(message: dict, tx):
        if message["id"] == "quick":
            assert asked.wait(10)
        (seat,) = tx.candidates(seats, "by-status", FREE, limit=1)
        if message["id"] == "slow":
            asked.set()
            assert taken.wait(10)
        if tx.get(seat)["status"] == "free":
            tx.update(seat, {"status": "taken"})

    stack = consume(handler, seats, options={"concurrency": 2})
    add_index(stack)
    stack.seed(seats, *free(*"ab"))
    inject(stack, lambda _, send: (send(), taken.set())[0], "TransactWriteItems")
    stack.send(*ids("slow", "quick"))
    assert stack.deliver().outcomes == ["committed"] * 2
    assert [seat["status"] for seat in stack.items(seats)] == ["taken"] * 2


@pytest.fixture
def suggested(run):
    """The first two free seats among b, c and d, after an earlier message's step and its own."""

    def start(earlier=bool, own=bool, condition=FREE, seed=None):
        found = []

        def look(tx):
            own(tx)
            found[:] = tx.candidates(seats, "by-status", condition, limit=2)

        seed = seed or [*free(*"bcd"), {"id": "z", "status": "taken", "rank": "a"}]
        stack, invocation = run(seats, seed, earlier, look, before=add_index, fifo=True)
        return [item.key["id"] for item in found], stack, invocation

    return start


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda tx: tx.delete(seats["b"]), "cd"),
        (lambda tx: tx.put(seats["b"], {}), "cd"),
        (lambda tx: tx.update(seats["b"], remove="rank"), "cd"),
        (lambda tx: tx.update(seats["b"], {"rank": "x"}), "cd"),
        (lambda tx: tx.put(seats["a"], {"status": "free", "rank": "a"}), "ab"),
        (lambda tx: tx.update(seats["z"], {"status": "free"}), "zb"),
    ],
)
def test_an_earlier_messages_write_takes_its_place_in_the_order(suggested, step, expected):
    assert suggested(step)[0] == [*expected]


def test_a_seat_that_an_earlier_message_fails_to_take_is_suggested(suggested):
    def take(tx):
        tx.update(seats["b"], {"status": "taken"})
        tx.put(seats["z"], {}, if_absent=True)

    assert suggested(take)[0] == ["b", "c"]


def test_a_write_that_cannot_change_the_answer_still_shares_the_transaction(suggested):
    found, stack, _ = suggested(lambda tx: tx.put(seats["y"], {"status": "taken"}))
    assert (found, len(transactions(stack))) == (["b", "c"], 1)


def test_the_runs_own_writes_count(suggested):
    def own(tx):
        tx.update(seats["b"], {"status": "taken"})
        tx.delete(seats["c"])
        tx.put(seats["e"], {"status": "free", "rank": "e"})

    assert suggested(own=own)[0] == ["d", "e"]


TIMES = ["2026-11-01T01:10:00-05:00", "2026-11-01T01:20:00-05:00", "2026-11-01T01:50:00-04:00"]


def test_times_are_compared_as_instants(suggested):
    def unrelated(tx):
        tx.put(seats["other"], {"status": "taken", "rank": "no time"})

    due = Key("rank").lt(datetime.fromisoformat("2026-11-01T06:00:00Z")) & FREE
    assert suggested(unrelated, condition=due, seed=free(*TIMES))[0] == TIMES[2:]


def test_a_time_cannot_name_an_index_key(suggested):
    *_, invocation = suggested(condition=Key("status").eq(datetime.fromisoformat(TIMES[0])))
    assert "time.isoformat()" in invocation.results[1].reason
