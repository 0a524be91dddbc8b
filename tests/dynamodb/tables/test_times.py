"""A time in a condition is compared as an instant, however the stored one is written."""

import operator
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from boto3.dynamodb.conditions import Attr, Key

from onceward import ConditionFailed, Table
from onceward._stores.dynamodb.algebra.conditions import Condition
from tests.support import outside

things = Table("things", key="pk")
events = Table("events", key="pk", sort_key="at", queried=True)
A = things["a"]
at = datetime.fromisoformat
TEXTS = [
    "2026-11-01T01:50:00-04:00",
    "2026-11-01T01:10:00-05:00",
    "2026-11-01T06:10:00Z",
    "2026-11-01T06:10:00.5Z",
    "2026-11-01T06:10:00.500000+00:00",
    "2026-11-01 06:10:01+00:00",
    "2026-10-31T18:30:00-12:00",
    "2026-11-01T19:00:00+14:00",
    "2026-11-02T05:00:00+23:00",
]
NOW = at(TEXTS[2])


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_each_comparison_agrees_with_python(name):
    method = getattr(Attr("m.at[0]"), {"le": "lte", "ge": "gte"}.get(name, name))
    for stored in TEXTS:
        for given in map(at, TEXTS):
            holds = Condition.of(method(given)).holds({"m": {"at": [stored]}})
            assert holds == getattr(operator, name)(at(stored), given), (stored, given)


REPEATED_HOUR = datetime(2026, 11, 1, 1, 10, fold=1, tzinfo=ZoneInfo("America/New_York"))


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        (Attr("at").between(at(TEXTS[0]), NOW), True),
        (Attr("at").between(at(TEXTS[3]), at(TEXTS[6])), False),
        (Attr("at").is_in([at(TEXTS[0]), NOW]), True),
        (Attr("at").is_in({NOW}), True),
        (Attr("at").eq(REPEATED_HOUR), True),
        (~Attr("at").eq(NOW), False),
        (Attr("seen").contains(NOW), True),
        (Attr("slot").eq({"from": NOW}), True),
        (Attr("naive").lt(at("2026-11-01T06:10:00.5")), True),
        (Attr("gone").lt(NOW) | Attr("none").lt(NOW), False),
        (Attr("never").ne(NOW), True),
        (Attr("never").eq("") | Attr("never").lt(NOW), True),
        (Attr("at").lt(NOW.isoformat()), True),
        (Attr("at").begins_with(at("2026-11-01T01:10:00")), True),
    ],
)
def test_conditions(run, condition, holds):
    item = {"pk": "a", "at": TEXTS[1], "seen": {TEXTS[1]}, "slot": {"from": TEXTS[1]}}
    item |= {"naive": "2026-11-01T06:10:00", "none": None, "never": ""}
    _, invocation = run(things, [item], lambda tx: tx.check(A, condition))
    assert invocation.results[0].error_type == (None if holds else "ConditionFailed")


def keep_latest(text):
    def step(tx):
        with suppress(ConditionFailed):
            newer = Attr("at").not_exists() | Attr("at").lt(at(text))
            tx.put(A, {"at": at(text)}, condition=newer)

    return step


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("first_is", ["stored", "a batch-mate", "a rival"])
def test_the_later_event_wins(run, order, first_is):
    first, second = (TEXTS[n] for n in order)
    item = {"pk": "a", "at": first}

    def before(stack):
        if first_is == "a rival":
            outside(stack, lambda: stack.seed(things, item))

    seed = [item if first_is == "stored" else {"pk": "a", "at": "2020-01-01T00:00:00Z"}]
    steps = [keep_latest(first)] * (first_is == "a batch-mate") + [keep_latest(second)]
    stack, _ = run(things, seed, *steps, before=before)
    assert stack.item(things, "a")["at"] == TEXTS[1]


@pytest.mark.parametrize(
    ("stored", "condition", "reason"),
    [
        (TEXTS[0], Attr("at").lt(datetime(2027, 1, 1)), "one that has none"),
        ("2026-01-01T00:00:00", Attr("at").eq(NOW), "one that has none"),
        (TEXTS[0], Attr("at").between(datetime(2020, 1, 1), NOW), "one that has none"),
        (TEXTS[0], Attr("at").between(NOW, "2027"), "isoformat()"),
        (TEXTS[0], Attr("at").between(date(2020, 1, 1), NOW), "isoformat()"),
        ("secret", Attr("at").lt(NOW), "not an ISO 8601 time"),
        ({TEXTS[0]}, Attr("at").eq({NOW}), "use contains"),
        ("PT5S", Attr("at").lt(timedelta(seconds=10)), "number of seconds"),
        ("10:00:00+02:00", Attr("at").lt(time(9, tzinfo=UTC)), "number of seconds"),
    ],
)
def test_what_cannot_be_compared_is_refused(run, stored, condition, reason):
    _, invocation = run(things, [{"pk": "a", "at": stored}], lambda tx: tx.check(A, condition))
    (result,) = invocation.results
    assert reason in result.reason and "secret" not in result.reason


@pytest.mark.parametrize("limit", [None, 1, 2])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_query_finds_keys_by_their_instants(run, reverse, limit):
    far_east = NOW.astimezone(timezone(timedelta(hours=23)))
    tests = [
        (Key("at").gt(far_east), lambda time: time > NOW),
        (Key("at").lte(NOW), lambda time: time <= NOW),
        (Key("at").eq(NOW), lambda time: time == NOW),
        (Key("at").between(at(TEXTS[0]), NOW), lambda time: at(TEXTS[0]) <= time <= NOW),
        (Key("at").gte(datetime.min.replace(tzinfo=UTC)), lambda time: True),
        (Key("at").lt(datetime.max.replace(tzinfo=UTC)), lambda time: True),
    ]
    keys = [*TEXTS, "2020-01-01T00:00:00Z", "2030-01-01T00:00:00Z"]
    found = []

    def look(tx):
        found[:] = (
            [row["at"] for row in tx.query(events, "a", c, reverse, limit)] for c, _ in tests
        )

    seed = [{"pk": "a", "at": key} for key in keys[1:]]
    run(events, seed, lambda tx: tx.put(events["a", at(keys[0])], {}), look, fifo=True)
    keys.sort(reverse=reverse)
    assert found == [[key for key in keys if test(at(key))][:limit] for _, test in tests]


def test_a_range_from_a_time_to_a_text_is_no_poison_and_its_advice_works(run):
    def mixed(tx):
        tx.query(events, "a", Key("at").between(NOW, "2027"))

    def texts(tx):
        assert len(tx.query(events, "a", Key("at").between(NOW.isoformat(), "2027"))) == 1

    _, invocation = run(events, [{"pk": "a", "at": TEXTS[-1]}], mixed, texts)
    assert invocation.outcomes == ["failed", "committed"]
    assert invocation.results[0].error_type == "UsageError"


def test_a_time_is_not_ordered_against_a_stored_number(run):
    def step(tx):
        tx.check(events["a", "b"], Attr("until").gt(NOW))

    _, invocation = run(events, [{"pk": "a", "at": "b", "until": 4_000_000_000}], step)
    assert "timestamp()" in invocation.results[0].reason
