"""What each kind of read guards, and what is refused because nothing could guard it."""

import copy
import json
import threading
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, TypeAdapter

from onceward import ConditionFailed, Queue, Table
from tests.support import ids, operations, outside, record, transactions

plain = Table("things", key="pk")
versioned = Table("things", key="pk", version="v")
A, B = plain["a"], plain["b"]
OUT = Queue("https://sqs.us-east-1.amazonaws.com/123456789012/out")
CART = {"pk": "a", "apple": 1}
copy_natively = TypeAdapter(dict[str, Any]).dump_python


class Cart(BaseModel):
    apple: int = 0


class Aliased(BaseModel):
    count: int = Field(0, validation_alias=AliasChoices("apple", AliasPath("fruit", "apple")))


class Open(BaseModel, extra="allow"):
    pass


def rival(item):
    return lambda stack: outside(stack, lambda: stack.seed(plain, item))


def declined(tx):
    with pytest.raises(ConditionFailed) as caught:
        tx.add(A, "apple", -100, floor=0)
    return caught.value


def never(argument, idempotency_key):
    pytest.fail("the call was made")


def is_refused(invocation):
    (result,) = invocation.results
    named = "version=" in result.reason and "Model" in result.reason
    return (result.outcome, result.error_type, named) == ("failed", "UsageError", True)


@pytest.mark.parametrize("read", [lambda tx: tx.get(A), lambda tx: declined(tx).item])
def test_a_rivals_change_to_what_native_code_read_runs_the_handler_again(run, read):
    def step(tx):
        tx.update(A, {"n": copy_natively(read(tx))["n"] - 10})

    def before(stack):
        def is_the_update(request):
            return "SET" in str(request.params["TransactItems"][0])

        def hook(request, send):
            stack.seed(plain, CART | {"n": 500})
            return send()

        stack.inject(hook, "TransactWriteItems", when=is_the_update)

    stack, _ = run(plain, [CART | {"n": 100}], step, before=before)
    assert stack.item(plain, "a")["n"] == 490


def test_values_of_every_kind_can_be_guarded(run):
    item = {"s": "", "n": Decimal("1.50"), "b": b"\0", "t": True, "none": None, "l": [], "m": {}}
    item |= {"ss": {"a", "b", "c"}, "ns": {1, 2, 3}, "bs": {b"a", b"b"}, "a.b #c": 1}
    step = lambda tx: tx.put(B, {"found": bool(tx.get(A))})  # noqa: E731
    _, invocation = run(plain, [{"pk": "a", "deep": [{"in": dict(item)}]} | item], step)
    assert invocation.outcomes == ["committed"]
    assert operations(invocation) == ["GetItem", "TransactWriteItems"]


@pytest.mark.parametrize(
    "look",
    [
        lambda item: item.get("pear"),
        lambda item: "pear" in item,
        lambda item: item.pop("pear", 0),
        lambda item: item.setdefault("pear", 0),
    ],
)
def test_an_absent_attribute_that_was_asked_for_is_guarded(run, look):
    def step(tx):
        tx.put(B, {"seen": look(tx.get(A))})

    stack, _ = run(plain, [CART], step, before=rival(CART | {"pear": 1}))
    assert stack.item(plain, "b")["seen"] == 1


def test_native_code_does_not_miss_an_attribute_that_a_batch_mate_adds_when_it_runs_again(run):
    def head(tx):
        if tx.get(plain["stock"])["pears"]:
            tx.update(A, {"pear": 1})

    def follower(tx):
        tx.put(B, {"names": sorted(copy_natively(tx.get(A)))})

    seed, before = [CART, {"pk": "stock", "pears": 0}], rival({"pk": "stock", "pears": 1})
    stack, _ = run(plain, seed, head, follower, before=before, fifo=True)
    assert stack.item(plain, "b")["names"] == ["apple", "pear", "pk"]


