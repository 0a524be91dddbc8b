"""DynamoDB as the core sees it."""

from __future__ import annotations

from collections.abc import Mapping

from onceward._core.store import Batch
from onceward._stores.dynamodb.api import layout, wire
from onceward._stores.dynamodb.api.records import DeployRecords, TableRecords
from onceward._stores.dynamodb.batching.read_ahead import Recent
from onceward._stores.dynamodb.batching.session import PlanningSession
from onceward.errors import SetupError


class DynamoDB:
    def __init__(self, environment: Mapping[str, str]) -> None:
        if not (name := environment.get("IDEMPOTENCY_TABLE")):
            raise SetupError(
                "set the environment variable IDEMPOTENCY_TABLE to the name of a DynamoDB table "
                "with partition key 'id' and TTL on 'expiration'. For others, see docs/migrating.md"
            )
        self.layout = layout.of(environment)
        self.table = wire.records(layout.RecordTable(name, self.layout))
        self.records, self.deploys = TableRecords(self.table), DeployRecords(self.table)
        self._recent = Recent()

    def session(self, batch: Batch) -> PlanningSession:
        return PlanningSession(self.table, self._recent, batch)

    def describe(self, error: BaseException) -> str | None:
        return None  # handlers meet only our own errors, and those of boto3

    def forget(self) -> None:
        """Drop what was learnt from earlier batches, as a new process would."""
        self._recent = Recent()
