"""A ledger: opens accounts and moves money between them, with no overdraft."""

import os
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from onceward import ConditionFailed, Consumer, Table, Topic, Transaction

MAX_CENTS = 10**15

accounts = Table(os.environ["ACCOUNTS_TABLE"], key="account_id")
transfers = Table(os.environ["TRANSFERS_TABLE"], key="transfer_id")
ledger_events = Topic(os.environ["LEDGER_TOPIC_ARN"])

# An uncaught ConditionFailed here means that an id is already taken, which no retry will change.
consumer = Consumer("transfers", poison=(ConditionFailed,))


def not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("true and false are not amounts")
    return value


# Producers write a whole number as 100, 100.0 or "100". A fraction of a cent is refused.
Cents = Annotated[int, Field(le=MAX_CENTS), BeforeValidator(not_a_boolean)]


class Opening(BaseModel):
    account_id: str
    cents: Cents = Field(default=0, ge=0)


class Transfer(BaseModel):
    transfer_id: str
    source: str
    target: str
    cents: Cents = Field(gt=0)


@consumer.handler(type="open", key="account_id")
def open_account(opening: Opening, tx: Transaction) -> None:
    tx.put(accounts[opening.account_id], {"balance": opening.cents}, if_absent=True)
    tx.publish(ledger_events, {"type": "opened", **opening.model_dump()})


@consumer.handler(type="transfer", key="transfer_id")
def post(transfer: Transfer, tx: Transaction) -> None:
    if transfer.source == transfer.target:
        record(transfer, tx, "declined", reason="same account")
        return
    try:
        with tx.savepoint():  # both sides or neither
            tx.add(accounts[transfer.source], "balance", -transfer.cents, floor=0)
            tx.add(accounts[transfer.target], "balance", transfer.cents)
    except ConditionFailed as failure:
        reason = "unknown account" if failure.item is None else "insufficient funds"
        record(transfer, tx, "declined", reason=reason)
    else:
        record(transfer, tx, "posted")


def record(transfer: Transfer, tx: Transaction, status: str, **details: str) -> None:
    entry = transfer.model_dump() | details
    tx.put(transfers[transfer.transfer_id], {"status": status, **entry}, if_absent=True)
    tx.publish(ledger_events, {"type": status, **entry})
