"""Rule 5, and each operation of a transaction."""

import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pytest
from boto3.dynamodb.conditions import Attr
from boto3.dynamodb.types import Binary
from pydantic import BaseModel

from onceward import ConditionFailed, Queue, Table, UsageError
from onceward.errors import Interrupt
from tests.support import (
    count,
    debit,
    ids,
    items,
    operations,
    outside,
    transactions,
    value,
)

A, B = items["a"], items["b"]


@pytest.fixture
def once(consume):
    """Runs `steps(tx)` for one message, on item a = {n: 1, s: "x"}."""

    def run(steps, meanwhile=None, **settings):
        def handler(message: dict, tx):
            steps(tx)

        stack = consume(handler, **settings)
        stack.seed(items, {"pk": "a", "n": 1, "s": "x"})
        if meanwhile:
            outside(stack, lambda: stack.seed(items, {"pk": "a", **meanwhile}))
        stack.send(*ids("m"))
        (result,) = stack.deliver().results
        return result, {item.pop("pk"): item for item in stack.items(items)}

    return run


@pytest.mark.parametrize(
    ("steps", "a", "b"),
    [
        (lambda tx: tx.put(A, {"k": 2}), {"k": 2}, None),
        (lambda tx: tx.put(B, {"pk": "b"}, if_absent=True), {"n": 1, "s": "x"}, {}),
        (lambda tx: tx.update(A, {"k": 2}, remove=["s"]), {"n": 1, "k": 2}, None),
        (lambda tx: tx.update(A, remove="s"), {"n": 1}, None),
        (lambda tx: tx.update(B, {"k": 2}, create=True), {"n": 1, "s": "x"}, {"k": 2}),
        (lambda tx: tx.update(B, remove=["k"], create=True), {"n": 1, "s": "x"}, {}),
        (
            lambda tx: (tx.put(A, {"s": "é𝄞"}), tx.check(A, Attr("s").size().eq(3))),
            {"s": "é𝄞"},
            None,
        ),
        (lambda tx: tx.update(A), {"n": 1, "s": "x"}, None),
        (lambda tx: tx.delete(A, condition=Attr("s").eq("x")), None, None),
        (lambda tx: tx.add(A, "n", -1, floor=0), {"n": 0, "s": "x"}, None),
        (lambda tx: tx.add(A, "k", 3, floor=3, ceiling=3), {"n": 1, "s": "x", "k": 3}, None),
        (lambda tx: (tx.delete(A), tx.add(A, "n", 5, create=True)), {"n": 5}, None),
        (
            lambda tx: (tx.add(A, "n", 2), tx.put(B, tx.get(A) | {"pk": "b"})),
            *[{"n": 3, "s": "x"}] * 2,
        ),
        (lambda tx: (tx.add(A, "n", 2), tx.check(A, Attr("n").eq(3))), {"n": 3, "s": "x"}, None),
        (lambda tx: tx.update(A, {"a.b #c :d": ":e"}), {"n": 1, "s": "x", "a.b #c :d": ":e"}, None),
    ],
)
def test_operations(once, steps, a, b):
    result, found = once(steps)
    assert (result.outcome, found.get("a"), found.get("b")) == ("committed", a, b)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda tx: tx.put(A, {}, if_absent=True), "already exists"),
        (lambda tx: tx.put(A, {}, condition=Attr("n").gt(1)), "the condition on n fails"),
        (lambda tx: tx.update(B, {"k": 1}), "does not exist"),
        (lambda tx: tx.add(B, "n", 1), "does not exist"),
        (lambda tx: tx.add(A, "n", -2, floor=0), "below its floor"),
        (lambda tx: tx.add(A, "k", -1, floor=0), "below its floor"),
        (lambda tx: tx.add(A, "n", 1, ceiling=1), "above its ceiling"),
        (lambda tx: (tx.add(A, "n", -2, floor=0), tx.add(A, "n", 9)), "below its floor"),
        (lambda tx: (tx.add(A, "n", -2, floor=0), tx.get(A)), "below its floor"),
        (lambda tx: (tx.get(A), tx.check(A, Attr("n").eq(True))), "the condition on n fails"),
        (lambda tx: (tx.add(A, "n", 1), tx.check(A, Attr("n").eq(1))), "the condition on n fails"),
    ],
)
def test_an_uncaught_condition_fails_the_message_for_now(once, steps, reason):
    result, found = once(lambda tx: (tx.put(items["c"], {}), steps(tx)))
    assert (result.outcome, result.error_type) == ("failed", "ConditionFailed")
    assert reason in result.reason
    assert found == {"a": {"n": 1, "s": "x"}}


