"""The rules by which the store's cache keeps, doubts and drops what it has read."""

import pytest

from onceward import Table
from onceward._stores.dynamodb.algebra import queries
from onceward._stores.dynamodb.algebra.plans import Change, Guard, Plan, Write
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward._stores.dynamodb.staging.forecast import UNREAD, Forecast
from onceward.local import faults
from tests.support import count, items


def test_only_what_is_known_whole_is_remembered():
    cache, (a, b, c) = ItemCache(), (items[name] for name in "abc")
    put, update = Write({"n": "x"}, replaces=True), Write({"n": "x"})
    cache.committed({a: Change(write=put), b: Change(write=update), c: Change(Guard(True))})
    assert cache.known == {a: {"pk": "a", "n": "x"}}
    forecast = Forecast(ItemCache(), None)
    forecast.stage(Plan({a: Change(write=put), b: Change(write=update)}))
    assert (forecast.peek(a), forecast.peek(b)) == (cache.known[a], UNREAD)
    assert forecast.contradiction(Plan({b: Change(Guard(False))})) == b


def test_a_version_is_not_trusted_once_the_item_has_left_the_cache():
    cache, versioned = ItemCache(), Table("things", key="pk", version="v")["a"]
    assert not cache.vouches_for(versioned)
    cache.learn(versioned, {"pk": "a"})
    assert cache.vouches_for(versioned)
    assert not cache.vouches_for(Table("things", key="pk")["a"])


@pytest.mark.parametrize(
    ("meanwhile", "known"),
    [
        (lambda cache, item: None, {"pk": "a", "n": 1}),
        (lambda cache, item: cache.learn(item, {"n": 2}), {"n": 2}),
        (lambda cache, item: cache.forget([item]), None),
        (lambda cache, item: cache.sending({item: Change()}), None),
    ],
)
def test_a_read_ahead_gives_way_to_whatever_happens_meanwhile(consume, meanwhile, known):
    consume(count).seed(items, {"pk": "a", "n": 1})
    cache, item = ItemCache(), items["a"]
    job = cache.prefetch([item])
    meanwhile(cache, item)
    assert cache.collect(job, bool)
    assert cache.known.get(item) == known


def test_a_refused_read_is_narrowed_to_the_bad_key(consume):
    tables = [Table(name, key="pk") for name in ("one", "two", "three")]
    bad, *good = [table[f"{table.name} {key}"] for table in tables for key in "ab"]
    consume(count, *tables).inject(
        lambda request, _: faults.error(request, "ValidationException"),
        when=lambda request: "'one a'" in str(request.params),
        times=None,
        outside=True,
    )
    cache = ItemCache()
    assert (set(cache.load([bad, *good])), set(cache.known)) == ({bad}, set(good))


def test_rows_are_not_trusted_if_an_unanswered_commit_lands_while_they_are_read(consume):
    shop = Table("shop", key="pk", sort_key="sk", queried=True)
    counter = queries.counter_of(Table("idempotency", key="id"), shop, "c")

    def land(request, send):
        stack.seed("idempotency", counter.key | {"changes": 7})
        return send()

    stack, cache = consume(count, shop), ItemCache()
    stack.inject(land, "Query", outside=True)
    query = queries.Query(counter, shop, "c", None, False, None)
    cache.in_doubt = True
    assert (cache.load([query]), cache.rows(query)) == ({}, None)
    assert (cache.load([query]), cache.rows(query).count) == ({}, 7)
