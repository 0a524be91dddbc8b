"""Windows, pauses, doubts, and the end of an invocation's time."""

import gc
import weakref

import pytest
from botocore.exceptions import ClientError

from onceward import ConditionFailed, Poison, Table
from onceward._concurrency import jobs, pauses
from onceward._core import loop
from onceward._core.invocation import _fewer_collections
from onceward._stores.dynamodb.algebra.plans import Change, Guard, Plan, Write
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward._stores.dynamodb.batching.window import Window
from onceward._stores.dynamodb.staging.forecast import UNREAD, Forecast
from onceward.local import Response, faults
from tests.support import (
    append,
    count,
    ids,
    inject,
    items,
    operations,
    requests,
    transactions,
    value,
)


def test_every_read_is_consistent(consume):
    def leave_all(request, send):
        keys = {name: {"Keys": t["Keys"]} for name, t in request.params["RequestItems"].items()}
        return Response.of({"UnprocessedKeys": keys})

    stack = consume(append)
    stack.seed(items, {"pk": "log", "ids": []})
    inject(stack, leave_all, "BatchGetItem", times=None)
    stack.send(*ids("a", "b"))
    reads = [each.params for each in requests(stack.deliver()) if "GetItem" in each.operation]
    tables = [t for read in reads for t in read.get("RequestItems", {"one": read}).values()]
    assert len(tables) > 8 and all(table["ConsistentRead"] is True for table in tables)
    assert stack.clock.skipped > 1  # it paused between tries


def test_an_item_that_was_read_once_is_followed_through_later_windows(consume, monkeypatch):
    def handler(message: dict, tx):
        tx.update(items["log"], {"ids": [*tx.get(items["log"])["ids"], message["id"]]})

    monkeypatch.setattr(loop, "WINDOW", 2)
    stack = consume(handler)
    stack.seed(items, {"pk": "log", "ids": []})
    stack.send(*ids(*"abcdef"))
    assert operations(stack.deliver()) == ["GetItem"] + ["TransactWriteItems"] * 3
    assert value(stack, "log", "ids") == list("abcdef")


def test_only_what_is_known_whole_is_remembered():
    cache, (a, b, c) = ItemCache(), (items[name] for name in "abc")
    put, update = Write({"n": "x"}, replaces=True), Write({"n": "x"})
    cache.committed({a: Change(write=put), b: Change(write=update), c: Change(Guard(True))})
    assert cache.known == {a: {"pk": "a", "n": "x"}}
    forecast = Forecast(ItemCache(), None)
    forecast.stage(Plan({a: Change(write=put), b: Change(write=update)}))
    assert (forecast.peek(a), forecast.peek(b)) == (cache.known[a], UNREAD)
    assert forecast.contradiction(Plan({b: Change(Guard(False))})) == b


def test_memory_and_work_follow_the_window_and_not_the_batch(consume, monkeypatch):
    sizes = []
    walk = Window.walk

    def watched(self):
        sizes.append((len(self.tasks), len(self._cache.known)))
        return walk(self)

    monkeypatch.setattr(loop, "WINDOW", 3)
    monkeypatch.setattr(Window, "walk", watched)
    stack = consume(count, batch_size=60)
    stack.inject("conflict", "TransactWriteItems", times=3)
    stack.send(*ids(*range(60)))
    stack.drain()
    assert value(stack) == 60
    assert max(window for window, _ in sizes) == 3
    assert max(known for _, known in sizes) <= 12


@pytest.mark.parametrize(
    ("fault", "pause"), [("conflict", "conflict_pause"), ("throttled", "retry_pause")]
)
def test_pauses_grow_with_each_setback(consume, monkeypatch, fault, pause):
    asked = []
    for name in ("conflict_pause", "retry_pause"):
        monkeypatch.setattr(pauses, name, lambda n, _, name=name: asked.append((name, n)) or n)
    monkeypatch.setattr(loop, "WINDOW", 1)
    stack = consume(count)
    stack.inject(fault, "TransactWriteItems", nth=2, times=3)
    stack.send(*ids("a", "b"))
    stack.deliver()
    assert asked == [(pause, tries) for tries in (1, 2, 3)]
    assert stack.clock.skipped == pytest.approx(6, abs=0.5)


def changing(stack, request, send):
    stack.seed(items, {"pk": "total", "n": value(stack) + 1})
    return send()


def test_a_failure_on_an_item_that_keeps_changing_is_not_poison(consume):
    runs = []

    def handler(message: dict, tx):
        runs.append(tx.get(items["total"])["n"])
        raise Poison("no")

    stack = consume(handler)
    stack.seed(items, {"pk": "total", "n": 0})
    inject(stack, lambda *given: changing(stack, *given), "BatchGetItem", times=None)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, runs) == (["failed"], list(range(6)))