def nested(levels):
    return [nested(levels - 1)] if levels else 0


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda tx: tx.add(A, "n", 0.5), "n must be an int or a Decimal"),
        (lambda tx: tx.add(A, "n", True), "not bool"),
        (lambda tx: tx.put(A, {"big": 10**38 + 1}), "big is not a number that DynamoDB holds"),
        (lambda tx: tx.put(A, {"nan": Decimal("NaN")}), "nan is not a number"),
        (lambda tx: tx.put(A, {"text": "\ud800"}), "text holds text that is not valid"),
        (lambda tx: tx.put(A, {"deep": nested(33)}), "deep is nested deeper"),
        (lambda tx: tx.put(A, {"thing": object()}), "thing holds a value of type object"),
        (lambda tx: tx.put(A, {"": 1}), "non-empty strings"),
        (lambda tx: tx.put(A, {"blob": "é" * 210_000}), "400 KB"),
        (lambda tx: [tx.put(items[str(i)], {"b": "x" * 400_000}) for i in range(11)], "4 MB"),
        (lambda tx: [tx.put(items[str(i)], {}) for i in range(100)], "at most 99 items"),
        (lambda tx: tx.put(A, {"pk": "b"}), "pk differs from the key"),
        (lambda tx: tx.update(A, remove=["pk"]), "pk is a key"),
        (lambda tx: tx.update(A, {"s": 1}, remove=["s"]), "both set and removed"),
        (lambda tx: tx.add(A, "n", 1, floor=2, ceiling=1), "above its ceiling"),
        (lambda tx: tx.add(A, "s", 1, floor=0), "s is not a number"),
        (lambda tx: tx.get(items[""]), "key pk of table"),
        (lambda tx: tx.get(items["x" * 2049]), "2048 bytes"),
        (lambda tx: tx.check(A, Attr("n").between(2, 1)), "BETWEEN"),
        (lambda tx: tx.check(A, Attr("n").is_in([])), "IN"),
    ],
)
def test_what_dynamodb_could_never_accept_is_poison(once, steps, reason):
    result, found = once(steps)
    assert (result.outcome, result.error_type) == ("poison", "InvalidEffect")
    assert reason in result.reason
    assert found == {"a": {"n": 1, "s": "x"}}


def test_ninety_nine_items_fit(once):
    result, found = once(lambda tx: [tx.put(items[str(i)], {}) for i in range(99)])
    assert (result.outcome, len(found)) == ("committed", 100)


def test_a_read_gives_the_same_values_before_and_after_the_commit(once):
    class Colour(Enum):
        RED = "red"

    @dataclass
    class Inner:
        pair: tuple

    class Thing(BaseModel):
        when: datetime
        who: UUID
        colour: Colour
        raw: bytes
        tags: set[str]
        inner: Inner
        huge: Decimal

    when = datetime(2027, 1, 2, tzinfo=UTC)
    thing = Thing(
        when=when,
        who=UUID(int=1),
        colour="red",
        raw=b"\0",
        tags={"t"},
        inner=Inner((1, None)),
        huge=5,
    )
    seen = []
    _, found = once(lambda tx: (tx.put(B, thing), seen.append(dict(tx.get(B)))))
    expected = {"when": "2027-01-02T00:00:00+00:00", "who": str(UUID(int=1)), "colour": "red"}
    expected |= {"raw": Binary(b"\0"), "tags": {"t"}, "inner": {"pair": [1, None]}, "huge": 5}
    assert found["b"] == expected
    assert seen == [expected | {"pk": "b"}]


