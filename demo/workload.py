"""The demo's messages, and what they should add up to, worked out without Onceward."""

from __future__ import annotations

import random
from typing import Any

from demo.payments import DECLINED_CARD

Message = dict[str, Any]

NAMES = ["ada", "ben", "cho", "dev", "eva", "fay", "gus", "hal"]
LARGEST = 5_000


def openings(count: int) -> list[Message]:
    # A standard queue promises no order, so the balances must come out the same in any order.
    # These accounts can afford every ordinary transfer, and "thrifty" is never paid.
    balances = dict.fromkeys(NAMES, count * LARGEST) | {"thrifty": 10_000}
    return [{"type": "open", "account_id": name, "cents": n} for name, n in balances.items()]


def transfers(count: int) -> list[Message]:
    """`count` transfers, some of which must be declined, and a second copy of every tenth."""
    rng = random.Random(1)
    moves = [("thrifty", "ada", 3_000)] * 5  # only three of them fit
    moves += [("ben", "cho", 10**12), ("dev", "nobody", 100), ("eva", "eva", 100)]
    while len(moves) < count:
        source, target = rng.sample(NAMES, 2)
        moves.append((source, target, rng.randint(1, LARGEST)))
    messages = [
        {"type": "transfer", "transfer_id": f"t-{n}", "source": a, "target": b, "cents": cents}
        for n, (a, b, cents) in enumerate(moves)
    ]
    messages += messages[::10]
    rng.shuffle(messages)
    return messages


POISON = {"type": "transfer", "transfer_id": "bad", "source": "ada", "target": "ben", "cents": -5}


def balances(opened: list[Message], sent: list[Message]) -> dict[str, int]:
    """The balances that result from applying each transfer once, one at a time."""
    balance = {opening["account_id"]: opening["cents"] for opening in opened}
    for transfer in {transfer["transfer_id"]: transfer for transfer in sent}.values():
        source, target, cents = transfer["source"], transfer["target"], transfer["cents"]
        if target in balance and balance[source] >= cents:
            balance[source] -= cents
            balance[target] += cents
    return balance


DELIVERY = {"type": "stocked", "delivery_id": "d-1", "sku": "kettle", "quantity": 5}


def _order(order_id: str, quantity: int, card: str, last_step: str) -> list[Message]:
    steps: list[Message] = [
        {"type": "placed", "quantities": {"kettle": quantity}, "cents": 3_900 * quantity},
        {"type": "paid", "payment_id": f"pay-{order_id}", "card_token": card},
        {"type": last_step},
    ]
    return [step | {"order_id": order_id} for step in steps]


ORDERS = [
    *_order("o-1", 2, "tok_visa", "shipped"),
    *_order("o-2", 1, DECLINED_CARD, "cancelled"),
    *_order("o-3", 9, "tok_visa", "shipped"),  # more than there is
]
EXPECTED_ORDERS = {"o-1": "shipped", "o-2": "cancelled", "o-3": "rejected"}
EXPECTED_CHARGES = [7_800]
EXPECTED_STOCK = 3
