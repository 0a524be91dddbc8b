"""What the soak must leave in the database. The audit uses none of Onceward's code."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass

from benchmarks.model import Json
from benchmarks.soak.audit import audit_ledger
from benchmarks.soak.traffic import Traffic

GROUPS, ORDERED_ONE_IN = 100, 10


@dataclass(frozen=True)
class EndState:
    balances: dict[str, int]
    transfers: list[Json]  # in the order in which they were written
    receipts: int
    dead_letters: list[str]
    lost: list[str]  # for each fault, the acknowledged transfers that were not there after it


def key_of(body: str) -> str:
    return str(json.loads(body)["transfer_id"])


def group_of(traffic: Traffic, key: str) -> str | None:
    """Its FIFO group, if any. Poison has none, as it would hold its group for a quarter hour."""
    number, rest = divmod(int(key.removeprefix("t")), ORDERED_ONE_IN)
    return f"g{number // 3 % GROUPS}" if not rest and key in traffic.transfers else None


def audit(traffic: Traffic, end: EndState) -> dict[str, list[str]]:
    """Each promise, with the things that break it."""
    rows = {row["transfer_id"]: row for row in end.transfers}
    times = Counter(row["transfer_id"] for row in end.transfers)
    surplus = end.receipts - len(traffic.transfers)
    return {
        "Nothing that was acknowledged is lost in a fault": end.lost,
        "Nothing is applied twice": [key for key, count in times.items() if count > 1],
        "There is one receipt for each transfer": [f"{surplus:+}"] if surplus else [],
        "Each FIFO group took effect in order": _overtaken(traffic, list(times)),
        **audit_ledger(traffic, end.balances, rows, end.dead_letters),
    }


def _overtaken(traffic: Traffic, applied: list[str]) -> list[str]:
    sent = {key: place for place, key in enumerate(traffic.transfers)}
    latest, late = dict[str, str](), []
    for key in applied:
        if group := group_of(traffic, key):
            if sent[latest.setdefault(group, key)] > sent[key]:
                late.append(f"{key} after {latest[group]}")
            latest[group] = key
    return late