@pytest.mark.parametrize(
    ("read", "runs"),
    [
        (lambda tx: tx.get(A)["apple"], 2),
        (lambda tx: declined(tx).item, 2),
        (lambda tx: tx.get(A, Open), 2),
        (lambda tx: tx.get(A, Cart), 1),
        (lambda tx: tx.get(A, Aliased), 1),
        (lambda tx: tx.exists(A), 1),
        (lambda tx: (tx.exists(A), declined(tx)), 1),
    ],
)
def test_only_narrow_reads_ignore_a_change_to_another_attribute(run, read, runs):
    seen = []

    def step(tx):
        tx.exists(A)
        seen.append(read(tx))

    _, invocation = run(plain, [CART | {"n": 1}], step, before=rival(CART | {"n": 2}))
    assert (invocation.outcomes, len(seen)) == (["committed"], runs)


def test_a_model_guards_the_attributes_that_its_aliases_name(run):
    def step(tx):
        tx.put(B, tx.get(A, Aliased))

    stack, _ = run(plain, [{"pk": "a"}], step, before=rival({"pk": "a", "fruit": {"apple": 3}}))
    assert stack.item(plain, "b")["count"] == 3


@pytest.mark.parametrize("table", [plain, versioned], ids=["plain", "versioned"])
def test_exists_guards_nothing_else(run, table):
    def step(tx):
        tx.put(table["b"], {"found": tx.exists(table["a"])}, if_absent=True)

    stack, _ = run(table, [CART | {"v": 1}], step, before=rival({"pk": "a", "v": 2}))
    assert (len(transactions(stack)), stack.item(table, "b")["found"]) == (1, True)


@pytest.mark.parametrize("was_there", [True, False])
@pytest.mark.parametrize("is_async", [True, False])
def test_exists_runs_again_when_a_rival_changes_the_answer(consume, was_there, is_async):
    def handler(message: dict, tx):
        tx.put(B, {"found": tx.exists(A)})

    async def async_handler(message: dict, tx):
        tx.put(B, {"found": await tx.exists(A)})

    def flip():
        if was_there:
            stack.client("dynamodb").delete_item(TableName="things", Key={"pk": {"S": "a"}})
        else:
            stack.seed(plain, CART)

    stack = consume(async_handler if is_async else handler, plain)
    stack.seed(plain, *[CART] * was_there)
    outside(stack, flip)
    stack.send(*ids("m"))
    stack.drain()
    assert stack.item(plain, "b")["found"] is not was_there


def test_exists_sees_what_is_staged(run):
    def first(tx):
        tx.add(A, "n", 1, create=True)
        assert tx.exists(A)

    def second(tx):
        assert tx.exists(A)
        tx.delete(A)
        assert not tx.exists(A)

    _, invocation = run(plain, [], first, second, fifo=True)
    assert invocation.outcomes == ["committed"] * 2


def test_callers_that_only_know_that_an_item_exists_do_not_wait_for_each_other(consume):
    together = threading.Barrier(3, timeout=10)

    def handler(message: dict, tx):
        if tx.exists(A):
            tx.add(A, "apple", 1)
            tx.call("charge", lambda idempotency_key: together.wait())

    stack = consume(handler, plain, options={"concurrency": 3})
    stack.seed(plain, CART)
    stack.send(*ids("x", "y", "z"))
    assert stack.deliver().outcomes == ["committed"] * 3
    assert stack.item(plain, "a")["apple"] == 4


def delete_first(tx):
    cart = tx.get(A)
    tx.delete(A)
    tx.put(B, {"lines": list(cart)})


def replace_after_a_decline(tx):
    failure = declined(tx)
    tx.put(A, {})
    tx.put(B, {"was": failure.item})


def swallow(tx):
    cart = tx.get(A)
    tx.delete(A)
    with pytest.raises(Exception, match="version="):
        dict(cart)


@dataclass
class Order:
    lines: dict


USES = [dict, list, len, str, json.dumps, copy.deepcopy, lambda cart: cart == CART]


