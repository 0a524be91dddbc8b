"""What a handler holds is stored, published and kept as a call's result, or refused by name."""

import io
import json
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Network
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pytest
from boto3.dynamodb.conditions import Attr
from boto3.dynamodb.types import TypeSerializer
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    HttpUrl,
    Json,
    PlainSerializer,
    RootModel,
    SecretStr,
    TypeAdapter,
    computed_field,
    create_model,
)
from typing_extensions import TypedDict

from onceward import InvalidEffect
from onceward._core.calls import call_results
from onceward._json import exact_json
from onceward._outbox.publishing import _body as published
from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.api import wire
from onceward._stores.dynamodb.staging.snapshot import Snapshot
from onceward.testing import load
from tests.support import items


class Status(str, Enum):  # noqa: UP042
    OPEN = "open"


class Level(IntEnum):
    HIGH = 2


class Line(BaseModel, frozen=True):
    sku: str
    qty: int


class Point(NamedTuple):
    x: float
    y: float


class Tag(TypedDict):
    raw: bytes


@dataclass
class Box:
    content: Any


class Shouted(str):
    def __str__(self):
        return "!"


CASES = [
    (RootModel[list[Line]], [{"sku": "a", "qty": 1}]),
    (RootModel[int], 3),
    (HttpUrl, "https://example.com/a"),
    (float, 0.1),
    (float, 1e45),
    (Decimal, "12345678901234567890.123456789012345678"),
    (set[str], []),
    (set[float], [0.1, 2]),
    (set[int | str], [1, "a"]),
    (frozenset[bool], [True]),
    (frozenset[Line], [{"sku": "a", "qty": 1}]),
    (set[tuple[int, int]], [(1, 2)]),
    (set[bytes], [b"a"]),
    (dict[int, int], {2026: 1}),
    (dict[Status, Level], {"open": 2}),
    (dict[Level, bool], {2: True}),
    (dict[bool, None], {True: None}),
    (dict[date, UUID], {"2027-01-01": UUID(int=1)}),
    (Literal[1, 2], 2),
    (datetime, datetime(2027, 1, 1, tzinfo=UTC)),
    (timedelta, timedelta(days=-1, microseconds=3)),
    (Path, "/a"),
    (PurePosixPath, "/a"),
    (IPv4Address, "192.0.2.1"),
    (IPv6Network, "2001:db8::/32"),
    (Fraction, "1/3"),
    (Point, (0.1, 2)),
    (deque[int], [1, 2]),
    (Tag, {"raw": b"a"}),
    (Box, {"content": "a"}),
]


def read_back(record):
    given = values.fields(record).items()
    typed = {name: wire.to_wire(values.stored(value, name)) for name, value in given}
    return Snapshot(wire.from_wire(typed), lambda names: None)


def kept(result, annotation):
    def function(): ...

    function.__annotations__["return"] = annotation
    stored = json.loads(json.dumps(call_results.dump(result, function)))
    return call_results.load(stored, function)


@pytest.mark.parametrize(("kind", "given"), CASES)
def test_what_is_written_validates_back(kind, given):
    model = create_model("Holder", top=kind, deep=dict[str, list[kind]])
    record = model(top=given, deep={"a": [given]})
    assert model.model_validate(read_back(record)) == record
    assert model.model_validate_json(published(record)) == record
    assert kept(record, model) == record
    bare, adapter = record.top, TypeAdapter(kind)
    assert adapter.validate_python(read_back({"it": bare})["it"]) == bare
    assert adapter.validate_python(exact_json.decode(published([bare]))[0]) == bare


def test_a_handler_stores_an_ordinary_model(consume):
    class Order(BaseModel):
        id: str
        lines: RootModel[list[Line]]
        ratio: float
        tags: set[str] = set()

    def handler(order: Order, tx):
        tx.put(items["a"], {"lines": order.lines, "order": order})

    stack = consume(handler)
    lines = [{"sku": "a", "qty": 1}]
    stack.send({"id": "a", "lines": lines, "ratio": 0.1})
    stack.drain()
    order = {"id": "a", "lines": lines, "ratio": Decimal("0.1"), "tags": []}
    assert stack.item(items, "a") == {"pk": "a", "lines": lines, "order": order}


def test_a_models_own_rules_apply():
    class Price(BaseModel):
        net_cents: int = Field(alias="netCents")
        token: Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)]

        @computed_field
        def gross(self) -> int:
            return self.net_cents * 2

    price = Price(netCents=1, token="t")
    assert read_back(price) == {"net_cents": 1, "token": "t", "gross": 2}
    assert Price.model_validate(read_back(price), by_name=True) == price
    assert published(price) == '{"netCents":1,"token":"t","gross":2}'