def test_counters_are_exact_past_the_default_context(consume):
    stack = consume(count)
    stack.send(*(f'{{"id": {i}, "n": 1000000000.00000000000000000000000001}}' for i in range(3)))
    stack.drain()
    sent = transactions(stack)[0][0]["Update"]["ExpressionAttributeValues"]  # moto itself rounds
    assert list(sent.values()) == [{"N": "3000000000.00000000000000000000000003"}]


def test_sort_keys_and_number_keys(consume):
    lines = Table("lines", key="order", sort_key="line")

    def handler(message: dict, tx):
        tx.add(lines["o", message["line"]], "n", 1 + len(tx.get(lines["o", 1]) or ()), create=True)

    stack = consume(handler, lines, key_types={"line": "N"})
    stack.send('{"id": 1, "line": 1}', '{"id": 2, "line": 1.0}')
    stack.drain()
    assert stack.items(lines) == [{"order": "o", "line": 1, "n": 5}]


@pytest.mark.parametrize(
    ("look", "meanwhile", "seen"),
    [
        (lambda item: item["n"], {"n": 2, "s": "x"}, 2),
        (lambda item: item.get("new"), {"n": 1, "s": "x", "new": 1}, 1),
        (lambda item: "s" in item, {"n": 1}, False),
        (lambda item: dict(item)["s"], {"n": 1, "s": "y"}, "y"),
        (lambda item: {**item}["s"], {"n": 1, "s": "y"}, "y"),
        (len, {"n": 1}, 2),
    ],
)
def test_a_change_to_what_was_looked_at_runs_the_handler_again(once, look, meanwhile, seen):
    _, found = once(lambda tx: tx.put(B, {"seen": look(tx.get(A))}), meanwhile)
    assert found["b"] == {"seen": seen}


def test_an_absent_item_is_guarded(consume):
    def handler(message: dict, tx):
        tx.put(B, {"found": tx.get(A) is not None})

    stack = consume(handler)
    outside(stack, lambda: stack.seed(items, {"pk": "a"}))
    stack.send(*ids("m"))
    stack.drain()
    assert value(stack, "b", "found") is True


def test_a_put_after_a_get_keeps_an_attribute_added_meanwhile(once):
    def steps(tx):
        item = tx.get(A)
        item["n"] += 1
        del item["s"]
        tx.put(A, item)

    _, found = once(steps, {"n": 1, "s": "x", "added": 1})
    assert found["a"] == {"n": 2, "added": 1}


def test_changing_a_read_value_changes_nothing_staged(once):
    def steps(tx):
        given = [1]
        tx.put(B, {"list": given})
        given.append(2)
        tx.get(B)["list"].append(3)

    assert once(steps)[1]["b"] == {"list": [1]}


def test_a_decline_is_stored_and_stays_one(consume):
    stack = consume(debit)
    stack.seed(items, {"pk": "account", "n": 10})
    for _ in range(2):
        stack.send({"id": "d", "n": 80})
        stack.drain()
        assert stack.item(items, "d") == {"pk": "d", "declined": True, "at": 10}
        stack.seed(items, {"pk": "account", "n": 100})
    assert value(stack, "account") == 100


def test_a_decline_is_asserted_again_at_commit(consume):
    def handler(message: dict, tx):
        try:
            tx.add(A, "n", -80, floor=0)
        except ConditionFailed:
            tx.put(B, {"declined": True})

    def top_up(request, send):
        stack.seed(items, {"pk": "a", "n": 100})
        return send()

    stack = consume(handler)
    stack.seed(items, {"pk": "a", "n": 10})
    stack.inject(top_up, "TransactWriteItems", nth=2)
    stack.send(*ids("m"))
    stack.drain()
    assert stack.items(items) == [{"pk": "a", "n": 20}]


def declining(tx):
    tx.add(A, "n", -5, floor=0)


def test_catching_with_effects_staged_is_ambiguous(once):
    def steps(tx):
        try:
            tx.put(B, {})
            declining(tx)
        except ConditionFailed:
            pass

    def inside_a_savepoint(tx):
        with tx.savepoint():
            steps(tx)

    for each in (steps, inside_a_savepoint):
        result, found = once(each)
        assert (result.outcome, result.error_type, "b" in found) == ("failed", "UsageError", False)
        assert "savepoint" in result.reason


