"""`onceward migrate`: Onceward's own tables in a PostgreSQL database."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onceward.cli.common.options import extra
from onceward.cli.common.output import CliError, say
from onceward.errors import SetupError


def migrate(
    database: Annotated[
        str,
        typer.Option(
            envvar="DATABASE_URL",
            metavar="URL",
            show_default=False,
            help="A connection string. The variable keeps its password out of the process list.",
        ),
    ] = "",
    schema: Annotated[
        str, typer.Option(metavar="NAME", help="The `schema` that Postgres(...) is given.")
    ] = "onceward",
    sql: Annotated[
        bool, typer.Option("--sql", help="Print the SQL for your own migrations. Do not connect.")
    ] = False,
    # Typer's own error for a stray argument would repeat it, with its password.
    stray: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
) -> None:
    """Make or upgrade Onceward's tables in PostgreSQL.

    It is safe to run twice, and leaves your own tables alone.
    """
    from onceward._stores.postgres.schema import script

    if stray:
        raise CliError("migrate takes no argument: give --database URL, or set DATABASE_URL")
    if schema != "onceward" and any(Path(schema).glob("*.sql")):
        raise CliError(
            f"{schema} is a folder of SQL, and here --schema names Onceward's own schema"
        )
    try:
        if sql:
            print(script(schema).strip())
        else:
            say(_apply(database.strip(), schema))
    except SetupError as error:
        raise CliError(error) from None


def _apply(database: str, schema: str) -> str:
    from onceward._stores.postgres.schema import VERSION

    if not database:  # or libpq would fall back on whatever database it can find
        raise CliError("name the database: give --database URL, or set DATABASE_URL")
    with extra("postgres"):
        from onceward._stores.postgres import pool

    before = pool.migrate(database, schema)
    if before >= VERSION:
        return f"The schema {schema} is at version {before} already."
    if before:
        return f"Upgraded the schema {schema} from version {before} to {VERSION}."
    return f"Made the schema {schema}, at version {VERSION}."
