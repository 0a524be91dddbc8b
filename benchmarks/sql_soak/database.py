"""The ledger's tables: how they begin, and what they hold."""

from __future__ import annotations

from typing import Any

import psycopg
from psycopg.rows import dict_row

from benchmarks.sql_soak.audit import EndState

Connection = psycopg.Connection[Any]

# No constraint keeps a transfer from being recorded twice, or an account from being overdrawn.
TABLES = """
CREATE TABLE accounts (id text PRIMARY KEY, cents bigint NOT NULL);
CREATE TABLE transfers (
    position bigserial, transfer_id text, source text, target text, cents bigint, status text
);
"""


def create(connection: Connection, balances: dict[str, int]) -> None:
    connection.execute(TABLES)
    with connection.cursor().copy("COPY accounts FROM STDIN") as copy:
        for row in balances.items():
            copy.write_row(row)
    connection.execute("ANALYZE accounts")


def missing(connection: Connection, keys: set[str]) -> list[str]:
    query = "SELECT unnest(%s::text[]) EXCEPT SELECT transfer_id FROM transfers"
    return [key for (key,) in connection.execute(query, [list(keys)])]


def end_state(connection: Connection, dead_letters: list[str], lost: list[str]) -> EndState:
    balances = dict(connection.execute("SELECT id, cents FROM accounts").fetchall())
    rows = connection.cursor(row_factory=dict_row).execute("TABLE transfers ORDER BY position")
    ((receipts,),) = connection.execute("SELECT count(*) FROM onceward.receipts")
    return EndState(balances, rows.fetchall(), receipts, dead_letters, lost)
