"""Onceward with 100 handlers in flight, plain and async."""

from benchmarks.contenders import ours
from benchmarks.contenders.business import Transfer
from benchmarks.contenders.ours import accounts, entries
from benchmarks.contenders.payments import charge_async
from onceward import AsyncTransaction, ConditionFailed, Consumer

transfers = Consumer("transfers", concurrency=100)
checkouts = Consumer("checkouts", concurrency=100)
async_transfers = Consumer("async-transfers", concurrency=100)
async_checkouts = Consumer("async-checkouts", concurrency=100)

transfers.handler(key="id")(ours.post)
checkouts.handler(key="id")(ours.check_out)


@async_transfers.handler(key="id")
async def post(transfer: Transfer, tx: AsyncTransaction) -> None:
    try:
        tx.add(accounts[transfer.source], "balance", -transfer.cents, floor=0)
    except ConditionFailed:
        tx.put(entries[transfer.id], {"declined": transfer.cents})
        return
    tx.add(accounts[transfer.target], "balance", transfer.cents)


@async_checkouts.handler(key="id")
async def check_out(transfer: Transfer, tx: AsyncTransaction) -> None:
    await tx.call("charge", charge_async, transfer.id, transfer.cents)
    await post(transfer, tx)