def test_keys_and_subclasses_are_written_as_their_values():
    data = {Status.OPEN: Shouted("a"), True: Level.HIGH, None: 0.5, Shouted("k"): {Decimal(1)}}
    assert published(data) == '{"open":"a","true":2,"null":0.5,"k":[1]}'
    assert read_back(data) == {"open": "a", "true": 2, "null": Decimal("0.5"), "k": {1}}


class Anything(BaseModel):
    it: Any


@pytest.mark.parametrize("write", [read_back, published])
@pytest.mark.parametrize("wrap", [lambda it: {"it": [it]}, Box, lambda it: Anything(it=it)])
@pytest.mark.parametrize(
    ("value", "name"),
    [
        (io.BytesIO(b"a"), "stream or iterator"),
        (iter([1]), "stream or iterator"),
        (SecretStr("s"), "SecretStr"),
        ({1: "a", "1": "b"}, "two keys"),
        ({(1, 2): "a"}, "key of type tuple"),
        (object(), "type object"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(write, wrap, value, name):
    with pytest.raises(InvalidEffect, match=name):
        write(wrap(value))


def test_nan_never_becomes_null():
    class Reading(BaseModel):
        level: float

    class Spelt(Reading, ser_json_inf_nan="strings"): ...

    for write in (read_back, published):
        with pytest.raises(InvalidEffect, match="finite"):
            write(Reading(level="nan"))
    assert published(Spelt(level="nan")) == published({"level": float("nan")}) == '{"level":"NaN"}'


def test_a_counter_takes_no_float():
    with pytest.raises(InvalidEffect, match="not float"):
        values.number(0.1, "n")


def test_a_large_number_is_read_and_written_at_any_depth():
    long = "1" + "0" * 45
    item = wire.from_wire({"m": {"M": {"l": {"L": [{"N": long}, {"NS": [long]}]}}}})
    assert item == {"m": {"l": [10**45, {10**45}]}}
    assert wire.from_wire({"m": wire.to_wire(item["m"])}) == item
    assert wire.from_wire(TypeSerializer().serialize(item)["M"]) == item
    assert Condition.of(Attr("m").attribute_type("M")).holds(item)


class Token(BaseModel):
    renamed: int = Field(default=0, serialization_alias="Renamed")
    hidden: str = Field(default="", exclude=True)


class Sealed(BaseModel, extra="forbid"):
    parsed: Json[list[int]]
    secret: SecretStr

    @computed_field
    def count(self) -> int:
        return len(self.parsed)


@pytest.mark.parametrize("result", [Token(renamed=1, hidden="h"), Sealed(parsed="[1]", secret="s")])
def test_a_result_comes_back_whole(result):
    assert kept(result, type(result)) == result


def test_a_result_that_would_come_back_changed_is_refused():
    class Doubling(BaseModel):
        n: Annotated[int, AfterValidator(lambda n: n * 2)]

    class Lazy(BaseModel):
        numbers: Iterable[int]

    for result in (Doubling(n=1), Lazy(numbers=[1])):
        with pytest.raises(ValueError, match="cannot be kept"):
            kept(result, type(result))
    with pytest.raises(ValueError, match="cannot be kept"):
        kept({"line": Line(sku="a", qty=1)}, dict)


def test_an_undo_gets_the_result_as_it_is_annotated():
    def call() -> Line: ...
    def typed(line: Line, *, idempotency_key): ...
    def untyped(line, *, idempotency_key): ...

    for result in (Line(sku="a", qty=1), {"sku": "a", "qty": 1}):
        stored = call_results.dump(result, call)
        assert call_results.load_for(stored, typed) == Line(sku="a", qty=1)
        assert call_results.load_for(stored, untyped) == {"sku": "a", "qty": 1}


def test_the_manuals_example(onceward, tmp_path):
    page = (Path(__file__).parents[2] / "docs/values.md").read_text()
    (tmp_path / "catalogue.py").write_text(page.split("```python\n")[1].split("```")[0])
    app = load(tmp_path / "catalogue.py")
    stack = onceward(app)
    product = {"sku": "a", "page": "https://example.com/", "weight": 0.1}
    for change, tags in enumerate([[], ["new"], ["red"]]):
        stack.send(product | {"change_id": str(change), "tags": tags})
        stack.drain()
    assert stack.item(app.products, "a")["tags"] == {"new", "red"}