def test_a_savepoint_drops_its_own_effects_only(once):
    def steps(tx):
        tx.add(A, "n", 1)
        try:
            with tx.savepoint():
                tx.add(A, "n", 1)
                with tx.savepoint():
                    tx.put(B, {})
                declining(tx)
        except ConditionFailed as failure:
            tx.update(failure.target, {"was": failure.item["n"], "is": tx.get(A)["n"]})

    assert once(steps)[1] == {"a": {"n": 2, "s": "x", "was": 3, "is": 2}}


def test_a_failure_that_rests_on_an_untested_condition_does_not_stand(once):
    def steps(tx):
        try:
            tx.put(A, {}, if_absent=True)
        except ConditionFailed:
            return
        raise RuntimeError

    assert once(steps)[0].outcome == "committed"


def test_a_failed_read_cannot_be_swallowed(consume):
    def handler(message: dict, tx):
        try:
            tx.get(A)
        except BaseException:
            return

    stack = consume(handler)
    stack.inject("server error", "GetItem", times=None)
    stack.send(*ids("m"))
    invocation = stack.deliver()
    assert invocation.outcomes == ["failed"]
    assert "TransactWriteItems" not in operations(invocation)


def test_a_transaction_is_sealed_when_its_handler_returns(once):
    kept = []
    once(kept.append)
    with pytest.raises(UsageError, match="after its handler returned"):
        kept[0].put(A, {})


async def asynchronous():
    pass


@pytest.mark.parametrize("work", [asynchronous, lambda: (yield)])
def test_a_wrapped_async_handler_commits_nothing(consume, work):
    def handler(message: dict, tx):
        (coroutine := work()).close()
        return coroutine

    stack = consume(handler)
    stack.send(*ids("m"))
    assert stack.deliver().results[0].error_type == "UsageError"


def catching(tx):
    with contextlib.suppress(ConditionFailed):
        tx.put(items["a"], {}, if_absent=True)


def saved(tx, steps, error=None):
    with contextlib.suppress(KeyError), tx.savepoint():
        steps()
        if error:
            raise error


NEWS = Queue("https://sqs.us-east-1.amazonaws.com/123456789012/news")


@pytest.mark.parametrize(
    ("steps", "ambiguous"),
    [
        (lambda tx, stage: (stage(), catching(tx)), True),
        (lambda tx, stage: (tx.publish(NEWS, {}), catching(tx)), True),
        (lambda tx, stage: (saved(tx, stage), catching(tx)), True),
        (lambda tx, stage: (stage(), saved(tx, list), catching(tx)), True),
        (lambda tx, stage: (stage(), saved(tx, list, KeyError), catching(tx)), True),
        (lambda tx, stage: (catching(tx), stage()), False),
        (lambda tx, stage: (saved(tx, stage, KeyError), catching(tx)), False),
        (lambda tx, stage: (stage(), saved(tx, lambda: catching(tx))), False),
        (lambda tx, stage: saved(tx, lambda: (stage(), catching(tx)), KeyError), False),
    ],
)
def test_which_catches_are_ambiguous(consume, steps, ambiguous):
    def handler(message: dict, tx):
        steps(tx, lambda: tx.delete(items["b"]))

    stack = consume(handler)
    stack.seed(items, {"pk": "a", "n": 1})
    stack.send(*ids("m"))
    (result,) = stack.deliver().results
    assert (result.outcome == "committed", "unclear" in str(result.reason)) == (
        not ambiguous,
        ambiguous,
    )
    assert stack.item(items, "a") == {"pk": "a", "n": 1}


@pytest.mark.parametrize(
    "again", [lambda tx: tx.delete(items["b"]), lambda tx: tx.savepoint().__enter__()]
)
def test_a_stopped_run_stays_stopped(consume, work, again):
    def handler(message: dict, tx):
        for step in (lambda tx: work(1e6), again):
            try:
                step(tx)
            except Interrupt:
                stopped.append(step)

    stack, stopped = consume(handler), []
    stack.send(*ids("m"))
    assert (stack.deliver().outcomes, len(stopped)) == (["failed"], 2)
