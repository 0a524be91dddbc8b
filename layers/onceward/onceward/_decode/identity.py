"""Decides whether this code would still find the receipts that earlier deploys stored.

It works on the contents of two stored records and makes no request. Each function adds this
code to the record that it is given, or raises SetupError to name a change that was not declared.
What a record has once accepted stays accepted, which is why a rollback needs no declaration.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from onceward._decode.key_types import same_expression
from onceward._decode.routing import AFTER_DECODE, AFTER_FETCH, Handlers, Route
from onceward.errors import SetupError

UNTYPED = ""  # stands for "no type" in a record, as JSON's keys are strings
DIRECT = "process"  # stands for `Consumer.process` among a reader's queues
MAX_REMEMBERED = 100  # queues, versions of the code, and types that the untyped handler took


class Scheme(TypedDict):
    """How a handler makes the id of a receipt."""

    prefix: str
    key: str
    key_types: str
    direct: NotRequired[bool]  # only `Consumer.process` has used it so far


class Reader(TypedDict):
    """What is known of one function that uses a consumer's name, over all its deploys."""

    queues: list[str]
    code: list[str]  # digests of the function's name together with its handlers' names
    schemes: dict[str, list[Scheme]]  # for each type; the one deployed last comes last
    prefixes: list[str]  # those of the code deployed last
    type_fields: list[str]  # those that have chosen among typed handlers
    watched: str  # the type_field by which `taken` is kept
    taken: list[str]  # digests of the types that the untyped handler has taken
    taken_any: bool  # `taken` is incomplete, so it may have taken any type


@dataclass(frozen=True)
class Declared:
    """What the arguments of `Consumer` say about a change."""

    starts_anew: bool = False  # its original_name= is its own name
    share_receipts: bool = False
    previous_type_field: str | None = None


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def join_queue(names: list[str], name: str, declared: Declared) -> None:
    """`names` are those under which one queue's messages have had receipts."""
    if name in names:
        return
    if names and not declared.starts_anew:
        raise _refusal(
            f"the consumer of this queue was renamed from {names[-1]!r} to {name!r}",
            f"Pass original_name={names[-1]!r} to Consumer to keep its receipts",
        )
    names.append(name)


def join_name(
    readers: list[Reader], handlers: Handlers, declared: Declared, queues: set[str], code: str
) -> Reader:
    """`readers` are the functions that use this consumer's name. Returns the one that this is."""
    # A function is recognised by a queue when its code is renamed, and by its code when it gets
    # another queue.
    known = [one for one in readers if not queues.isdisjoint(one["queues"])]
    known += [one for one in readers if code in one["code"]]
    prefixes = {route.handler.prefix for route in handlers.routes.values()}
    # `process` shares receipts with a queue on purpose. Whichever comes second is judged by the
    # other's record, so the two cannot disagree about a key.
    partners = [one for one in readers if queues == {DIRECT} or one["queues"] == [DIRECT]]
    partners = [one for one in partners if prefixes & _prefixes(one)]
    known = partners + known if queues == {DIRECT} else known + partners
    reader = known[0] if known else _new_reader(handlers)
    for other in () if declared.share_receipts or queues == {DIRECT} else readers:
        if other["queues"] != [DIRECT] and (prefixes - _prefixes(reader)) & _prefixes(other):
            raise SetupError(
                f"another function, on the queue {other['queues'][-1].rpartition(':')[2]}, has "
                f"the consumer name {handlers.original_name!r}, so each would skip the other's "
                "keys as duplicates. Give this one its own name, or pass share_receipts=True to "
                "Consumer if a key must be handled once between them. See docs/changes.md."
            )
    _join_type_field(reader, handlers, declared)
    dropped = [prefix for prefix in reader["prefixes"] if prefix not in prefixes]
    reader["schemes"] |= {
        route.type or UNTYPED: _join_route(reader, route, dropped, queues == {DIRECT})
        for route in handlers.routes.values()
    }
    reader["prefixes"] = sorted(prefixes)
    reader["queues"] = _remember(reader["queues"], queues)
    reader["code"] = _remember(reader["code"], [code])
    if not known:
        readers.append(reader)
    return reader


def withheld(reader: Reader, handlers: Handlers, direct: bool) -> set[str]:
    """The types whose own handler is gone, and whose receipts the untyped one would not find."""
    return {
        kind
        for kind, schemes in reader["schemes"].items()
        if kind != UNTYPED
        and not any(_is_same(one, handlers.routes[None], direct) for one in schemes)
    }


def note_taken(reader: Reader, kind: str) -> None:
    """The untyped handler takes a message of this type, so the type now has receipts there."""
    if len(reader["taken"]) >= MAX_REMEMBERED:
        reader["taken_any"] = True
    elif digest(kind) not in reader["taken"]:
        reader["taken"].append(digest(kind))


