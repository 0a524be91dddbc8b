"""The usual recipe around the same SQL. Its records are in DynamoDB, so a crash can repeat it."""

from benchmarks.contenders.business import Transfer
from benchmarks.contenders.sql import ledger
from benchmarks.contenders.sql.transactions import commit
from benchmarks.contenders.usual import consumer


def post(message: Transfer) -> None:
    commit(lambda connection: ledger.post(message, connection.execute))


transfers = consumer(Transfer, post)
