"""Seeded messages for the ledger, with what is known in advance about each."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass, field

from benchmarks.model import Json

RICH, RICH_BALANCE = 20_000, 10**9
TIGHT, TIGHT_BALANCE = 30, 2_000
# Out of a hundred messages. A tight account often runs dry, so its transfers depend on the order.
KINDS = {
    "plain": 77.9,
    "duplicate": 10,
    "overdraft": 3,
    "from tight": 2,
    "to tight": 2,
    "race": 3,
    "to hot": 1,
    "to nobody": 1,
    "poison": 0.1,
}
CHECKOUTS = 0.1  # the share of transfers that charge a card too
# The racing checkouts among this many messages want one account's whole balance. When two workers
# charge for it at once, the loser must refund.
RACE_LENGTH = 200


@dataclass
class Traffic:
    seeded: dict[str, int]  # balances that are there from the start
    opened: dict[str, int]  # and those that `openings` bring
    openings: list[str] = field(default_factory=list)
    bodies: list[str] = field(default_factory=list)
    transfers: dict[str, Json] = field(default_factory=dict)
    statuses: dict[str, str] = field(default_factory=dict)  # where no order could change it
    checkouts: set[str] = field(default_factory=set)
    poison: list[str] = field(default_factory=list)


def generate(messages: int, seed: int) -> Traffic:
    rng = random.Random(seed)
    traffic = Traffic(
        seeded={f"rich{n}": RICH_BALANCE for n in range(RICH)},
        opened={f"tight{n}": TIGHT_BALANCE for n in range(TIGHT)},
    )
    for account, cents in 2 * list(traffic.opened.items()):
        traffic.openings.append(json.dumps({"type": "open", "account_id": account, "cents": cents}))
    healthy: list[str] = []
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=messages - len(traffic.openings))
    for number, kind in enumerate(kinds):
        if kind == "duplicate" and healthy:
            # Half race their original, in its batch or in another process. Half come long after.
            traffic.bodies.append(rng.choice(healthy[-100:] if rng.random() < 0.5 else healthy))
            continue
        key = f"t{number}"
        transfer, status = _transfer(rng, kind)
        if kind == "race":
            transfer["source"] = f"raced{number // RACE_LENGTH}"
            traffic.seeded[transfer["source"]] = transfer["cents"]
        charges = kind == "race" or rng.random() < CHECKOUTS
        body = json.dumps(
            {"type": "checkout" if charges else "transfer", "transfer_id": key, **transfer}
        )
        traffic.bodies.append(body)
        if kind == "poison":
            traffic.poison.append(body)
            continue
        healthy.append(body)
        traffic.transfers[key] = transfer
        if charges:
            traffic.checkouts.add(key)
        if status:
            traffic.statuses[key] = status
    return traffic


def _transfer(rng: random.Random, kind: str) -> tuple[Json, str | None]:
    source, target = (f"rich{n}" for n in rng.sample(range(1, RICH), 2))
    tight = f"tight{rng.randrange(TIGHT)}"
    special: dict[str, tuple[Json, str | None]] = {
        "overdraft": ({"cents": 2 * RICH_BALANCE}, "declined"),
        "from tight": ({"source": tight, "cents": rng.randint(1, TIGHT_BALANCE)}, None),
        "to tight": ({"target": tight}, "posted"),
        "race": ({"cents": TIGHT_BALANCE}, None),
        "to hot": ({"target": "rich0"}, "posted"),
        "to nobody": ({"target": "nobody"}, "declined"),
        "poison": ({"cents": "much"}, None),
    }
    changes, status = special.get(kind, ({}, "posted"))
    return {"source": source, "target": target, "cents": rng.randint(1, 1_000)} | changes, status
