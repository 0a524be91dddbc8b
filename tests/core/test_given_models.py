"""Models and dataclasses that are handed to `process`, or that `decode` gives."""

import dataclasses
import itertools
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr, field_validator, model_validator

from onceward import Consumer
from onceward.errors import InvalidMessage, KeyReused
from tests.support import items, value


class Plain(BaseModel):
    id: str
    n: int = 1


class Aliased(BaseModel):
    id: str
    n: int = Field(1, validation_alias="Quantity")


class Renamed(BaseModel):
    id: str
    n: int = Field(1, serialization_alias="quantity")


class Excluded(BaseModel):
    id: str
    n: int = Field(1, exclude=True)


class Converted(BaseModel):
    id: str
    n: int

    @field_validator("n", mode="before")
    @classmethod
    def to_cents(cls, euros):
        return euros * 100


class ConvertedAfter(BaseModel):
    id: str
    n: int

    @model_validator(mode="after")
    def to_cents(self):
        self.n *= 100
        return self


@dataclasses.dataclass
class ConvertedRow:
    id: str
    n: int

    def __post_init__(self):
        self.n *= 100


class Wrapper(BaseModel):
    id: str
    inner: list[ConvertedAfter]


ODD = [
    Aliased(id="a", Quantity=5),
    *(kind(id="a", n=5) for kind in (Renamed, Excluded, Converted, ConvertedAfter, ConvertedRow)),
]


def taking(kind, read=lambda message: message.n):
    def handler(message: kind, tx):
        tx.add(items["total"], "n", read(message), create=True)

    return handler


@pytest.fixture
def api(consume):
    stack = consume(taking(dict))

    def made(handler, key="id", name="test", **options):
        consumer = Consumer(name)
        consumer.handler(key=key, **options)(handler)
        return consumer.process

    made.total = lambda: value(stack)
    return made


@pytest.mark.parametrize("given", ODD, ids=lambda given: type(given).__name__)
def test_the_handler_gets_the_values_that_a_model_holds(api, given):
    kind = type(given)
    for number, annotation in enumerate([kind, Annotated[kind | None, Field()], Plain]):
        api(taking(annotation), name=f"test{number}")(given)
    assert api.total() == 3 * given.n


def test_so_it_does_from_decode_which_may_reuse_its_model(consume):
    def decode(body):
        row = Converted(id="", n=5)
        for row.id in body:
            yield row

    stack = consume(taking(Converted), options={"decode": decode})
    stack.send("ab")
    assert (stack.deliver().outcomes, value(stack)) == (["committed"], 1000)


def test_so_it_does_for_a_model_inside_plain_data(api):
    api(taking(Wrapper, lambda message: message.inner[0].n))(
        {"id": "a", "inner": [ConvertedAfter(id="b", n=5)]}
    )
    assert api.total() == 500


@pytest.mark.parametrize("exclude", [False, True])
def test_so_it_does_for_a_secret_which_also_counts_in_the_fingerprint(api, exclude):
    class Card(BaseModel):
        id: str
        pin: SecretStr = Field(exclude=exclude)

    process = api(taking(Card, lambda card: int(card.pin.get_secret_value())))
    assert (process(Card(id="a", pin="1234")), api.total()) == ("committed", 1234)
    assert process({"id": "a", "pin": "1234"}) == "duplicate"
    with pytest.raises(KeyReused):
        process(Card(id="a", pin="9999"))


def test_a_tag_can_be_part_of_a_key_but_no_other_default_can(api):
    class Refund(BaseModel):
        type: Literal["refund"] = "refund"
        id: str = "unknown"
        n: int = 1

    process = api(taking(Refund), key="[type, id]")
    assert process(Refund(id="a")) == "committed"
    with pytest.raises(InvalidMessage, match="lacks its key"):
        process(Refund())


def test_another_class_may_convert_a_field_for_the_first_time(api):
    api(taking(Converted))(Plain(id="a", n=5))
    assert api.total() == 500


def test_each_run_has_its_own_copy(api):
    def handler(message: Plain, tx):
        message.n += 1

    api(handler)(given := Plain(id="a"))
    assert given.n == 1


def test_a_check_in_the_handlers_annotation_still_runs(api):
    def refuse(message):
        raise ValueError

    with pytest.raises(InvalidMessage):
        api(taking(Annotated[Plain, AfterValidator(refuse)]))(Plain(id="a"))


@pytest.mark.parametrize("fingerprint", [None, "[id, n]"])
@pytest.mark.parametrize("kind", [Excluded, Renamed])
def test_a_field_counts_in_the_fingerprint_however_it_is_written(api, kind, fingerprint):
    process = api(taking(kind), fingerprint=fingerprint)
    assert [process(kind(id="a", n=5)) for _ in range(2)] == ["committed", "duplicate"]
    with pytest.raises(KeyReused):
        process(kind(id="a", n=900))


def test_a_default_that_was_changed_in_place_counts(api):
    class Money(BaseModel):
        cents: int = 0

    class Bill(BaseModel):
        total: Money = Money()

    class Order(BaseModel):
        id: str
        bill: Bill = Field(default_factory=Bill)

    process = api(taking(Order, lambda order: order.bill.total.cents))
    assert [process(Order(id="b")), process({"id": "b"})] == ["committed", "duplicate"]
    first, second = Order(id="a"), Order(id="a")
    first.bill.total.cents, second.bill.total.cents = 5, 900
    process(first)
    with pytest.raises(KeyReused):
        process(second)


@dataclasses.dataclass
class Pay:
    id: str
    n: int = dataclasses.field(default_factory=lambda: 0)


@pytest.mark.parametrize("kind", [Pay, dict])
def test_every_field_of_a_dataclass_counts_in_the_fingerprint(api, kind):
    process = api(taking(kind, lambda _: 1))
    assert [process(Pay("a", 5)), process({"id": "a", "n": 5})] == ["committed", "duplicate"]
    for other in Pay("a", 500), Pay("a"):
        with pytest.raises(KeyReused):
            process(other)


def test_a_field_that_differs_on_a_retry_is_left_out_by_fingerprint(api):
    @dataclasses.dataclass
    class Row(Pay):
        at: int = dataclasses.field(default_factory=itertools.count().__next__)

    process = api(taking(Row), fingerprint="n")
    assert [process(Row("a", 5)) for _ in range(2)] == ["committed", "duplicate"]


def test_a_receipt_whose_fingerprint_left_the_field_out_still_stops_the_effect(api):
    """Format 2 fingerprinted Pay("a", 5) as it does this dict."""
    process = api(taking(Pay, lambda _: 1))
    process({"id": "a"})
    with pytest.raises(KeyReused):
        process(Pay("a", 5))
    assert api.total() == 1


def test_a_default_collection_that_was_emptied_in_place_counts(api):
    class Order(BaseModel):
        id: str
        lines: list[int] = Field(default_factory=lambda: [5])

    process, emptied = api(taking(Order, lambda order: sum(order.lines))), Order(id="a")
    emptied.lines.clear()
    process(Order(id="a"))
    with pytest.raises(KeyReused):
        process(emptied)
