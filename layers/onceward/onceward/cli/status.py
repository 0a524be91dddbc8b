"""`onceward status`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onceward.cli.common.options import Json
from onceward.cli.common.output import CliError, note, print_json, print_table, say
from onceward.cli.deployed.options import Consumer, Endpoint, Profile, Region, Stack, connect

if TYPE_CHECKING:
    from onceward.cli.deployed.deployment import Deployment

# Only a scan finds parked messages, and the table holds months of receipts. This many pages for
# each of the scan's four segments come to 16 MB.
_PAGES = 4


def status(
    consumer: Consumer = None,
    stack: Stack = None,
    whole: Annotated[
        bool, typer.Option("--scan", help="Count parked messages in all of a table over 16 MB.")
    ] = False,
    profile: Profile = None,
    region: Region = None,
    endpoint_url: Endpoint = None,
    as_json: Json = False,
) -> None:
    """Show waiting, in-flight and dead messages, and the relay's lag and parked messages."""
    deployment = connect(stack, consumer, profile, region, endpoint_url)
    sources = deployment.named(consumer)
    rows = []
    for source in sources:
        queue = source.queue
        dead = deployment.queue(queue.dead_letter_arn) if queue.dead_letter_arn else None
        rows.append(
            {
                "consumer": source.name,
                "waiting": queue.waiting,
                "in_flight": queue.in_flight,
                "delayed": queue.delayed,
                "dead_letters": dead.waiting + dead.in_flight if dead else None,
                "mapping": source.state,
                "queue": queue.name,
            }
        )
    tables = sorted({source.table for source in sources if source.table})
    relays = {table: _relay(deployment, table, whole) for table in tables}
    if as_json:
        pairs = zip(rows, sources, strict=True)
        print_json([row | {"relay": relays.get(source.table or "")} for row, source in pairs])
    else:
        headers = [name.replace("_", " ") for name in rows[0]]
        print_table(headers, [list(row.values()) for row in rows])
        if relays:
            say()
            headers = ["relay", "mapping", "lag", "parked", "table", "last result"]
            print_table(headers, map(_cells, relays.values()))
    for relay in relays.values():
        for line in relay["notes"]:
            note(line)


def _relay(deployment: Deployment, table: str, whole: bool) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError, ClientError

    from onceward.cli.deployed import relays

    notes: list[str] = []
    unknown = ("function", "mapping", "last_result", "lag_seconds", "parked", "parked_is_exact")
    row: dict[str, Any] = {"table": table, **dict.fromkeys(unknown), "notes": notes}

    @contextmanager
    def reading(what: str) -> Iterator[None]:
        """A role that may read only the queues still gets their figures."""
        try:
            yield
        except (BotoCoreError, ClientError, CliError) as error:
            notes.append(f"Could not read {what} of {table}: {error}")

    relay = None
    with reading("the relay"):
        relay = relays.find_relay(deployment, table)
        if relay is None:
            notes.append(f"No relay reads the stream of {table}, so nothing published is sent.")
    if relay:
        row["function"], row["mapping"] = relay.function, relay.mapping["State"]
        row["last_result"] = relay.mapping.get("LastProcessingResult")
        if not relay.on_latest_stream:
            notes.append(f"{relay.function} reads a closed stream, so nothing published is sent.")
        elif row["mapping"] == "Disabled":
            notes.append(f"{relay.function} is disabled. The stream keeps messages for 24 hours.")
        with reading("the relay's lag"):
            row["lag_seconds"] = relays.lag_of(deployment, relay)
    with reading("the parked messages"):
        parked, exact = relays.count_parked(deployment, table, None if whole else _PAGES)
        row["parked"], row["parked_is_exact"] = parked, exact
        if not exact:
            notes.append(f"Only part of {table} was read for parked messages. --scan reads it all.")
        if parked:
            notes.append("`onceward outbox replay` sends parked messages.")
    return row


def _cells(relay: dict[str, Any]) -> list[object]:
    lag = None if relay["lag_seconds"] is None else f"{relay['lag_seconds']:,.1f} s"
    parked = f"{relay['parked']} or more" if relay["parked_is_exact"] is False else relay["parked"]
    return [relay["function"], relay["mapping"], lag, parked, relay["table"], relay["last_result"]]
