"""What a put stores for an empty or null field, the other methods can change."""

import pytest
from pydantic import BaseModel

from onceward import ConditionFailed, Table
from tests.support import outside

users = Table("users", key="id")
A = users["a"]


class Fields(BaseModel):
    tags: set[str] = set()
    roles: list[str] | None = None
    address: dict | None = None
    visits: int | None = None


class User(Fields):
    inner: Fields = Fields()


EMPTY = {"tags": [], "roles": None, "address": None, "visits": None}
STORED = {"id": "a", **EMPTY, "inner": EMPTY}
CHANGES = [
    (lambda tx, at: tx.add_to_set(A, (*at, "tags"), ["x"]), {"tags": {"x"}}),
    (lambda tx, at: tx.add_to_set(A, (*at, "roles"), [1]), {"roles": {1}}),
    (lambda tx, at: tx.remove_from_set(A, (*at, "tags"), ["x"]), {}),
    (lambda tx, at: tx.remove_from_set(A, (*at, "roles"), ["x"]), {}),
    (lambda tx, at: tx.append(A, (*at, "roles"), ["x"]), {"roles": ["x", "x"]}),
    (lambda tx, at: tx.update(A, {(*at, "address", "a", "b"): 1}), {"address": {"a": {"b": 1}}}),
    (lambda tx, at: tx.update(A, remove=[(*at, "address", "city")]), {}),
    (lambda tx, at: tx.add(A, (*at, "address", "n"), 1), {"address": {"n": 2}}),
    (lambda tx, at: tx.add(A, (*at, "visits"), 1), {"visits": 2}),
    (lambda tx, at: tx.add(A, (*at, "visits"), 1, floor=1, ceiling=2), {"visits": 2}),
]


@pytest.mark.parametrize("at", [(), ("inner",)], ids=["top", "nested"])
@pytest.mark.parametrize("stored_by", ["earlier batch", "put", "update", "this run"])
@pytest.mark.parametrize(("change", "result"), CHANGES)
def test_two_messages_change_an_empty_field(run, change, result, stored_by, at):
    def step(tx):
        change(tx, at)

    seed, steps = {
        "earlier batch": ([STORED], [step, step]),
        "put": ([], [lambda tx: tx.put(A, User()), step, step]),
        "update": ([{"id": "a"}], [lambda tx: tx.update(A, User()), step, step]),
        "this run": ([], [lambda tx: (tx.put(A, User()), step(tx)), step]),
    }[stored_by]
    stack, invocation = run(users, seed, *steps, fifo=True)
    assert set(invocation.outcomes) == {"committed"}
    assert stack.items(users) == [STORED | ({"inner": EMPTY | result} if at else result)]


def test_a_null_counter_is_zero_to_a_floor_and_a_decline_leaves_it_null(run):
    def step(tx):
        with pytest.raises(ConditionFailed, match="floor") as caught:
            tx.add(A, "visits", -1, floor=0)
        assert caught.value.item["visits"] is None

    stack, invocation = run(users, [STORED], step)
    assert (invocation.outcomes, stack.items(users)) == (["committed"], [STORED])


@pytest.mark.parametrize(
    ("step", "rivals", "result"),
    [
        (lambda tx: tx.add(A, "visits", 1), {"visits": 5}, {"visits": 6}),
        (lambda tx: tx.add_to_set(A, "tags", ["x"]), {"tags": {"y"}}, {"tags": {"x", "y"}}),
        (lambda tx: tx.append(A, "roles", ["x"]), {"roles": ["y"]}, {"roles": ["y", "x"]}),
    ],
)
def test_what_a_rival_has_just_put_in_the_field_is_kept(run, step, rivals, result):
    def before(stack):
        outside(stack, lambda: stack.seed(users, STORED | rivals))

    stack, _ = run(users, [STORED], lambda tx: (tx.exists(A), step(tx)), before=before)
    assert stack.items(users) == [STORED | result]


@pytest.mark.parametrize(
    "step", [lambda tx: tx.add(A, "tags", 1), lambda tx: tx.add_to_set(A, "full", ["x"])]
)
def test_a_list_is_otherwise_still_a_list(run, step):
    _, invocation = run(users, [STORED | {"full": ["a"]}], step)
    assert invocation.outcomes == ["poison"]
