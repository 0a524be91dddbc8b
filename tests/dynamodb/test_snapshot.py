"""An item works wherever a dict does, and no way of reading it goes unguarded."""

import base64
import copy
import dataclasses
import json
import logging
import pickle
import pprint
from collections import ChainMap, OrderedDict
from collections.abc import Mapping
from typing import Any

import pytest
from boto3.dynamodb.types import Binary, TypeSerializer
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json
from typing_extensions import TypedDict

from onceward._json import exact_json
from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.staging.snapshot import Snapshot
from tests.support import ids, items, outside, value


class Model(BaseModel):
    state: str


class Typed(TypedDict):
    state: str


@dataclasses.dataclass
class Record:
    state: Any


class Holder(BaseModel):
    anything: Any = None
    mapping: dict[str, Any] = {}


def assigned(item):
    holder = Holder()
    holder.mapping = item
    return holder


def matched(item):
    match item:
        case {"state": state}:
            return state


OLD = {"pk": "a", "state": "old"}
AS_RECORD, AS_TYPED, AS_DICT = TypeAdapter(Record), TypeAdapter(Typed), TypeAdapter(dict[str, str])
ROADS = {
    "index": lambda item: item["state"],
    "get": lambda item: item.get("state"),
    "pop": lambda item: item.pop("state"),
    "popitem": lambda item: item.popitem(),
    "setdefault": lambda item: item.setdefault("state", ""),
    "values": lambda item: list(item.values()),
    "dict": dict,
    "ordered": OrderedDict,
    "chain": lambda item: ChainMap(item)["state"],
    "unpack": lambda item: {**item},
    "keywords": lambda item: (lambda **given: given)(**item),
    "or": lambda item: item | {},
    "ror": lambda item: {} | item,
    "equal": lambda item: (item == OLD, item != OLD),
    "reflected": lambda item: [OLD] == [item],  # noqa: SIM300
    "match": matched,
    "format_map": "{state}".format_map,
    "percent": lambda item: "%(state)s" % item,  # noqa: UP031
    "format": "{}".format,
    "pprint": pprint.pformat,
    "logging": lambda item: logging.LogRecord("", 0, "", 0, "%s", (item,), None).getMessage(),
    "json": json.dumps,
    "json indented": lambda item: json.dumps([item], indent=1, default=str),
    "method copy": lambda item: item.copy(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda item: pickle.loads(pickle.dumps(item)),
    "asdict": lambda item: dataclasses.asdict(Record(item)),
    "boto3": TypeSerializer().serialize,
    "model": Model.model_validate,
    "strict model": lambda item: Model.model_validate(item, strict=True),
    "dataclass": AS_RECORD.validate_python,
    "typed dict": AS_TYPED.validate_python,
    "dict field": lambda item: Holder(mapping=item).model_dump_json(),
    "any field": lambda item: Holder(anything=item).model_dump_json(),
    "to_json": to_json,
    "native dump": AS_DICT.dump_python,
    "native get": lambda item: dict.get(item, "state"),
    "native items": lambda item: list(dict.items(item)),
    "unvalidated model": lambda item: assigned(item).model_dump(),
    "stored model": lambda item: values.fields(assigned(item)),
    "published model": lambda item: exact_json.encode(assigned(item)),
}


def snapshot(attributes=OLD):
    looks = []
    return Snapshot(attributes, looks.append), looks


@pytest.mark.parametrize("road", ROADS.values(), ids=ROADS)
def test_each_road_gives_what_a_dict_gives(road):
    assert road(snapshot()[0]) == road(dict(OLD))


def test_each_road_sees_a_rivals_write(consume):
    def handler(message: dict, tx):
        seen = ROADS[message["id"]](tx.get(items[message["id"]]))
        tx.put(items["seen " + message["id"]], {"n": repr(seen)})

    roads = [name for name in ROADS if name not in ("equal", "reflected", "popitem")]
    stack = consume(handler, batch_size=len(roads))
    stack.seed(items, *({"pk": name, "state": "old"} for name in roads))
    outside(stack, lambda: stack.seed(items, *({"pk": name, "state": "new"} for name in roads)))
    stack.send(*ids(*roads))
    stack.drain()
    assert [name for name in roads if "new" not in value(stack, "seen " + name)] == []


def test_looks_by_name_are_reported_only_for_what_is_absent():
    item, looks = snapshot()
    assert item and isinstance(item, dict) and isinstance(item, Mapping)
    assert not isinstance(item, list)
    item["mine"] = 1
    assert (item["state"], item["mine"], "gone" in item) == ("old", 1, False)
    assert looks == ["gone"]


def test_changing_it_changes_nothing_else():
    source = {"lines": [{"tags": {"a"}}]}
    dict.get(snapshot(source)[0], "lines")[0]["tags"].add("b")
    assert source == {"lines": [{"tags": {"a"}}]}


def test_bytes_are_bytes_and_still_a_binary():
    raw = snapshot({"raw": [Binary(b"a")]})[0]["raw"][0]
    assert (raw.decode(), base64.b64encode(raw), raw.value) == ("a", b"YQ==", b"a")
    assert raw == Binary(b"a") and isinstance(raw, Binary)
    assert copy.deepcopy(raw) == b"a"
    assert values.same(values.stored(raw, "raw"), Binary(b"a"))