@pytest.mark.parametrize(
    "step",
    [
        *(lambda tx, use=use: (use(copyable(tx)), tx.delete(A)) for use in USES),
        lambda tx: (tx.put(B, Order(tx.get(A))), tx.delete(A)),
        lambda tx: (list(tx.get(A)), tx.delete(A), tx.put(A, {})),
        lambda tx: (tx.get(A, Open), tx.delete(A)),
        lambda tx: (dict(declined(tx).item), tx.delete(A)),
        lambda tx: (tx.publish(OUT, tx.get(A)), tx.delete(A)),
        lambda tx: (cart := tx.get(A), tx.delete(A), tx.call("ship", never, cart)),
        delete_first,
        replace_after_a_decline,
        swallow,
    ],
)
def test_deleting_an_item_that_was_read_whole_is_refused(run, step):
    stack, invocation = run(plain, [CART], step)
    assert is_refused(invocation)
    assert stack.items(plain) == [CART]


def test_counting_an_items_attributes_has_it_read_again(run):
    def step(tx):
        cart = tx.get(A)
        stacks[0].seed(plain, CART | {"pear": 1})
        tx.put(B, {"count": len(cart)})

    stacks = []
    stack, _ = run(plain, [CART], step, before=stacks.append)
    assert stack.item(plain, "b")["count"] == 3


def copyable(tx):
    cart = tx.get(A)
    cart["apple"] = 1  # JSON has no Decimal
    return cart


@pytest.mark.parametrize(
    "step",
    [
        lambda tx: (tx.get(A)["apple"], tx.delete(A)),
        lambda tx: (tx.get(A) in (None, ""), tx.delete(A)),
        lambda tx: (tx.put(B, {"n": tx.get(A)["apple"]}), tx.delete(A), tx.delete(B)),
        lambda tx: (tx.get(A), tx.delete(A), tx.put(A, {}), tx.delete(A)),
        lambda tx: (tx.put(B, tx.get(A, Cart)), tx.delete(A), tx.delete(B)),
        lambda tx: (tx.exists(A), tx.delete(A), tx.delete(B)),
        lambda tx: (declined(tx), tx.delete(A), tx.delete(B)),
        lambda tx: (tx.get(A, Cart), tx.put(A, {}), tx.delete(A), tx.delete(B)),
        lambda tx: (tx.get(A), tx.put(A, {}), tx.delete(A)),
        lambda tx: (tx.put(A, {}), dict(tx.get(A)), tx.delete(A)),
        lambda tx: (tx.delete(A), tx.get(B), tx.add(B, "n", 1, create=True), move(tx, B)),
    ],
)
def test_other_deletes_are_allowed(run, step):
    stack, invocation = run(plain, [CART], step)
    assert (invocation.outcomes, stack.items(plain)) == (["committed"], [])


def move(tx, item):
    dict(tx.get(item))
    tx.delete(item)


def test_a_delete_that_was_rolled_back_does_not_count(run):
    def step(tx):
        cart = tx.get(A)
        with pytest.raises(KeyError), tx.savepoint():
            tx.delete(A)
            raise KeyError
        tx.put(B, {"was": cart})

    assert run(plain, [CART], step)[1].outcomes == ["committed"]


def test_an_item_that_native_code_may_have_copied_is_read_again_before_its_delete(run):
    stacks = []

    def step(tx):
        tx.put(B, {"was": copy_natively(tx.get(A))})
        tx.delete(A)
        stacks[0].seed(plain, CART | {"pear": 1})

    stack, _ = run(plain, [CART], step, before=stacks.append)
    assert stack.items(plain) == [{"pk": "b", "was": CART | {"pear": 1}}]


