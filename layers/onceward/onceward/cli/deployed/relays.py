"""The relay of an idempotency table: which function it is, how far behind, and what it parked."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from onceward._core.stored.records import Record
from onceward._outbox import outgoing, parking
from onceward.cli.deployed.deployment import Deployment, function_name
from onceward.local.records import Kind

LAG_MINUTES = 15


@dataclass(frozen=True)
class Relay:
    function: str
    mapping: dict[str, Any]  # as Lambda lists it
    # Turning a stream off and on makes a new one, and the mapping stays on the old one.
    on_latest_stream: bool


def find_relay(deployment: Deployment, table: str) -> Relay | None:
    """The function that reads the table's stream and names that table. It may be in any stack."""
    facts = deployment.dynamodb.describe_table(TableName=table)["Table"]
    enabled = facts.get("StreamSpecification", {}).get("StreamEnabled")
    latest = facts.get("LatestStreamArn") if enabled else None
    relays = [
        Relay(function_name(one["FunctionArn"]), one, one["EventSourceArn"] == latest)
        for one in deployment.mappings
        if one.get("EventSourceArn", "").startswith(facts["TableArn"] + "/stream/")
        and deployment.table_of(one["FunctionArn"]) in (facts["TableName"], facts["TableArn"])
    ]
    relays.sort(key=lambda one: (not one.on_latest_stream, one.mapping["State"] != "Enabled"))
    return relays[0] if relays else None


def lag_of(deployment: Deployment, relay: Relay) -> float | None:
    """Seconds, in the last minute that it ran. Lambda reports none for a relay that did not run."""
    now = datetime.now(UTC)
    points = deployment.client("cloudwatch").get_metric_statistics(
        Namespace="AWS/Lambda",
        MetricName="IteratorAge",
        Dimensions=[{"Name": "FunctionName", "Value": relay.function}],
        StartTime=now - timedelta(minutes=LAG_MINUTES),
        EndTime=now + timedelta(minutes=1),
        Period=60,
        Statistics=["Maximum"],
    )["Datapoints"]
    return max(points, key=lambda one: one["Timestamp"])["Maximum"] / 1000 if points else None


def count_parked(deployment: Deployment, table: str, pages: int | None) -> tuple[int, bool]:
    """How many messages are parked, and whether the whole table was read to count them."""
    counts: list[int] = []

    def visit(record: Record) -> None:
        try:
            counts.append(len(outgoing.decode(record["messages"])))
        except ValueError:  # an outbox that the relay could not read either
            counts.append(1)

    parked = Kind(parking.PREFIX, fields=["messages"])
    whole = deployment.table_named(table).scan(parked, visit, pages)
    return sum(counts), whole
