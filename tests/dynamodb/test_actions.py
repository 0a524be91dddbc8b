"""The expressions that DynamoDB is sent, and their limits."""

from decimal import Decimal

import pytest
from boto3.dynamodb.conditions import Attr

from onceward import InvalidEffect
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.algebra.plans import ANY_NUMBER, Change, Guard, Plan, Range, Write
from onceward._stores.dynamodb.api import actions
from tests.support import items

A, ONE, TWO = items["a"], Decimal(1), Decimal(2)


@pytest.mark.parametrize(
    ("span", "write", "expected"),
    [
        (Range(ONE, False, TWO, False), None, "#0 >= :0 AND #0 <= :1"),
        (Range(ONE, True, TWO, True), None, "#0 > :0 AND #0 < :1"),
        (Range(high=ONE, high_open=True), None, "(attribute_not_exists(#0) OR #0 < :0)"),
        (ANY_NUMBER, Write(deltas={"n": ONE}), None),
        (ANY_NUMBER, Write({"n": ONE}), "(attribute_not_exists(#0) OR attribute_type(#0, :0))"),
    ],
)
def test_bounds(span, write, expected):
    (body,) = actions.action(A, Change(Guard(ranges={"n": span}), write)).values()
    assert body.get("ConditionExpression") == expected


def numbers(count, prefix="k"):
    return {f"{prefix}{index}": ONE for index in range(count)}


def spans(count):
    return dict.fromkeys(numbers(count, "r"), Range(-ONE, False, ONE, False))


def among(count):
    lists = (Attr("n").is_in([index, *range(99)]) for index in range(count))
    return tuple(map(Condition.of, lists))


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        (Change(Guard(equal=numbers(150))), True),
        (Change(Guard(equal=numbers(151))), False),
        (Change(Guard(equal=numbers(149), conditions=(Condition.of(~Attr("n").eq(1)),))), True),
        (Change(Guard(equal=numbers(60), ranges=spans(60))), False),
        (Change(Guard(conditions=among(1))), True),
        (Change(Guard(conditions=among(7))), False),
        (Change(write=Write(numbers(250), numbers(250, "d"))), True),
        (Change(write=Write(numbers(300), numbers(300, "d"))), False),
        (Change(write=Write(numbers(1000), replaces=True)), True),
        (Change(write=Write(numbers(50), {"n": Decimal("1" * 39)})), False),
    ],
)
def test_what_fits_an_action(change, fits):
    assert actions.fits(A, change) is fits


def test_guards_and_writes_both_count_towards_a_transactions_size():
    half = {"b": "x" * (2 * 1024 * 1024 - 1)}
    actions.measure(Plan({A: Change(Guard(equal=half), Write(half))}), None)
    with pytest.raises(InvalidEffect, match="4 MB"):
        actions.measure(Plan({A: Change(Guard(equal=half), Write(half | {"c": ""}))}), None)


def test_a_counter_that_a_put_replaces_must_still_have_been_a_number():
    add = Change(Guard(ranges={"n": ANY_NUMBER}), Write(deltas={"n": ONE}))
    merged = add.then(Change(write=Write(replaces=True)), A.key).then(add, A.key)
    assert "attribute_type" in actions.action(A, merged)["Put"]["ConditionExpression"]
