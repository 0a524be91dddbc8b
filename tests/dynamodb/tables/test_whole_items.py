"""Versions, models, and items with more attributes than an expression has room for."""

from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel, ConfigDict, Field, model_validator

from onceward import Table
from tests.support import items, operations, outside

plain = Table("things", key="pk")
versioned = Table("things", key="pk", version="v")
A, ORDER = versioned["a"], versioned["order"]


def rival(item):
    return lambda stack: outside(stack, lambda: stack.seed(plain, item))


def check_out(tx):
    tx.put(ORDER, {"lines": sorted(tx.get(A).keys() - {"pk", "v"})}, if_absent=True)
    tx.delete(A)


def test_every_message_that_writes_adds_one(run):
    stack, _ = run(
        versioned,
        [],
        lambda tx: tx.put(A, {"n": 1, "v": 70}),
        lambda tx: (tx.add(A, "n", 1), tx.append(A, "l", [1])),
        lambda tx: tx.put(A, dict(tx.get(A))),
        lambda tx: tx.update(A, dict(tx.get(A))),
        lambda tx: (tx.delete(A), tx.update(A, {"n": 9}, create=True)),
        lambda tx: tx.get(A)["n"],
    )
    assert stack.items(versioned) == [{"pk": "a", "n": 9, "v": 5}]


@pytest.mark.parametrize("step", [lambda tx: tx.add(A, "v", 1), lambda tx: tx.update(A, {"v": 7})])
def test_a_handler_cannot_set_the_version(run, step):
    _, invocation = run(versioned, [{"pk": "a", "v": 1}], step)
    assert "every write adds 1" in invocation.results[0].reason


def test_a_row_from_a_query_can_be_written_back(run):
    shop = Table("shop", key="pk", sort_key="sk", version="v", queried=True)

    def step(tx):
        tx.update(shop["a", "b"], tx.query(shop, "a")[0] | {"n": 1})

    stack, _ = run(shop, [{"pk": "a", "sk": "b", "v": 1}], step, step)
    assert stack.items(shop) == [{"pk": "a", "sk": "b", "v": 3, "n": 1}]


def test_a_version_guards_the_whole_item_with_no_second_read(run):
    _, invocation = run(versioned, [{"pk": "a", "v": 1, "apple": 1}], check_out)
    assert operations(invocation) == ["GetItem", "TransactWriteItems"]


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ({"v": 1}, {"v": 2, "apple": 1, "pear": 1}),
        ({}, {"v": 1, "apple": 1, "pear": 1}),
        ({"v": 1}, {"v": 1, "pear": 1}),
    ],
)
def test_a_line_added_at_the_last_moment_or_in_a_new_cart_is_not_lost(run, was, now):
    seed = [{"pk": "a", "apple": 1} | was]
    stack, _ = run(versioned, seed, check_out, before=rival({"pk": "a"} | now))
    assert "pear" in stack.item(versioned, "order")["lines"]


def test_a_rivals_version_cannot_stand_in_for_that_of_a_mate_that_failed(run):
    def add_fig(tx):
        tx.put(versioned["taken"], {}, if_absent=True)
        tx.update(A, {"fig": 1})

    seed = [{"pk": "a", "v": 1}, {"pk": "taken"}]
    before = rival({"pk": "a", "v": 2, "fig": 1, "pear": 1})
    stack, _ = run(versioned, seed, add_fig, check_out, before=before)
    assert stack.item(versioned, "order")["lines"] == ["fig", "pear"]


WIDE = {f"a{n}": n for n in range(60)}
DOUBLED = {name: 2 * n for name, n in WIDE.items()}


def double(tx, item):
    tx.put(item, {name: 2 * n for name, n in tx.get(item).items() if name in WIDE})


