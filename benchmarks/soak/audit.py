"""What a soak must leave behind, wherever it leaves it. The audit uses none of Onceward's code."""

from __future__ import annotations

import json
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import report
from benchmarks.model import Json
from benchmarks.soak.traffic import Traffic

MAX_GROWTH_MB = 5


@dataclass(frozen=True)
class EndState:
    accounts: dict[str, Json]
    transfers: dict[str, Json]
    idempotency: dict[str, Json]
    dead_letters: list[str]
    charges: dict[str, Json]  # and refunds, by their references
    published: list[tuple[str, str]]  # stable id and body, repeats included


def audit(traffic: Traffic, end: EndState) -> dict[str, list[str]]:
    """Each promise, with the things that break it."""
    balances = {name: item["balance"] for name, item in end.accounts.items()}
    return audit_ledger(traffic, balances, end.transfers, end.dead_letters) | {
        "Each has one receipt, holding its one event": _events_amiss(traffic, end, _stored(end)),
        "Each event is published under one id of its own, and no other event": [
            *_events_amiss(traffic, end, [body for _, body in set(end.published)]),
            *(key for key, n in Counter(key for key, _ in set(end.published)).items() if n > 1),
        ],
        "Each posted checkout has its one charge, and every other is refunded once": (
            _charges_amiss(traffic, end)
        ),
    }


def audit_ledger(
    traffic: Traffic, balances: dict[str, int], transfers: dict[str, Json], dead_letters: list[str]
) -> dict[str, list[str]]:
    """The promises that are the same on every store."""
    opening = traffic.seeded | traffic.opened
    # A repeat leaves no second row, but it shows in the balances.
    owed = Counter(opening)
    for key, sent in traffic.transfers.items():
        if transfers.get(key, {}).get("status") == "posted":
            owed[sent["source"]] -= sent["cents"]
            owed[sent["target"]] += sent["cents"]
    surplus = sum(balances.values()) - sum(opening.values())
    dead, poison = Counter(dead_letters), Counter(traffic.poison)
    return {
        "Every transfer is recorded as sent, and no other": [
            key
            for key in traffic.transfers | transfers
            if key not in traffic.transfers
            or not traffic.transfers[key].items() <= transfers.get(key, {}).items()
        ],
        "Each was posted or declined as it had to be": [
            key
            for key, status in traffic.statuses.items()
            if key in transfers and transfers[key]["status"] != status
        ],
        "Every balance counts each posted transfer once": [
            f"{name} has {balances.get(name)}, not {owed.get(name)}"
            for name in opening | balances
            if balances.get(name) != owed.get(name)
        ],
        "Money is conserved": [f"{surplus:+} cents"] if surplus else [],
        "No account is overdrawn": [name for name, cents in balances.items() if cents < 0],
        "No healthy message is dead-lettered": list(dead - poison),
        "Every poison message is": list(poison - dead),
    }


def _charges_amiss(traffic: Traffic, end: EndState) -> list[str]:
    standing = Counter(
        (reference, charge["payment"], charge["cents"])
        for reference, charge in end.charges.items()
        if "payment" in charge
    )
    for refund in end.charges.values():
        if "refunds" in refund:
            charge = end.charges.get(refund["refunds"], {})
            standing[refund["refunds"], charge.get("payment"), charge.get("cents")] -= 1
    standing.subtract(
        (row.get("charge", ""), key, row["cents"])
        for key, row in end.transfers.items()
        if key in traffic.checkouts and row["status"] == "posted"
    )
    return [f"{charge}: {surplus:+}" for charge, surplus in standing.items() if surplus]


def _stored(end: EndState) -> list[str]:
    outboxes = (json.loads(item["outbox"]) for item in end.idempotency.values() if "outbox" in item)
    return [message["body"] for outbox in outboxes for message in outbox["messages"]]


def _events_amiss(traffic: Traffic, end: EndState, bodies: list[str]) -> list[str]:
    events = map(json.loads, bodies)
    found = Counter(f"{e['type']} {e.get('transfer_id') or e['account_id']}" for e in events)
    due = Counter(f"{row['status']} {key}" for key, row in end.transfers.items())
    due.update(f"opened {account}" for account in traffic.opened)
    return list((found - due) + (due - found))


def growth(megabytes: Sequence[float]) -> float:
    """From a process's second quarter to its last. In the first, its thread pool is filling."""
    quarter = max(len(megabytes) // 4, 1)
    early = megabytes[quarter : 2 * quarter] or megabytes
    return statistics.median(megabytes[-quarter:]) - statistics.median(early)


def show(result: Json) -> bool:
    """Print a soak's figures and checks. Returns whether it passed."""
    rows = [[name[0].upper() + name[1:], f"{n:,}"] for name, n in result["figures"].items()]
    print(report.table("Soak | Figure", rows), end="\n\n")
    for promise, faults in result["checks"].items():
        print(
            f"FAILED  {promise} ({len(faults)}): {faults[:3]}" if faults else f"ok      {promise}"
        )
    return not any(result["checks"].values())