def _new_reader(handlers: Handlers) -> Reader:
    return Reader(
        queues=[],
        code=[],
        schemes={},
        prefixes=[],
        type_fields=[],
        watched=handlers.type_field,
        taken=[],
        taken_any=False,
    )


def _join_type_field(reader: Reader, handlers: Handlers, declared: Declared) -> None:
    if handlers.routes.keys() == {None}:  # the field chooses nothing
        return
    field, earlier = handlers.type_field, reader["type_fields"]
    if not any(same_expression(field, one) for one in earlier):
        if earlier and not _names(declared.previous_type_field, reader["watched"]):
            raise _refusal(
                f"type_field changed from {reader['watched']!r} to {field!r}",
                "If every message still goes to the same handler, pass "
                f"previous_type_field={reader['watched']!r} to Consumer",
            )
        earlier.append(field)
    if not same_expression(field, reader["watched"]):
        reader["watched"] = field
        reader["taken_any"] = UNTYPED in reader["schemes"]


def _join_route(reader: Reader, route: Route, dropped: list[str], direct: bool) -> list[Scheme]:
    """The schemes that the route's type has had, with the route's own as the last."""
    prefix, known = route.handler.prefix, reader["schemes"]
    label = "the handler without a type" if route.type is None else f"type={route.type!r}"
    earlier = known.get(route.type or UNTYPED, [])
    if not earlier and route.type is not None and digest(route.type) in reader["taken"]:
        earlier = known[UNTYPED]
    # Where the receipts of its messages are. For a new type, where they may be.
    places = [one["prefix"] for one in earlier]
    if not earlier:
        earlier = [one for each in known.values() for one in each if one["prefix"] == prefix]
        if reader["taken_any"]:
            places = [one["prefix"] for one in known[UNTYPED]]
        elif not earlier:
            places = dropped  # one type went and another came, which may be a rename
    if places and prefix not in places and not route.starts_anew:
        old = places[-1].partition("#")[2] or None
        raise _refusal(
            f"{label} may get messages that were handled "
            + ("without a type" if old is None else f"as type={old!r}"),
            f"Pass original_type={old!r} to its handler to keep those receipts, or "
            f"original_type={route.type!r} if none of its messages has been handled",
        )
    alike = [one for one in earlier if one["prefix"] == prefix]
    same = [one for one in alike if _is_same(one, route, direct)]
    if alike and not same:
        _check_key_change(alike[-1], route, label, direct)
    others = [one for one in earlier if one not in same]
    own = Scheme(prefix=prefix, key=route.key, key_types=route.key_types)
    if direct:
        # A queue's scheme stays as it is, so that a later change of its decode= is still noticed.
        own["direct"] = True
        return [*others, *(same or [own])]
    return [*others, own]


def _check_key_change(old: Scheme, route: Route, label: str, direct: bool) -> None:
    if _names(route.previous_key, old["key"]):
        return
    change = f"from {old['key']!r} to {route.key!r}"
    if same_expression(old["key"], route.key):
        change = f"its type from ({old['key_types']}) to ({route.key_types})"
    for mark in _queue_marks(old, direct):
        if (mark in old["key_types"]) != (mark in route.key_types):
            change = (
                f"as {mark.split()[-1]} was {'added' if mark in route.key_types else 'removed'}"
            )
    raise _refusal(
        f"the key of {label} changed {change}",
        "If every message keeps the same key, or none that was handled can come again, pass "
        f"previous_key={old['key']!r} to the handler",
    )


def _queue_marks(scheme: Scheme, direct: bool) -> tuple[str, ...]:
    """`process` neither decodes nor fetches, so these count only between two queue consumers."""
    return () if direct or scheme.get("direct") else (AFTER_DECODE, AFTER_FETCH)


def _is_same(scheme: Scheme, route: Route, direct: bool) -> bool:
    types = {scheme["key_types"], route.key_types}
    if not _queue_marks(scheme, direct):
        types = {one.replace(AFTER_DECODE, "").replace(AFTER_FETCH, "") for one in types}
    same = scheme["prefix"] == route.handler.prefix and len(types) == 1
    return same and same_expression(scheme["key"], route.key)


def _names(declaration: str | None, expression: str) -> bool:
    return declaration is not None and same_expression(declaration, expression)


def _prefixes(reader: Reader) -> set[str]:
    return {one["prefix"] for schemes in reader["schemes"].values() for one in schemes}


def _remember(known: list[str], new: Collection[str]) -> list[str]:
    return [*known, *sorted(set(new).difference(known))][-MAX_REMEMBERED:]


def _refusal(change: str, remedy: str) -> SetupError:
    return SetupError(
        f"{change}, so a message that was handled before could be handled again. {remedy}. "
        "Or deploy the earlier code again. See docs/changes.md."
    )
