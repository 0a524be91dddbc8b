"""Nested attributes, lists and sets."""

import threading

import pytest
from boto3.dynamodb.conditions import Attr

from onceward import ConditionFailed, Table
from tests.support import commit_of, ids, operations, outside, transactions

things = Table("things", key="pk")
A = things["a"]
SEED = [{"pk": "a", "totals": {"eur": 1, "old": 1}, "tags": {"x"}, "gone": {1, 2}, "s": "text"}]


def test_they_need_no_read_and_merge_into_one_transaction(run):
    def step(n):
        def stage(tx):
            tx.add(A, ("totals", "eur"), 5, ceiling=100)
            tx.update(A, {("totals", f"by{n}"): n}, remove=[("totals", "old")])
            tx.append(A, "log", [n])
            tx.add_to_set(A, "tags", {f"t{n}"})
            tx.remove_from_set(A, "gone", [n])

        return stage

    stack, invocation = run(things, SEED, step(1), step(2))
    assert operations(invocation) == ["TransactWriteItems"]
    assert stack.item(things, "a") == {
        "pk": "a",
        "totals": {"eur": 11, "by1": 1, "by2": 2},
        "log": [1, 2],
        "tags": {"x", "t1", "t2"},
        "s": "text",
    }


def test_missing_maps_are_made_but_not_by_a_decline(run):
    def decline(tx):
        with pytest.raises(ConditionFailed, match="floor"):
            tx.add(A, ("b", "c"), -1, floor=0, create=True)

    def add(tx):
        tx.add(A, ("x", "y", "z"), 1, create=True)

    stack, _ = run(things, [], add, add, lambda tx: (tx.get(A), decline(tx)))
    assert stack.item(things, "a") == {"pk": "a", "x": {"y": {"z": 2}}}


@pytest.mark.parametrize(
    ("step", "kind", "reason"),
    [
        (lambda tx: tx.add(A, "totals.eur", 5), "UsageError", "('a', 'b') for the nested"),
        (lambda tx: tx.update(A, {"totals.eur": 5}), "UsageError", "('totals.eur',) for one name"),
        (lambda tx: tx.update(A, remove="totals.eur"), "UsageError", "ambiguous"),
        (lambda tx: tx.append(A, "totals.x", [1]), "UsageError", "'totals.x' is ambiguous"),
        (lambda tx: tx.update(A, remove=("totals", "eur")), "UsageError", "remove=[('totals', "),
        (lambda tx: tx.append(A, "log", "text"), "UsageError", "write [value]"),
        (lambda tx: tx.add(A, ("log", 0), 1), "UsageError", "map keys only"),
        (lambda tx: tx.append(A, "s", [1]), "InvalidEffect", "s is not a list"),
        (lambda tx: tx.add_to_set(A, "tags", [1]), "InvalidEffect", "not a set of numbers"),
        (lambda tx: tx.add_to_set(A, "tags", [1, "a"]), "InvalidEffect", "needs all strings"),
        (lambda tx: tx.add(A, ("s", "n"), 1), "InvalidEffect", "s is not a map"),
        (lambda tx: tx.add(A, ("pk", "n"), 1), "InvalidEffect", "is a key"),
        (lambda tx: tx.update(A, {"m": {}, ("m", "n"): 1}), "InvalidEffect", "and part of it"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(run, step, kind, reason):
    stack, invocation = run(things, SEED, step)
    assert invocation.results[0].error_type == kind
    assert reason in str(invocation.results[0].error)
    assert stack.items(things) == SEED


def test_a_dotted_string_is_one_name_where_it_can_mean_nothing_else(run):
    def step(tx):
        tx.add(A, "example.com", 1)
        tx.update(A, {"s.t": 1, ("totals.eur",): 2}, remove=("s", "tags", "gone"))

    stack, invocation = run(things, SEED, step)
    assert operations(invocation) == ["TransactWriteItems"]
    expected = {"example.com": 1, "s.t": 1, "totals.eur": 2}
    assert stack.item(things, "a") == {"pk": "a", "totals": SEED[0]["totals"]} | expected


def take_nested(tx, name):
    tx.add(A, ("totals", "eur"), -1, floor=0)


def take_unless_tagged(tx, name):
    tx.check(A, Attr("tags").size().lt(2))
    tx.add_to_set(A, "tags", [name])


@pytest.mark.parametrize("take", [take_nested, take_unless_tagged])
def test_only_one_concurrent_caller_gets_the_last_unit(consume, take):
    calls, barrier, met = [], threading.Barrier(3, timeout=5), set()

    def handler(message: dict, tx):
        try:
            take(tx, message["id"])
        except ConditionFailed:
            return
        if message["id"] not in met:
            met.add(message["id"])
            barrier.wait()
        tx.call("charge", lambda idempotency_key: calls.append(message["id"]))

    stack = consume(handler, things, options={"concurrency": 3})
    stack.seed(things, *SEED)
    stack.send(*ids("a", "b", "c"))
    assert (stack.deliver().outcomes, len(calls)) == (["committed"] * 3, 1)


@pytest.mark.parametrize(
    "spoil",
    [lambda tx: tx.add_to_set(A, "tags", ["y"]), lambda tx: tx.add(A, ("totals", "eur"), 1)],
)
def test_a_mate_that_needs_no_read_does_not_spoil_a_call(consume, spoil):
    """The witness gets the mate's place, so the mate has had its chance when that commits."""
    calling = threading.Event()

    def charge(idempotency_key):
        calling.set()
        assert witnessed.wait(10)

    def handler(message: dict, tx):
        if message["id"] == "mate":
            assert calling.wait(10)
            spoil(tx)
        elif message["id"] == "witness":
            tx.put(things["witness"], {})
        elif (item := tx.get(A))["tags"] == {"x"} and item["totals"]["eur"] == 1:
            tx.call("charge", charge)

    stack = consume(handler, things, options={"concurrency": 2})
    stack.seed(things, *SEED)
    witnessed = commit_of(stack, "witness")
    stack.send(*ids("mate", "caller", "witness"))
    assert stack.deliver().outcomes == ["committed"] * 3


def test_hundreds_of_nested_adds_leave_the_items_other_attributes_to_other_writers(run):
    def count_words(tx):
        for word in [*range(300), 7]:
            tx.add(things["a"], ("words", f"w{word}"), 1)

    def rival(stack):
        outside(stack, lambda: stack.seed(things, {"pk": "a", "words": {"w7": 5}, "other": 1}))

    stack, invocation = run(things, [{"pk": "a", "words": {"w7": 1}}], count_words, before=rival)
    assert invocation.outcomes == ["committed"]
    words = {f"w{word}": 1 for word in range(300)} | {"w7": 7}
    assert stack.item(things, "a") == {"pk": "a", "words": words, "other": 1}
    assert "Update" in transactions(stack)[-1][0]
