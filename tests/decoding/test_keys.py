"""Rule 3, and the mistakes that fail at import."""

from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr

from onceward import Bus, Consumer, Queue, SetupError, Table, Topic
from onceward._aws import sdk
from tests.scenarios.test_keys_and_types import Payment, pay
from tests.support import count, items, receipts, value


@pytest.mark.parametrize(
    "key",
    [
        "[tenant, id]",
        "{t: tenant, i: id}",
        "join('#', [tenant, id])",
        "join('#', [tenant, to_string(id)])",
        "to_string([tenant, id])",
    ],
)
@pytest.mark.parametrize("rest", [{}, {"id": None}, {"id": ""}])
def test_so_is_one_without_a_part_of_it(consume, key, rest):
    stack = consume(count, key=key)
    stack.send({"tenant": "t", **rest}, {"tenant": "t", "id": "1"})
    assert stack.deliver().outcomes == ["poison", "committed"]


class Generated(BaseModel):
    id: UUID = Field(default_factory=uuid4)


@dataclass
class GeneratedData:
    id: UUID = field(default_factory=uuid4)


@pytest.mark.parametrize("kind", [Generated, GeneratedData])
def test_a_default_is_not_a_key(consume, kind):
    def handler(message: kind, tx):
        tx.put(items[message.id], {})

    stack = consume(handler)
    key = uuid4()
    stack.send({}, {"id": str(key)}, {"id": str(key).upper()})
    assert stack.deliver().outcomes == ["poison", "committed", "duplicate"]


def test_a_new_field_with_a_default_changes_no_fingerprint(consume):
    class Later(Payment):
        currency: str = "EUR"

    def later(payment: Later, tx):
        pay(payment, tx)

    hashes = []
    for handler in (pay, later):
        stack = consume(handler)
        stack.send({"id": 1})
        stack.drain()
        hashes += [(receipt["id"], receipt["validation"]) for receipt in receipts(stack)]
    assert hashes[0] == hashes[1]


def test_a_handler_that_changes_its_message_changes_nothing_else(consume):
    def handler(message: dict, tx):
        last = message["list"].pop()
        tx.get(items["other"])  # so that it runs twice
        tx.add(items["total"], "n", last, create=True)

    stack = consume(handler)
    stack.send(*({"id": name, "list": [10, 1]} for name in "aba"))
    assert stack.drain()[0].outcomes == ["committed", "committed", "duplicate"]
    assert value(stack) == 2


def test_keys_reach_aliases_and_nested_models(consume):
    class Line(BaseModel):
        sku_id: str = Field(alias="skuId")

    class Order(BaseModel):
        order_id: str = Field(alias="orderId")
        lines: list[Line]

    def handler(order: Order, tx):
        pass

    found = []
    for key in ("[orderId, lines[0].skuId]", "[order_id, lines[0].sku_id]"):
        stack = consume(handler, key=key)
        stack.send({"orderId": "o", "lines": [{"skuId": "s"}]})
        stack.drain()
        found += [receipt["id"] for receipt in receipts(stack)]
    assert found[0] == found[1]


def generator(message: dict, tx):
    yield


def unannotated(message, tx): ...
def one_parameter(message: dict): ...
def undefined(message: "Missing", tx): ...  # noqa: F821
def unparseable(message: Consumer, tx): ...
def text(message: str, tx): ...


def register(function, **settings):
    return lambda: Consumer("c").handler(**{"key": "id", **settings})(function)


