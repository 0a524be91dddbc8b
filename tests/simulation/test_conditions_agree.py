"""The layer judges some conditions itself, so it must judge them as DynamoDB does."""

from decimal import Decimal
from itertools import product

import pytest
from boto3.dynamodb.conditions import Attr
from botocore.exceptions import ClientError
from hypothesis import event, given
from hypothesis import strategies as st

from onceward import Table
from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.algebra.plans import Change, Guard
from onceward._stores.dynamodb.api import actions
from onceward.local import LocalStack
from onceward.local.services import tables
from tests.simulation.seeding import seeded

THINGS = Table("things", key="pk")
# One type for each path, as moto mistakes or raises on most comparisons across types.
NUMBERS = st.sampled_from([0, 1, Decimal("1.0"), -1, 2, 10, Decimal("0.1"), 10**31, 10**31 + 1])
TEXTS = st.sampled_from(["", "a", "ab", "b", "B", "1", "é"])
LISTS = st.lists(NUMBERS, max_size=3)
VALUES = {
    "number": NUMBERS,
    "other": NUMBERS,
    "text": TEXTS,
    "flag": st.booleans(),
    "list": LISTS,
    "set": st.sets(TEXTS, min_size=1, max_size=3),
    "map": st.fixed_dictionaries({}, optional={"text": TEXTS, "list": LISTS}),
}
NESTED = {"list[1]": NUMBERS, "map.text": TEXTS, "map.list[0]": NUMBERS, "text.none": TEXTS}
PATHS = VALUES | NESTED
# moto raises on the size of a missing attribute, so every item has this one.
ITEMS = st.fixed_dictionaries(
    {"sized": st.one_of(TEXTS, LISTS, VALUES["set"], VALUES["map"])}, optional=VALUES
)


@st.composite
def comparisons(draw):
    def pick(*options):
        return draw(st.sampled_from(options))

    path = pick(*PATHS)
    attr, value = Attr(path), PATHS[path]
    forms = [
        lambda: getattr(attr, pick("eq", "ne"))(draw(value)),
        lambda: attr.is_in(draw(st.lists(value, min_size=1, max_size=3))),
        lambda: getattr(attr, pick("exists", "not_exists"))(),
        lambda: attr.attribute_type(pick("N", "S", "BOOL", "L", "SS", "M", "NULL")),
        lambda: getattr(Attr("sized").size(), pick("eq", "lt", "gte"))(pick(0, 1, 2)),
    ]
    if value in (NUMBERS, TEXTS):
        forms.append(lambda: getattr(attr, pick("lt", "lte", "gt", "gte"))(draw(value)))
        forms.append(lambda: attr.between(*sorted([draw(value), draw(value)])))
    if value is TEXTS:
        forms.append(lambda: getattr(attr, pick("begins_with", "contains"))(draw(value)))
    if path in ("list", "set"):
        forms.append(lambda: attr.contains(draw(NUMBERS if path == "list" else TEXTS)))
    if path == "number":
        forms.append(lambda: getattr(attr, pick("lt", "gte"))(Attr("other")))
    return pick(*forms)()


CONDITIONS = st.recursive(
    comparisons(),
    lambda inner: st.one_of(
        st.builds(lambda a: ~a, inner),
        st.builds(lambda a, b: a & b, inner, inner),
        st.builds(lambda a, b: a | b, inner, inner),
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def moto_says():
    with LocalStack.around(print, THINGS) as stack:
        client, item = stack.client("dynamodb"), THINGS["a"]

        def judge(condition, attributes):
            tables.put(THINGS.name, item.key | attributes)
            check = actions.action(item, Change(Guard(conditions=(condition,))))
            try:
                client.transact_write_items(TransactItems=[check])
            except ClientError as error:
                (reason,) = error.response["CancellationReasons"]
                assert reason["Code"] == "ConditionalCheckFailed", reason
                return False
            return True

        yield judge


@pytest.mark.slow
@seeded(examples=300)
@given(tree=CONDITIONS, attributes=ITEMS)
def test_a_condition_and_its_negation_are_judged_as_moto_judges_them(moto_says, tree, attributes):
    condition, item = Condition.of(tree), values.stored(attributes, "item")
    holds = condition.holds(item)
    event(f"holds: {holds}")
    assert moto_says(condition, attributes) == holds, condition.text
    assert condition.negated().holds(item) != holds
    assert moto_says(condition.negated(), attributes) != holds, condition.text


@pytest.mark.parametrize("ladder", [(-1, 2, 10), ("B", "a", "ab")])
def test_every_comparison_agrees_below_at_and_above_its_bound(moto_says, ladder):
    low, middle, high = ladder
    trees = [getattr(Attr("a"), name)(middle) for name in ("eq", "ne", "lt", "lte", "gt", "gte")]
    trees += [Attr("a").between(low, middle), Attr("a").between(middle, high)]
    for condition, value in product(map(Condition.of, trees), ladder):
        item = values.stored({"a": value}, "item")
        assert condition.holds(item) == moto_says(condition, item), (condition.text, value)


@pytest.mark.parametrize(
    ("tree", "item", "expected"),
    [
        # Values of two types are never equal, and have no order.
        (Attr("a").eq(1), {"a": True}, False),
        (Attr("a").ne([1]), {"a": [True]}, True),
        (Attr("a").contains(1), {"a": [True]}, False),
        (Attr("a").eq(None), {}, False),
        (Attr("a").gte(0), {"a": True}, False),
        (Attr("a").gte(0), {"a": "text"}, False),
        # Binary values are bytes, where moto sees their base64.
        (Attr("a").eq("YQ=="), {"a": b"a"}, False),
        (Attr("a").gt(b"a"), {"a": b"\xff"}, True),
        (Attr("a").begins_with(b"a"), {"a": b"ab"}, True),
        (Attr("a").size().eq(1), {"a": b"a"}, True),
        # The size of a text is in UTF-16 code units.
        (Attr("a").size().eq(3), {"a": "é\N{MUSICAL SYMBOL G CLEF}"}, True),
        # What is missing has no size, and equals nothing.
        (Attr("a").size().lt(5), {}, False),
        (Attr("a").eq(Attr("b")), {}, False),
    ],
)
def test_where_moto_departs_from_dynamodb_the_layer_does_not(tree, item, expected):
    assert Condition.of(tree).holds(values.stored(item, "item")) is expected
