"""Loads a project's schema into an empty database."""

from __future__ import annotations

import os
import re
from contextlib import nullcontext

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus

from onceward.local.isolation import environment
from onceward.local.names import StackError
from onceward.local.postgres import addresses, routing
from onceward.local.postgres.link import Connection, connect, reason_of
from onceward.local.postgres.schemas import Recipe, Script
from onceward.local.postgres.scripts import Statement, statements

_HARMLESS_COMMAND = re.compile(r"\\(restrict|unrestrict|echo|set\s+ON_ERROR_STOP)\b")
_BEYOND_THE_DATABASE = re.compile(r"(CREATE|ALTER|DROP) (DATABASE|SYSTEM|TABLESPACE)\b")
# A dump names the roles of the server that it came from, and the settings of its own version.
_MAY_NAME_THE_ABSENT = re.compile(r"(GRANT|REVOKE|SET|ALTER DEFAULT PRIVILEGES|ALTER.* OWNER TO)\b")
# Roles belong to the server, so one that a schema makes is still there at its next load.
_MAKES_A_ROLE = re.compile(r"CREATE (ROLE|USER)\b")


def load(recipe: Recipe, url: str) -> None:
    if callable(recipe):
        # Alembic's env.py usually finds an address of its own, which must lead here too.
        with environment(addresses.pointing(os.environ, url)), routing.routed(routing.to(url)):
            recipe(url)
        return
    for script in recipe:
        with connect(url) as connection:  # a new one, because a dump empties the search path
            _run_script(connection, script)


def _run_script(connection: Connection, script: Script) -> None:
    for statement in statements(script.text):
        try:
            _run(connection, statement)
        except (psycopg.Error, StackError) as error:
            position = error.diag.statement_position if isinstance(error, psycopg.Error) else None
            line = statement.line + statement.text.count("\n", 0, int(position or 0))
            raise StackError(f"{script.path}, line {line}: {reason_of(error)}") from None
    if connection.info.transaction_status != TransactionStatus.IDLE:
        raise StackError(f"{script.path} begins a transaction, and never commits it")


def _run(connection: Connection, statement: Statement) -> None:
    text, words = statement.text, statement.words
    if _HARMLESS_COMMAND.match(text):
        return
    if text.startswith("\\"):
        raise StackError(f"{text.split()[0]} is a command of psql, and a schema holds only SQL")
    if _BEYOND_THE_DATABASE.match(words):
        raise StackError(
            f"a schema stays inside the database that it is given, so remove this "
            f"{' '.join(words.split()[:2])}, or dump without --create"
        )
    if statement.rows is not None:
        with connection.cursor().copy(text) as copy:
            copy.write(statement.rows)
        return
    passed_over: tuple[type[Exception], ...] = ()
    if _MAY_NAME_THE_ABSENT.match(words):
        passed_over = (errors.UndefinedObject,)
    elif _MAKES_A_ROLE.match(words):
        passed_over = (errors.DuplicateObject,)
    # Inside the script's own transaction, an error can be passed over only from a savepoint.
    inside = connection.info.transaction_status == TransactionStatus.INTRANS
    needs_savepoint = inside and passed_over and not words.startswith("SET")
    try:
        with connection.transaction() if needs_savepoint else nullcontext():
            connection.execute(text)
    except passed_over:
        if connection.info.transaction_status == TransactionStatus.INERROR:
            raise
