import json
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Annotated, Literal, NewType
from uuid import UUID

import pytest
from pydantic import UUID4, BaseModel, Field, create_model

from onceward._core.decoding import key_types
from onceward._core.decoding.routing import Handlers
from onceward._sources.sqs import bodies
from onceward.errors import SetupError


def take(message: dict, tx): ...


def parse(handlers, body, **attributes):
    record = {
        "messageId": "m",
        "body": json.dumps(body),
        "messageAttributes": {name: {"stringValue": text} for name, text in attributes.items()},
    }
    return handlers.parse(*bodies.unwrap(record))


def handlers_of(*kinds, type_field="type", fingerprint=None, **declared):
    handlers = Handlers("c", type_field)
    for kind in kinds:
        handlers.add(take, "id", kind, fingerprint, **declared)
    return handlers


@pytest.mark.parametrize("kinds", [(None, "a"), ("a", None)])
@pytest.mark.parametrize(
    ("body", "prefix"),
    [({"type": "a"}, "c#a"), ({"type": "b"}, "c"), ({"type": []}, "c"), ({}, "c")],
)
def test_the_handler_without_a_type_takes_the_rest(kinds, body, prefix):
    assert parse(handlers_of(*kinds), {"id": 1, **body}).handler.prefix == prefix


def test_a_type_field_that_cannot_be_evaluated_leaves_the_message_to_the_untyped_handler():
    assert parse(handlers_of(None, "a", type_field="length(x)"), {"id": 1}).handler.prefix == "c"


def test_a_second_untyped_handler_is_told_to_take_the_type_itself():
    with pytest.raises(SetupError, match="leave the one that is deployed as it is"):
        handlers_of(None, None)


def test_the_event_type_is_what_the_prefix_and_the_fingerprint_do_not_say():
    body = {"id": 1, "type": "a"}
    event = {"id": "e", "source": "s", "detail-type": "Placed", "detail": body}
    outside = {"type_field": "attribute('kind')"}

    assert parse(handlers_of(None), body).event_type is None
    assert parse(handlers_of(None, fingerprint="id"), body).event_type == "a"
    assert parse(handlers_of("a"), event).event_type == "s\nPlaced"
    assert parse(handlers_of(None, **outside), body, kind="b").event_type == "b"
    assert parse(handlers_of("b", **outside), body, kind="b").event_type is None
    assert parse(handlers_of("b", **outside, original_type=None), body, kind="b").event_type == "b"


@pytest.mark.parametrize(
    ("annotation", "name"),
    [
        (str, "as sent"),
        (object, "as sent"),
        (Literal["a", "b"], "as sent"),
        (StrEnum("Word", "a"), "as sent"),
        (int | None, "int"),
        (Annotated[int, Field(gt=0)] | None, "int"),
        (NewType("Id", int), "int"),
        (IntEnum("Number", "a"), "int"),
        (list[int], "int"),
        (int | str, "as sent or int"),
        (UUID4, "uuid"),
    ],
)
def test_a_key_is_described_by_what_validation_makes_of_it(annotation, name):
    assert key_types.describe("id", create_model("Any", id=annotation)) == name


@dataclass
class Line:
    sku: UUID


class Order(BaseModel):
    number: int = Field(alias="orderNumber")
    lines: list[Line]
    parent: "Order | None" = None


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("[orderNumber, lines[0].sku]", "int, uuid"),
        ("{a: parent.number, b: attribute('x')}", "int"),
        ("lines[?sku].sku | [0]", "uuid"),
        ("lines[0]", "{sku: uuid}"),
        ("message_id()", ""),
    ],
)
def test_each_part_of_a_key_is_followed_through_the_model(key, name):
    assert key_types.describe(key, Order) == name


def test_a_model_that_contains_itself_can_be_described():
    assert "sku: uuid" in key_types.describe("@", Order)
