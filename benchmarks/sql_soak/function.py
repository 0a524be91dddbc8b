"""The ledger in each style of handler. The workers share the messages, each in its own style."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import boto3
from pydantic import BaseModel, PositiveInt
from sqlalchemy import BigInteger
from sqlalchemy.orm import Mapped, mapped_column

from benchmarks.contenders.sql.ledger import CREDIT, DEBIT
from benchmarks.contenders.sql.orm import Account, Base
from onceward import ConditionFailed, Consumer
from onceward._stores.postgres import records
from onceward.postgres import AsyncSqlTransaction, Postgres, SqlTransaction

RECORD = """
INSERT INTO transfers (transfer_id, source, target, cents, status)
VALUES (%(transfer_id)s, %(source)s, %(target)s, %(cents)s, %(status)s)
"""


class Transfer(BaseModel):
    transfer_id: str
    source: str
    target: str
    cents: PositiveInt


class Row(Base):
    __tablename__ = "transfers"
    position: Mapped[int] = mapped_column(primary_key=True)
    transfer_id: Mapped[str]
    source: Mapped[str]
    target: Mapped[str]
    cents: Mapped[int] = mapped_column(BigInteger)
    status: Mapped[str]


class Declined(Exception):
    pass


def staged(transfer: Transfer, tx: SqlTransaction) -> None:
    values, status = vars(transfer), "posted"
    try:
        with tx.savepoint():
            tx.stage(DEBIT, values, rows=1)
            tx.stage(CREDIT, values, rows=1)
    except ConditionFailed:
        status = "declined"
    tx.stage(RECORD, values | {"status": status})


def awaited(transfer: Transfer, tx: SqlTransaction) -> None:
    values, status = vars(transfer), "posted"
    try:
        with tx.savepoint():
            if not all(tx.connection.execute(each, values).rowcount for each in (DEBIT, CREDIT)):
                raise Declined
    except Declined:
        status = "declined"
    tx.connection.execute(RECORD, values | {"status": status})


async def awaited_async(transfer: Transfer, tx: AsyncSqlTransaction) -> None:
    values, status, execute = vars(transfer), "declined", tx.connection.execute
    if (await execute(DEBIT, values)).rowcount:
        if (await execute(CREDIT, values)).rowcount:
            status = "posted"
        else:
            await execute(CREDIT, values | {"target": transfer.source})
    await execute(RECORD, values | {"status": status})


def move(transfer: Transfer, source: Account | None, target: Account | None) -> Row:
    """It writes back what it read with no lock, so only the isolation keeps the sums right."""
    if source is None or target is None or source.cents < transfer.cents:
        return Row(**vars(transfer), status="declined")
    source.cents -= transfer.cents
    target.cents += transfer.cents
    return Row(**vars(transfer), status="posted")


def mapped(transfer: Transfer, tx: SqlTransaction) -> None:
    accounts = [tx.session.get(Account, name) for name in (transfer.source, transfer.target)]
    tx.session.add(move(transfer, *accounts))


async def mapped_async(transfer: Transfer, tx: AsyncSqlTransaction) -> None:
    accounts = [await tx.session.get(Account, name) for name in (transfer.source, transfer.target)]
    tx.session.add(move(transfer, *accounts))


def primary() -> str:
    """The file stands in for a name in DNS, which follows a promotion."""
    return Path(os.environ["DATABASE_URL_FILE"]).read_text()


def ledger(
    flush: Literal["message", "batch"], post: Callable[[Transfer, Any], object], concurrency: int
) -> Consumer:
    store = Postgres(primary, isolation="serializable", flush=flush)
    consumer = Consumer("transfers", store=store, concurrency=concurrency)
    consumer.handler(key="transfer_id")(post)
    return consumer


def break_flush() -> None:
    """Make the flush read its receipts without locking them, so that it waits for nothing."""
    before, lock, after = records._GET.partition("FOR KEY SHARE")
    assert lock, "the flush has changed, and this must follow it"
    records._GET = before + after


if os.environ.get("BREAK_FLUSH"):
    break_flush()

WORKERS: list[tuple[Callable[[Transfer, Any], object], int]] = [
    (staged, 1),
    (awaited, 1),
    (mapped, 1),
    (staged, 4),
    (awaited, 4),
    (awaited_async, 4),
    (mapped_async, 4),
    (staged, 1),
]
MESSAGE = [ledger("message", *worker) for worker in WORKERS]
BATCH = [ledger("batch", *worker) for worker in WORKERS]

# psycopg warns when a conflict ends the ORM's flush. That belongs in the log, with the rest.
logging.getLogger("psycopg").addHandler(logging.StreamHandler(sys.stdout))

# Each new worker would otherwise repeat this work.
boto3.client("sqs")
Base.registry.configure()
