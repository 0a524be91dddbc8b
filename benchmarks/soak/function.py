"""The real ledger with a checkout added, loaded once by the process that workers are forked from.

The workers share the messages, as the old and new code of a deploy would, but some run one handler
at a time, some run them on threads, and some run async ones.
"""

from collections.abc import Callable
from typing import Any, cast

import boto3

from benchmarks.contenders.payments import charge, charge_async, refund
from functions.transfers import app
from functions.transfers.app import Opening, Transfer
from onceward import AsyncTransaction, ConditionFailed, Consumer, Transaction
from onceward.cli.starter.functions.relay.app import relay

__all__ = ["CONSUMERS", "relay"]


def staging(tx: AsyncTransaction) -> Transaction:
    """The ledger's functions only stage writes, which both kinds of transaction do alike."""
    return cast(Transaction, tx)


def reserve(transfer: Transfer, tx: Transaction | AsyncTransaction) -> bool:
    try:
        with tx.savepoint():
            tx.add(app.accounts[transfer.source], "balance", -transfer.cents, floor=0)
            tx.add(app.accounts[transfer.target], "balance", transfer.cents)
    except ConditionFailed:
        return False
    return True


def check_out(transfer: Transfer, tx: Transaction) -> None:
    """Another worker may empty the account after the charge, which must then be refunded."""
    if reserve(transfer, tx):
        reference = tx.call("charge", charge, transfer.transfer_id, transfer.cents)
        app.record(transfer, tx, "posted", charge=reference)
    else:
        app.record(transfer, tx, "declined")


async def check_out_async(transfer: Transfer, tx: AsyncTransaction) -> None:
    if reserve(transfer, tx):
        reference = await tx.call("charge", charge_async, transfer.transfer_id, transfer.cents)
        app.record(transfer, staging(tx), "posted", charge=reference)
    else:
        app.record(transfer, staging(tx), "declined")


async def open_async(opening: Opening, tx: AsyncTransaction) -> None:
    app.open_account(opening, staging(tx))


async def post_async(transfer: Transfer, tx: AsyncTransaction) -> None:
    app.post(transfer, staging(tx))


def ledger(concurrency: int, pay: Callable[..., Any], *handlers: Callable[..., Any]) -> Consumer:
    consumer = Consumer("transfers", poison=(ConditionFailed,), concurrency=concurrency)
    keys = {"open": "account_id", "transfer": "transfer_id", "checkout": "transfer_id"}
    for (kind, key), handler in zip(keys.items(), handlers, strict=True):
        consumer.handler(type=kind, key=key)(handler)
    consumer.undo("charge", call=pay)(refund)
    return consumer


CONSUMERS = [
    ledger(16, charge, app.open_account, app.post, check_out),
    ledger(32, charge_async, open_async, post_async, check_out_async),
    ledger(1, charge, app.open_account, app.post, check_out),
]

# boto3 keeps the service models that it has read, which saves each new worker reading them.
for service in ("dynamodb", "dynamodbstreams", "sns", "sqs"):
    boto3.client(service)