def test_with_a_version_an_item_can_be_copied_natively_and_deleted(run):
    def step(tx):
        tx.put(versioned["b"], {"was": sorted(copy_natively(tx.get(versioned["a"])))})
        tx.delete(versioned["a"])

    stack, _ = run(versioned, [CART | {"v": 1}], step, before=rival(CART | {"v": 2, "pear": 1}))
    assert stack.items(plain) == [{"pk": "b", "v": 1, "was": ["apple", "pear", "pk", "v"]}]


def test_a_row_of_a_query_can_be_copied_and_deleted_as_its_counter_guards_it(consume):
    shop = Table("shop", key="pk", sort_key="sk", queried=True)

    def handler(message: dict, tx):
        if message["id"] == "add":
            return tx.update(shop["c", "cart"], {"pear": 1})
        (cart,) = tx.query(shop, "c")
        tx.put(shop["d", "order"], {"lines": sorted(cart)})
        return tx.delete(shop["c", "cart"])

    stack = consume(handler, shop)
    stack.seed(shop, {"pk": "c", "sk": "cart"})
    stack.send(*ids("check out"))
    outside(stack, lambda: stack.invoke("test", {"Records": [record(stack, "add", 1)]}))
    stack.drain()
    assert stack.items(shop) == [{"pk": "d", "sk": "order", "lines": ["pear", "pk", "sk"]}]


def wide(count):
    return {f"day{n}": 1 for n in range(count)}


@pytest.mark.parametrize(
    ("width", "step"),
    [
        (149, lambda tx: (tx.get(A), tx.call("charge", never, 1))),
        (149, lambda tx: declined(tx).item),
        (0, lambda tx: [tx.get(A).get(name) for name in wide(140)]),
        (0, lambda tx: tx.update(A, wide(600))),
        (0, lambda tx: (tx.get(A), tx.put(A, wide(600)))),
        (150, lambda tx: [tx.add(A, name, -1, floor=0) for name in wide(150)]),
    ],
)
def test_what_is_too_wide_to_guard_is_refused(run, width, step):
    stack, invocation = run(plain, [CART | wide(width)], step)
    assert is_refused(invocation)
    assert stack.items(plain) == [CART | wide(width)]


@pytest.mark.parametrize(
    ("width", "step"),
    [
        (148, lambda tx: tx.update(A, {"apple": tx.get(A)["apple"] + 1})),
        (400, lambda tx: tx.update(A, {"apple": tx.get(A, Cart).apple + 1})),
        (400, lambda tx: (tx.exists(A), declined(tx), tx.add(A, "apple", 1))),
        (0, lambda tx: tx.update(A, {"apple": 2} | {("m", name): 1 for name in wide(600)})),
    ],
)
def test_what_can_be_guarded_is_not(run, width, step):
    stack, _ = run(plain, [CART | {"m": {}} if not width else CART | wide(width)], step)
    assert stack.item(plain, "a")["apple"] == 2


def test_a_new_item_can_have_any_width(run):
    stack, _ = run(plain, [], lambda tx: tx.update(A, wide(600), create=True))
    assert stack.items(plain) == [{"pk": "a"} | wide(600)]


@pytest.mark.parametrize("mate_fails", [False, True])
def test_a_version_guards_a_wide_item(run, mate_fails):
    def mate(tx):
        tx.put(versioned["taken"], {}, if_absent=True)
        tx.update(versioned["a"], {"day399": 1})

    def total(tx):
        item = tx.get(versioned["a"])
        tx.put(versioned["b"], {"n": sum(item[name] for name in wide(400))})

    item = {"pk": "a", "v": 1} | wide(400)
    steps, before = [mate] * mate_fails + [total], rival(item | {"v": 2, "day398": 2})
    stack, _ = run(versioned, [item, {"pk": "taken"}], *steps, before=before)
    assert stack.item(versioned, "b")["n"] == 401


def test_an_item_can_be_looked_at_after_its_run(run):
    kept = []
    run(plain, [CART], lambda tx: (kept.extend([declined(tx), tx.get(A)]), tx.delete(A)))
    assert dict(kept[-2].item) == dict(kept[-1]) == CART