@pytest.mark.parametrize("table", [plain, versioned], ids=["plain", "versioned"])
@pytest.mark.parametrize(
    "step",
    [
        double,
        lambda tx, item: tx.update(item, DOUBLED),
        lambda tx, item: [tx.add(item, name, n, floor=0) for name, n in WIDE.items()],
    ],
)
def test_all_attributes_of_a_wide_item_can_change_only_with_a_version(run, shrink, table, step):
    shrink(expression_bytes=200)  # moto is slow at the real size
    stack, invocation = run(table, [{"pk": "a"} | WIDE], lambda tx: step(tx, table["a"]))
    if table.version:
        assert stack.item(table, "a") == {"pk": "a", "v": 1} | DOUBLED
    else:
        assert stack.item(table, "a") == {"pk": "a"} | WIDE
        assert "version=" in invocation.results[0].reason


def test_an_update_too_long_for_an_expression_keeps_what_a_rival_has_just_stored(run):
    changes = {f"b{n}": n for n in range(600)}
    before = rival({"pk": "a", "v": 2, "other": 1})
    stack, _ = run(
        versioned, [{"pk": "a", "v": 1}], lambda tx: tx.update(A, changes), before=before
    )
    assert stack.item(versioned, "a") == {"pk": "a", "v": 3, "other": 1} | changes


class Account(BaseModel):
    model_config = ConfigDict(strict=True)
    opened: date
    cents: int = Field(alias="balance")
    frozen: bool = False


@dataclass
class Record:
    opened: date
    balance: int
    frozen: bool = False


class Migrating(BaseModel):
    frozen: bool

    @model_validator(mode="before")
    @classmethod
    def renamed(cls, item):
        return {"frozen": item["locked"]}


STORED = {"pk": "a", "opened": "2020-01-02", "balance": 5, "locked": False}


@pytest.mark.parametrize(
    ("model", "change", "runs"),
    [
        (Account, {"frozen": True}, 2),
        (Account, {"balance": 6}, 2),
        (Account, {"locked": True}, 1),
        (Record, {"frozen": True}, 2),
        (Record, {"locked": True}, 1),
        (Migrating, {"locked": True}, 2),
    ],
)
def test_a_model_guards_what_it_could_read_even_if_absent(run, model, change, runs):
    seen = []

    def step(tx):
        seen.append(tx.get(plain["a"], model))

    _, invocation = run(plain, [STORED], step, before=rival(STORED | change))
    assert (invocation.outcomes, len(seen), type(seen[0])) == (["committed"], runs, model)
    assert runs == 1 or seen[0] != seen[1]


def test_a_model_reads_back_as_it_was_put(run):
    account, seen = Account(opened=date(2020, 1, 2), balance=5), []

    def read(tx):
        seen[:] = tx.get(plain["a"], Account), tx.get(plain["b"], Account)

    run(plain, [], lambda tx: tx.put(plain["a"], account), read)
    assert seen == [account, None]


def test_an_item_that_the_model_rejects_is_retried_and_not_quoted(run):
    _, invocation = run(
        plain, [STORED | {"balance": "secret"}], lambda tx: tx.get(plain["a"], Account)
    )
    assert invocation.outcomes == ["failed"]
    assert "secret" not in invocation.results[0].reason


def test_a_native_read_does_not_rest_on_the_write_of_a_batch_mate_that_is_a_duplicate(consume):
    """No guard says that an attribute is absent unless the handler was seen to ask for it."""

    def handler(message: dict, tx):
        if message["id"] == "empty":
            tx.put(items["cart"], {})
        else:
            tx.put(items["order"], dict(dict.items(tx.get(items["cart"]))) | {"pk": "order"})

    stack = consume(handler)
    stack.send({"id": "empty"})
    stack.drain()
    stack.seed(items, {"pk": "cart", "apples": 2})
    stack.send({"id": "empty"}, {"id": "order"})
    assert stack.deliver().outcomes == ["duplicate", "committed"]
    assert stack.item(items, "order") == {"pk": "order", "apples": 2}
