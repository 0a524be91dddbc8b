"""Finds the receipts for a key that the user typed.

A receipt's id holds only a hash of its key, so we hash every value that the typed words could mean.
"""

from __future__ import annotations

import json
import math
import uuid
from contextlib import suppress
from decimal import Decimal
from itertools import product
from typing import Any

from onceward._core.decoding.keys import is_incomplete
from onceward._core.stored.receipts import receipt_id
from onceward._core.stored.records import Record
from onceward._json import exact_json
from onceward.cli.common.output import CliError, note
from onceward.cli.deployed.consumers import consumer_names
from onceward.cli.deployed.deployment import Deployment
from onceward.errors import InvalidMessage
from onceward.local.names import choose, short_name
from onceward.local.records import Kind, existing

_MOST_KEYS = 5000


def find_receipts(
    deployment: Deployment, consumer: str, kind: str | None, parts: list[str], search: bool
) -> list[tuple[Any, Record]]:
    """Each receipt that was found, with the key that matched it."""
    keys = {receipt_id("key", key).partition("#")[2]: key for key in possible_keys(parts)}
    tables = deployment.tables()

    def read(ids: list[str]) -> list[tuple[Any, Record]]:
        return [
            (keys[item_id.rpartition("#")[2]], item)
            for table in tables
            for item_id, item in existing(table, ids).items()
        ]

    def read_under(name: str) -> list[tuple[Any, Record]]:
        prefix = name if kind is None else f"{name}#{kind}"
        return read([f"{prefix}#{digest}" for digest in keys])

    if found := read_under(consumer):
        return found
    deployment.require_records(consumer)
    # The user may have typed the name of the function or the queue.
    typed = [each for each in deployment.sources if consumer in (each.name, *each.other_names)]
    own = sorted({name for source in typed for name in consumer_names(source)})
    found = [pair for name in own for pair in read_under(name)]
    if found or not search:
        return found

    # The user may have left out the handler's type, or the consumer may have stored no name. Both
    # appear in receipt ids, so scan the table for them.
    hits: dict[str, list[str]] = {}

    def visit(item: Record) -> None:
        item_id = item["id"]
        if not item_id.startswith("onceward:") and "#call#" not in item_id[-38:]:
            ids = hits.setdefault(item_id.partition("#")[0], [])
            if item_id.rpartition("#")[2] in keys:
                ids.append(item_id)

    for table in tables:
        table.scan(Kind(fields=["id"]), visit)
    names: dict[str, tuple[str, ...]] = dict.fromkeys(hits, ())
    for source in deployment.sources:
        name = next((name for name in hits if short_name(name) == source.name), source.name)
        names[name] = source.other_names
    ids = [
        one for name in own or [choose(consumer, names, "consumer")] for one in hits.get(name, ())
    ]
    ids = [one for one in ids if kind in (None, one.rpartition("#")[0].partition("#")[2])]
    if not ids and (
        others := sorted(one.rpartition("#")[0] for two in hits.values() for one in two)
    ):
        note(f"This key has receipts under other names: {', '.join(others)}.")
    return read(ids)


def possible_keys(parts: list[str]) -> list[Any]:
    """Every key that the words could stand for: a shell cannot tell "1" from 1."""
    if not all(parts):
        raise CliError("a key is never empty")
    found: list[Any] = _combinations(parts)
    if len(parts) == 1:
        found += _meanings(parts[0])
    pairs = [part.partition("=") for part in parts]
    if all(name and value for name, _, value in pairs):
        names = [name for name, _, _ in pairs]
        for values in _combinations([value for _, _, value in pairs]):
            found += [dict(zip(names, values, strict=True)), values]
            found += values if len(parts) == 1 else []
    return found


def _combinations(parts: list[str]) -> list[list[Any]]:
    meanings = list(map(_meanings, parts))
    if math.prod(map(len, meanings)) > _MOST_KEYS:
        raise CliError("that key can be read in too many ways: give it as one JSON value")
    return list(map(list, product(*meanings)))


def _meanings(word: str) -> list[Any]:
    meanings: list[Any] = [word]
    with suppress(ValueError):
        if (usual := str(uuid.UUID(word))) != word:
            meanings.append(usual)
    with suppress(ValueError, ArithmeticError, RecursionError, InvalidMessage):
        value = exact_json.canonical(json.loads(word, parse_float=Decimal))
        if not is_incomplete(value):
            meanings.append(value)
    return meanings