def test_a_message_that_does_not_parse_needs_no_read(consume):
    stack = consume(count)
    stack.send("junk", {"id": "a"}, {"id": "a", "n": 2})
    invocation = stack.deliver()
    assert invocation.outcomes == ["poison", "committed", "poison"]
    assert "BatchGetItem" not in operations(invocation)


def using_up_the_handlers_time(request, send):
    jobs.pause(jobs.time_left() - 0.9)
    return send()


def test_once_handlers_must_stop_commits_go_on_and_no_message_is_opened(consume, monkeypatch):
    monkeypatch.setattr(loop, "WINDOW", 1)
    stack = consume(count)

    def late_conflict(request, send):
        return using_up_the_handlers_time(request, lambda: faults.cancelled([]))

    stack.inject(late_conflict, "TransactWriteItems", times=2)
    stack.send(*ids("a"), "junk")
    invocation = stack.deliver()
    assert (invocation.outcomes, len(transactions(stack))) == (["committed", "deferred"], 3)


def test_a_receipt_found_at_the_end_still_makes_a_duplicate(consume):
    def handler(message: dict, tx):
        if value(stack):
            raise RuntimeError
        count(message, tx)

    stack = consume(handler)
    stack.send(*ids("a"))
    stack.drain()
    stack.inject(using_up_the_handlers_time, "BatchGetItem")
    stack.send(*ids("a"))
    assert stack.deliver().outcomes == ["duplicate"]


def test_no_message_is_opened_after_handlers_must_stop(consume, monkeypatch):
    monkeypatch.setattr(loop, "WINDOW", 1)
    stack = consume(count)
    stack.inject(using_up_the_handlers_time, "TransactWriteItems")
    stack.send(*ids("a"), {"Service": "Amazon S3", "Event": "s3:TestEvent"})
    assert stack.deliver().outcomes == ["committed", "deferred"]


@pytest.mark.parametrize(
    ("fault", "outcome"), [("throttled", "failed"), ("server error", "unknown")]
)
def test_no_commit_is_tried_after_its_deadline(consume, monkeypatch, fault, outcome):
    monkeypatch.setattr(pauses, "retry_pause", lambda *_: 60)
    stack = consume(count)
    stack.inject(fault, "TransactWriteItems")
    stack.send(*ids("a"))
    (result,) = stack.deliver().results
    assert (result.outcome, result.error_type) == (outcome, "StoreError")


def test_a_failure_on_an_item_that_cannot_be_read_again_is_not_poison(consume):
    def handler(message: dict, tx):
        tx.get(items["total"])
        raise Poison("no")

    def all_but_items(request, send):
        left = {"items": request.params["RequestItems"]["items"]}
        return Response.of({"UnprocessedKeys": left})

    stack = consume(handler)
    inject(stack, all_but_items, "BatchGetItem", times=None)
    stack.send(*ids("a"))
    assert stack.deliver().outcomes == ["failed"]


def test_a_refused_read_is_narrowed_to_the_bad_key(monkeypatch):
    tables = [Table(name, key="pk") for name in ("one", "two", "three")]
    wanted = [table[key] for table in tables for key in "ab"]
    refusal = ClientError({"Error": {"Code": "ValidationException"}}, "BatchGetItem")

    def batch_get(part):
        if wanted[0] in part:
            raise refusal
        return dict.fromkeys(part)

    monkeypatch.setattr("onceward._stores.dynamodb.api.cache.batch_get", batch_get)
    cache = ItemCache()
    assert (set(cache.load(wanted)), set(cache.known)) == ({wanted[0]}, set(wanted[1:]))


def test_garbage_that_outlives_a_batch_is_freed_within_a_few_more():
    class Cycle:
        pass

    old = Cycle()
    old.itself, watched = old, weakref.ref(old)
    gc.collect(0)  # it is no longer among the youngest objects
    del old
    with _fewer_collections():
        kept = [[[] for _ in range(21_000)] for _ in range(3)]
    assert (len(kept), watched()) == (3, None)


def test_a_decline_is_freed_as_soon_as_it_is_handled(consume):
    declines = []

    def handler(message: dict, tx):
        try:
            tx.add(items["missing"], "n", -1, floor=0)
        except ConditionFailed as error:
            watched = weakref.ref(error)
        else:
            return
        declines.append(watched())

    stack = consume(handler)
    stack.send(*ids("a"))
    assert (stack.deliver().outcomes, declines) == (["committed"], [None])