def register_two(first, second):
    consumer = Consumer("c")
    for kind in (first, second):
        consumer.handler(key="id", type=kind)(pay)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (register(generator), "must not yield"),
        (register(unannotated), "annotate message"),
        (register(one_parameter), "two parameters"),
        (register(undefined), "define the message's type above"),
        (register(unparseable), "cannot parse"),
        (register(text), "text has no fields"),
        (register(pay, key="order_id"), "Its fields are: id, amount"),
        (register(pay, fingerprint="ammount"), "'ammount', which Payment lacks"),
        (register(pay, key="order-id"), "not a JMESPath expression"),
        (register(pay, key=""), "not a JMESPath expression"),
        (register(pay, key="'id'"), "the same for every message"),
        (register(pay, key="messageid()"), "does not exist"),
        (register(pay, type=""), "type= takes a string"),
        (lambda: register_two(None, None), "give the new one a type="),
        (lambda: register_two("a", "a"), "two handlers"),
        (lambda: Consumer("a#b"), "no space or '#'"),
        (lambda: Consumer("c", poison=("KeyError",)), "exception types"),
        (lambda: Consumer("c", poison=int), "exception types"),
        (lambda: Consumer(5), "a consumer's name"),
        (lambda: Consumer("c", max_age=60), "timedelta"),
        (lambda: Consumer("c", keep_receipts=timedelta(0)), "timedelta"),
        (lambda: Consumer("c")({}, None), "has no handler"),
        (lambda: Table("", key="id"), "table's name"),
        (lambda: Table("orders", key="id", sort_key="id"), "key attributes"),
        (lambda: Queue("arn:aws:sqs:eu-west-1:1:q"), "queue's URL"),
        (lambda: Topic("events"), "topic's ARN"),
        (lambda: Bus("b", source="aws.s3"), "'aws.'"),
    ],
)
def test_a_mistake_in_setting_up_says_how_to_fix_it(onceward, mistake, advice):
    with pytest.raises(SetupError) as raised:
        mistake()
    assert advice in str(raised.value)


def test_the_table_must_be_named(monkeypatch):
    monkeypatch.delenv("IDEMPOTENCY_TABLE", raising=False)
    with pytest.raises(SetupError, match="IDEMPOTENCY_TABLE"):
        Consumer("c")


def test_secret_keys_differ(consume):
    class Voucher(BaseModel):
        id: SecretStr

    def handler(voucher: Voucher, tx):
        count({}, tx)

    stack = consume(handler)
    stack.send({"id": "one"}, {"id": "two"}, {"id": "one"})
    assert stack.deliver().outcomes == ["committed", "committed", "duplicate"]


def test_a_fingerprint_names_fields_as_the_body_does(consume):
    class Aliased(BaseModel):
        id: str
        amount_cents: int = Field(alias="amountCents")

    def handler(message: Aliased, tx): ...

    with pytest.raises(SetupError, match="amountCents"):
        consume(handler, fingerprint="amount_cents")


def test_a_fingerprint_finds_an_aliased_field_under_its_own_name_too(consume):
    class Either(BaseModel, populate_by_name=True):
        id: str
        amount_cents: int = Field(alias="amountCents")

    def handler(message: Either, tx): ...

    stack = consume(handler, fingerprint="[id, amountCents]")
    stack.send(
        *(
            {"id": "a", n: c}
            for n, c in [("amount_cents", 5), ("amountCents", 5), ("amount_cents", 9)]
        )
    )
    assert stack.deliver().outcomes == ["committed", "duplicate", "poison"]


@pytest.mark.parametrize("fingerprint", ["ammount", "[a, b]", "{a: a}"])
def test_a_fingerprint_that_finds_nothing_hides_no_reuse(consume, fingerprint):
    stack = consume(count, fingerprint=fingerprint)
    stack.send(*({"id": 1, "amount": amount} for amount in (5, 5, 6)))
    assert stack.deliver().outcomes == ["committed", "duplicate", "poison"]


def test_strict_models_take_json_and_lose_no_digit(consume):
    class Strict(BaseModel, strict=True):
        id: UUID
        amount: Decimal
        ratio: float = 0

    def handler(message: Strict, tx):
        tx.put(items[message.id], {"n": message.amount})

    stack = consume(handler)
    bodies = [
        '0.1, "ratio": 1.5',
        "12345678.901234567",
        "0.10000000000000000001",
        '1, "ratio": "1"',
    ]
    stack.send(*(f'{{"id": "{UUID(int=i)}", "amount": {rest}}}' for i, rest in enumerate(bodies)))
    assert stack.deliver().outcomes == ["committed", "committed", "poison", "poison"]
    assert [str(item["n"]) for item in stack.items(items)] == ["0.1", "12345678.901234567"]


def test_on_lambda_the_client_is_made_during_start_up(onceward, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_INITIALIZATION_TYPE", "on-demand")
    monkeypatch.setattr(sdk, "client", (made := []).append)
    assert (Consumer("c").table, made) == ("idempotency", ["dynamodb"])
