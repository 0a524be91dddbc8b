"""What one invocation has learnt about items in DynamoDB. Reads are consistent."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

from botocore.exceptions import ClientError

from onceward._aws import pauses, sdk
from onceward._data import reasons
from onceward._data.plans import Change
from onceward._data.reasons import error_code
from onceward._data.values import Attributes
from onceward._dynamodb import wire
from onceward.errors import InvalidEffect, OncewardError, StoreError
from onceward.tables import Item

MAX_BATCH_GET = 100


def error_of(code: str, text: str = "") -> OncewardError:
    if code.startswith("Validation"):
        return InvalidEffect(f"DynamoDB refused it: {reasons.of_dynamodb(text)}")
    return StoreError(f"DynamoDB did not serve it: {code}")


def request_error(error: Exception) -> OncewardError:
    details = error.response.get("Error", {}) if isinstance(error, ClientError) else {}
    return error_of(error_code(error), details.get("Message", ""))


class Store:
    def __init__(self) -> None:
        # None is an item known to be absent. Others may have changed any of them since.
        self.known: dict[Item, Attributes | None] = {}
        self.invalid: set[Item] = set()  # their keys do not fit their tables
        self.version = 0

    def learn(self, item: Item, found: Attributes | None) -> None:
        self.known[item] = found
        self.version += 1

    def forget(self, items: Iterable[Item]) -> None:
        for item in items:
            self.known.pop(item, None)

    def committed(self, changes: Mapping[Item, Change]) -> None:
        for item, (_, write) in changes.items():
            if write is not None and (write.replaces or item in self.known):
                self.known[item] = write.apply(self.known.get(item), item.key)

    def read(self, item: Item) -> None:
        """Read it anew, or raise StoreError or InvalidEffect."""
        get = partial(sdk.request, "dynamodb", "get_item", ConsistentRead=True)
        try:
            found = sdk.run(partial(get, TableName=item.table.name, Key=wire.key_of(item))).get(
                "Item"
            )
            self.learn(item, wire.from_wire(found) if found else None)
        except Exception as error:
            raise request_error(error) from error

    def load(self, items: Iterable[Item]) -> None:
        """Read those not yet known. Any that cannot be read stay unknown."""
        missing = [item for item in dict.fromkeys(items) if item not in self.known]
        # A request's time grows with its keys, so a few small ones beat one large one.
        count = max(math.ceil(len(missing) / MAX_BATCH_GET), min(math.ceil(len(missing) / 40), 4))
        parts = [missing[index::count] for index in range(count)]
        while parts:
            ends = sdk.parallel([partial(_batch_get, part) for part in parts])
            asked, parts = parts, []
            for part, end in zip(asked, ends, strict=True):
                if not isinstance(end, Exception):
                    for item, found in end.items():
                        self.learn(item, found)
                elif sdk.is_refusal(end):
                    parts += self._narrowed(part, end)

    def _narrowed(self, part: list[Item], refusal: Exception) -> list[list[Item]]:
        """One missing table or bad key has the whole request refused."""
        names = dict.fromkeys(item.table.name for item in part)
        if len(names) > 1:
            return [[item for item in part if item.table.name == name] for name in names]
        if error_code(refusal) == "ValidationException":
            if len(part) > 1:
                return [part[::2], part[1::2]]
            self.invalid.update(part)
        return []


def _batch_get(items: Collection[Item]) -> dict[Item, Attributes | None]:
    tables = {item.table.name: item.table for item in items}
    wanted: dict[str, Any] = {name: {"Keys": [], "ConsistentRead": True} for name in tables}
    for item in items:
        wanted[item.table.name]["Keys"].append(wire.key_of(item))

    def identify(name: str, attributes: Attributes) -> Item:
        return Item(tables[name], {key: attributes[key] for key in tables[name].key_names})

    found: dict[Item, Attributes | None] = dict.fromkeys(items)
    for tries in range(2 * sdk.TRIES):
        if tries:
            sdk.pause(pauses.retry_pause(tries - 1, random.random()))
        response = sdk.request("dynamodb", "batch_get_item", RequestItems=wanted)
        for name, rows in response.get("Responses", {}).items():
            for row in map(wire.from_wire, rows):
                found[identify(name, row)] = row
        left = response.get("UnprocessedKeys", {})
        wanted = {name: {**keys, "ConsistentRead": True} for name, keys in left.items()}
        if not wanted:
            break
    for name, keys in wanted.items():
        for key in keys["Keys"]:
            del found[identify(name, wire.from_wire(key))]
    return found
