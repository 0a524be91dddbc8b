"""What `invoke`, `run` and `serve` share: their options, and the stack that those describe."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onceward.cli.common.files import Entry, read_messages
from onceward.cli.common.options import local_extra, parse_parameter
from onceward.cli.common.output import CliError, note

if TYPE_CHECKING:
    from onceward.local import LocalStack

Template = Annotated[
    Path | None,
    typer.Option(
        "--template",
        "-t",
        metavar="FILE",
        help="The template.  [default: template.yaml, or the one in cdk.out]",
    ),
]
Seed = Annotated[
    Path | None,
    typer.Option("--seed", metavar="FILE", help='Items to start with: {"TABLE": [ITEM, ...]}.'),
]
Schema = Annotated[
    Path | None,
    typer.Option(
        "--schema",
        metavar="PATH",
        help="For PostgreSQL: a file of SQL, or a folder of them.  [default: schema.sql]",
    ),
]
Database = Annotated[
    str | None,
    typer.Option(
        "--database",
        metavar="URL",
        help="Make a temporary database on this PostgreSQL server, instead of starting one.",
    ),
]
Logs = Annotated[bool, typer.Option("--logs", help="Show what the functions print.")]


def read_object(path: Path, what: str) -> Entry:
    first, *others = read_messages(path)
    if others or not first.body.startswith("{"):
        raise CliError(f"{path} must hold one JSON object: {what}")
    return first


@contextmanager
def open_stack(
    template: Path,
    parameters: list[str] | None,
    seed: Path | None,
    schema: Path | None,
    database: str | None,
) -> Iterator[LocalStack]:
    """Functions run in child processes, so one that dies does not end the command."""
    values = dict(map(parse_parameter, parameters or []))
    items = _read_seed(seed) if seed else {}
    with local_extra():
        from onceward.local import LocalStack
    with LocalStack.from_template(
        template, values, processes=True, schema=schema, database=database
    ) as stack:
        for line in stack.blueprint.notes:
            note(line)
        if stack.has_database and not stack.database.has_schema:
            note("The database is empty: there is no schema.sql, and no --schema was given.")
        for table, rows in items.items():
            stack.seed(table, *rows)
        yield stack


def _read_seed(path: Path) -> dict[str, list[dict[str, Any]]]:
    tables: dict[str, Any] = read_object(path, '{"TABLE": [ITEM, ...]}').value
    for table, items in tables.items():
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise CliError(f"{path}: {table!r} must be a list of items")
    return tables
