"""What is hashed of a call's arguments."""

import io
from collections import deque, namedtuple
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from uuid import UUID

import pytest
from boto3.dynamodb.types import Binary
from pydantic import BaseModel, Field, HttpUrl, RootModel, SecretStr

from onceward import UsageError
from onceward._core.calls.call_checks import comparable


class Status(str, Enum):  # noqa: UP042
    OPEN = "open"


class Rate(Enum):
    LOW = Decimal("0.50")


class Line(BaseModel, frozen=True):
    sku: str = Field(alias="SKU")
    qty: int = 1


class Basket(BaseModel):
    lines: frozenset[Line]


class Lazy(BaseModel):
    numbers: Iterable[int]


@dataclass
class Box:
    content: object


# Release 1 stored hashes of these forms.
STORED_FORMS = [
    (Decimal("10.50"), 10.5),
    (2.0, 2),
    (float("nan"), "NaN"),
    (b"\xff", "ff"),
    (Binary(b"\xff"), "ff"),
    (datetime(2027, 1, 1, tzinfo=UTC), "2027-01-01T00:00:00Z"),
    (timedelta(seconds=3), "PT3S"),
    (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    (Path("/a"), "/a"),
    (HttpUrl("https://example.com"), "https://example.com/"),
    (SecretStr("s"), "s"),
    (Rate.LOW, "0.50"),
    ({Status.OPEN: Status.OPEN, 1: 2, None: 3}, {"Status.OPEN": "open", "1": 2, "None": 3}),
    ({2, "a"}, ["a", 2]),
    (namedtuple("Point", "x y")(1, 2), [1, 2]),
    (Box(Line(SKU="a")), {"content": {"sku": "a", "qty": 1}}),
    (RootModel[dict[str, int]]({"a": 1}), {"a": 1}),
]


@pytest.mark.parametrize(("argument", "form"), STORED_FORMS)
def test_a_stored_form_never_changes(argument, form):
    assert repr(comparable((argument,), {"k": argument})) == repr([[form], {"k": form}])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: RootModel[list[Line]]([Line(SKU="a", qty=n)]),
        lambda n: RootModel[int](n),
        lambda n: {1: n, "1": 0},
        lambda n: deque([n]),
        lambda n: Basket(lines={Line(SKU="a", qty=n)}),
    ],
)
def test_different_arguments_differ(make):
    assert comparable([make(1)], {}) == comparable([make(1)], {}) != comparable([make(2)], {})


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: {"a": [it]}, Box])
def test_a_stream_is_refused_unread(wrap):
    stream = io.BytesIO(b"content")
    with pytest.raises(UsageError, match="BytesIO"):
        comparable([wrap(stream)], {})
    assert stream.read() == b"content"


def test_an_iterator_in_a_model_is_refused_unread():
    lazy = Lazy(numbers=[1, 2])
    with pytest.raises(UsageError, match="iterator"):
        comparable([], {"lazy": lazy})
    assert list(lazy.numbers) == [1, 2]


def test_what_is_not_data_is_named():
    loop = []
    loop.append(loop)
    for argument, name in [
        (object(), "type object"),
        ({object(): 1}, "type object"),
        (Line, "type class"),
        (len, "builtin_function"),
        ((n for n in "a"), "generator"),
        (loop, "holds itself"),
    ]:
        with pytest.raises(UsageError, match=name):
            comparable([argument], {})
