"""DBOS: a workflow for each message, named after its key, with the same SQL in one transaction.

It reaches only the database. Telemetry is off, and it has no key for DBOS's own services.
"""

import os

from dbos import DBOS, SetWorkflowID, SQLAlchemyDatasource

from benchmarks.contenders.batches import THREADS, on_threads
from benchmarks.contenders.business import Transfer
from benchmarks.contenders.sql import ledger

URL = os.environ["DATABASE_URL"]

DBOS(
    config={
        "name": "benchmark",
        "system_database_url": URL,
        "db_engine_kwargs": {"pool_pre_ping": False},  # saves a round trip for each transaction
        "executor_id": str(os.getpid()),  # or each process would recover the others' workflows
        "enable_otlp": False,
        "conductor_key": None,
        "log_level": "ERROR",
    }
)
database = SQLAlchemyDatasource.create(URL, {"pool_size": THREADS})


def move(transfer: Transfer) -> None:
    ledger.post(transfer, database.sql_session().connection().exec_driver_sql)


def apply(transfer: Transfer) -> None:
    database.run_tx_step({"isolation_level": "SERIALIZABLE"}, move, transfer)


workflow = DBOS.workflow()(apply)


def post(transfer: Transfer) -> None:
    with SetWorkflowID(transfer.id):
        workflow(transfer)


DBOS.launch()
transfers = on_threads(Transfer, post)
