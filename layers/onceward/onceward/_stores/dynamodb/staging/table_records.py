"""A record for each business table, which keeps its writers and its readers in agreement.

A read of a table that is `queried` or has a `version` is guarded only if every writer declares the
same. So a writer is listed before its first write, and a reader's need before its first such read.
Whichever of two that disagree comes second is refused. A process that has been listed can therefore
go on without looking again: no reader that it could mislead is let in.

Each user, which is a consumer in a function, has entries of its own and changes no other's. A new
process replaces them with what its code declares, so a rollback is not refused for its own past.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any, Literal

from onceward._aws import sdk
from onceward._core.stored import registry
from onceward._naming import naming
from onceward._stores.dynamodb.algebra import items
from onceward._stores.dynamodb.algebra.items import Table
from onceward._stores.dynamodb.api import layout, wire
from onceward._stores.dynamodb.api.records import DeployRecords
from onceward.errors import SetupError

PREFIX = "onceward:table#"
Use = Literal["read", "query", "write"]
# Each has `arn` and `user`. A writer's has what it `declares`, and a reader's what it `needs`.
Entries = list[dict[str, Any]]

_OWN_NAMES = layout.of({layout.VARIABLE: "own_table=true"})


def join(records: Table, table: Table, user: str, use: Use) -> None:
    """List this use of the table, or raise. It makes no request if this process has done so."""
    seen: dict[object, Entries] = sdk.cache.setdefault("tables", {})
    # Each Consumer has its own `records` object, and a test may put several in one process.
    place = records, id(records), user, table.name
    entries = list(seen.get(place, ()))
    if _enter(entries, table, user, use) is None and entries == seen.get(place):
        return

    def change(stored: Entries) -> tuple[Entries, SetupError | None]:
        # Later in a process, other settings are not a new deploy but a second Table object.
        return stored, _enter(stored, table, user, use, is_first=place not in seen)

    seen[place], refusal = registry.update(DeployRecords(_common(records)), [_id_of(table)], change)
    if refusal:
        raise refusal


def _digest(name: str) -> str:
    """A handler may build a table's name from its message, and these records never expire."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]


def _id_of(table: Table) -> str:
    return PREFIX + _digest(table.short_name)


def _common(records: Table) -> Table:
    """Functions with different layouts may share the table, and all must find the same names."""
    own = wire.layout_of(records)
    common = replace(_OWN_NAMES, key_attr=own.key_attr, sort_key_attr=own.sort_key_attr)
    return wire.records(layout.RecordTable(records.name, common))


def _settings(table: Table) -> list[str]:
    """The version comes first. It is all that a read of one item relies on."""
    return [f"version={table.version!r}"] * bool(table.version) + ["queried=True"] * table.queried


def _enter(
    entries: Entries, table: Table, user: str, use: Use, *, is_first: bool = False
) -> SetupError | None:
    """A refusal is returned and not raised, as what a writer now declares must still be stored.

    Otherwise two writers that both gain or lose a `version` would wait for each other for ever.
    """
    declares = _settings(table)
    me = {"arn": None if table.name == table.short_name else _digest(table.name), "user": user}
    if is_first:
        # Code that has a second Table object with the setting still relies on it.
        twins = (each for each in list(items.guarded) if each.short_name == table.short_name)
        kept = {setting for each in (table, *twins) for setting in _settings(each)}
        stale = [one for one in entries if "needs" in one and one["needs"] not in kept]
        entries[:] = [one for one in entries if not (one in stale and me.items() <= one.items())]
    # Two ARNs that differ are two tables. A bare name could mean the table of any ARN.
    related = [one for one in entries if me["arn"] is None or one["arn"] in (None, me["arn"])]
    reset = f"delete the idempotency table's item {_id_of(table)}. See docs/changes.md."
    before = [one for one in related if "declares" in one and me.items() <= one.items()]
    if use == "write" or (before and not table.read_only):
        for one in related:
            if "needs" in one and one["needs"] not in declares:
                return SetupError(
                    naming(
                        "table {} needs {need} in every writer, as {user} relies on it. Declare "
                        "that here too. If no code relies on it any more, {reset}",
                        table.short_name,
                        need=one["needs"],
                        user=one["user"],
                        reset=reset,
                    )
                )
        if (own := me | {"declares": declares}) not in before:
            entries[:] = [*(one for one in entries if one not in before), own]
        related = [one for one in related if one not in before]
    for need in declares if use == "query" else declares[: bool(table.version)]:
        if unaware := [one["user"] for one in related if need not in one.get("declares", [need])]:
            return SetupError(
                naming(
                    "table {} is written without {need} by {users}, so a read here could miss a "
                    "write. Declare that there too. If that is deployed but has had no message "
                    "since, or the writer is gone, {reset}",
                    table.short_name,
                    need=need,
                    users=", ".join(unaware),
                    reset=reset,
                )
            )
        if me | {"needs": need} not in entries:
            entries.append(me | {"needs": need})
    return None
