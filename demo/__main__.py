"""Runs the three example applications locally, with crashes, and checks their totals."""

from __future__ import annotations

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

from demo import workload
from demo.payments import PaymentServer
from onceward.cli.common.output import print_table
from onceward.cli.local.report import count_outcomes, print_dead_letters, print_outcomes
from onceward.local import Invocation, LocalStack

TEMPLATE = Path(__file__).parent.parent / "template.yaml"

Checks = dict[str, bool]


def ledger(stack: LocalStack, count: int) -> Checks:
    openings, transfers = workload.openings(count), workload.transfers(count)
    print(f"1. The ledger: {count} transfers, {len(transfers) - count} repeats and a bad message\n")
    stack.pause("relay")
    stack.send(*openings, to="transfers")
    stack.drain()
    stack.send(*transfers, workload.POISON, to="transfers")
    stack.crash_before_ack("transfers")
    invocations = stack.drain()

    crashes = [each for each in invocations if each.killed]
    for crash in crashes:
        print(f"A batch of {len(crash.message_ids)} crashed after its commit: now duplicates.")
    show(invocations)
    entries = Counter(entry.get("reason", "posted") for entry in stack.items("TransfersTable"))
    print("Stored:", ", ".join(f"{number} {name}" for name, number in entries.most_common()))
    letters = stack.dead_letters()
    print_dead_letters(letters)
    return {
        "the ledger crashed between commit and acknowledgement": len(crashes) == 1,
        "every transfer is stored": entries.total() == count,
        "only the bad message is dead-lettered": [d.json for d in letters] == [workload.POISON],
    }


def statements(stack: LocalStack, count: int) -> Checks:
    print("\n2. The relay sends the ledger's events to the statements function\n")
    stack.resume("relay")
    stack.crash_before_ack("relay")
    invocations = stack.drain()

    events = len(stack.published())
    repeats = len(stack.published(repeats=True)) - events
    print(f"The relay crashed, and sent {repeats} of {events} events twice.")
    show(invocations)
    expected = workload.balances(workload.openings(count), workload.transfers(count))
    booked, stated = (
        {item["account_id"]: item["balance"] for item in stack.items(table)}
        for table in ("AccountsTable", "StatementsTable")
    )
    rows = [(name, cents, booked.get(name), stated.get(name)) for name, cents in expected.items()]
    print_table(("account", "calculated", "ledger", "statement"), rows)
    return {
        "the relay sent events twice": repeats > 0,
        "the balances equal the independent calculation": booked == expected,
        "the statements equal the ledger": stated == booked,
    }


def orders(stack: LocalStack, payments: PaymentServer) -> Checks:
    print("\n3. Orders on a FIFO queue, with a payment API\n")
    stack.send(workload.DELIVERY, to="orders", group="stock")
    stack.drain()
    for message in workload.ORDERS:
        stack.send(message, to="orders", group=message["order_id"])
    # Kill the function after the card is charged and before the charge is recorded.
    kill = stack.inject("killed before", "BatchWriteItem", function="orders")
    invocations = stack.drain()

    charged = [charge.cents for charge in payments.charges.values()]
    print("The function was killed just after a payment call.")
    print(f"Payment requests: {len(payments.requests)}. Charges made: {len(charged)}.")
    show(invocations)
    stored = stack.items("orders")
    rows = [(order["order_id"], order["status"], order.get("charge")) for order in stored]
    print_table(("order", "status", "charge"), rows)
    stock = [item["available"] for item in stack.items("stock")]
    return {
        "the orders function was killed after a call": kill.fired == 1,
        "one charge was made": charged == workload.EXPECTED_CHARGES,
        "each order ended as it should": {row[0]: row[1] for row in rows}
        == workload.EXPECTED_ORDERS,
        "the stock adds up": stock == [workload.EXPECTED_STOCK],
    }


def show(invocations: list[Invocation]) -> None:
    print()
    print_outcomes(count_outcomes(invocations))
    print()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m demo", description=__doc__)
    parser.add_argument("--transfers", type=int, default=300, help="at least 10; default 300")
    parser.add_argument("--template", type=Path, default=TEMPLATE)
    options = parser.parse_args(arguments)
    count, start = max(options.transfers, 10), time.monotonic()

    with (
        PaymentServer() as payments,
        LocalStack.from_template(options.template, {"PaymentApiUrl": payments.url}) as stack,
    ):
        checks = ledger(stack, count) | statements(stack, count) | orders(stack, payments)

    print(f"\n4. Checks, after {time.monotonic() - start:.0f} s\n")
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
