"""The jobs on Onceward, with default settings."""

import os
from typing import Any

from benchmarks.contenders.business import Payment, Transfer, after_purchase, order_status
from benchmarks.contenders.payments import charge
from onceward import ConditionFailed, Consumer, Table, Transaction

accounts = Table(os.environ["ACCOUNTS_TABLE"], key="account_id")
entries = Table(os.environ["ENTRIES_TABLE"], key="id")
placed = Table(os.environ["ORDERS_TABLE"], key="account", sort_key="id", queried=True)

transfers = Consumer("transfers")
checkouts = Consumer("checkouts")
inserts = Consumer("inserts")
purchases = Consumer("purchases")
orders = Consumer("orders")
uploads = Consumer("uploads")
lines = Consumer("lines")


@transfers.handler(key="id")
def post(transfer: Transfer, tx: Transaction) -> None:
    try:
        tx.add(accounts[transfer.source], "balance", -transfer.cents, floor=0)
    except ConditionFailed:
        tx.put(entries[transfer.id], {"declined": transfer.cents})
        return
    tx.add(accounts[transfer.target], "balance", transfer.cents)


@checkouts.handler(key="id")
def check_out(transfer: Transfer, tx: Transaction) -> None:
    tx.call("charge", charge, transfer.id, transfer.cents)
    post(transfer, tx)


@inserts.handler(key="id")
def insert(payment: Payment, tx: Transaction) -> None:
    tx.put(entries[payment.id], payment, if_absent=True)


@purchases.handler(key="id")
def purchase(payment: Payment, tx: Transaction) -> None:
    account = tx.get(accounts[payment.account])
    if account is None:
        raise LookupError("no such account")
    balance, points = after_purchase(int(account["balance"]), int(account["points"]), payment.cents)
    tx.update(accounts[payment.account], {"balance": balance, "points": points})


@orders.handler(key="id")
def order(payment: Payment, tx: Transaction) -> None:
    status = order_status([row["status"] for row in tx.query(placed, payment.account)])
    tx.put(placed[payment.account, payment.id], {"status": status, "cents": payment.cents})


# The insert again, from the two kinds of message that are not the sender's own JSON.
@uploads.handler(key="s3.object.key")
def upload(record: dict[str, Any], tx: Transaction) -> None:
    bucket, file = record["s3"]["bucket"], record["s3"]["object"]
    tx.put(entries[file["key"]], {"account": bucket["name"], "cents": file["size"]}, if_absent=True)


@lines.handler(key="message_id()")
def line(text: str, tx: Transaction) -> None:
    key, account, cents, _ = text.split(" ", 3)
    tx.put(entries[key], {"account": account, "cents": int(cents)}, if_absent=True)
