"""What is deployed, found from a stack's name or a function's: consumers, queues and tables."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import boto3
from botocore.config import Config

from onceward._aws import sdk
from onceward._concurrency import jobs
from onceward._stores.dynamodb import schedules
from onceward.cli.common.output import CliError, note
from onceward.cli.deployed.table import DeployedTable
from onceward.local.names import choose, short_name
from onceward.local.template.blueprint import STORE_VARIABLE

_CONFIG = Config(
    connect_timeout=5,
    read_timeout=30,
    retries={"mode": "standard"},
    max_pool_connections=jobs.THREADS,
)


@dataclass(frozen=True)
class Queue:
    name: str
    arn: str
    url: str
    waiting: int
    in_flight: int
    delayed: int
    max_bytes: int
    dead_letter_arn: str | None
    attributes: dict[str, str] = field(compare=False)  # as SQS gives them

    @property
    def fifo(self) -> bool:
        return self.name.endswith(".fifo")


@dataclass(frozen=True)
class SourceQueue:
    """A queue and the consumer that it feeds."""

    name: str
    other_names: tuple[str, ...]
    queue: Queue
    table: str | None  # a consumer on PostgreSQL has none
    mapping: dict[str, Any] = field(compare=False)  # as Lambda lists it
    # `check` reports a layout that is not valid, so it is only read when a command needs records.
    _open: Callable[[], DeployedTable] = field(compare=False, repr=False)

    @cached_property
    def records(self) -> DeployedTable:
        return self._open()

    @property
    def state(self) -> str:
        return str(self.mapping["State"])


def function_name(arn: str) -> str:
    return arn.split(":")[6]


class Deployment:
    """A CloudFormation stack or, without one, what `function` names: a function or its queue."""

    def __init__(
        self,
        stack: str | None,
        function: str | None,
        profile: str | None,
        region: str | None,
        endpoint_url: str | None,
    ) -> None:
        if not stack and not function:
            raise CliError("name a Lambda function, or give --stack")
        self._function = "" if stack else (function or "").strip()
        self.label = f"stack {stack}" if stack else self._function
        if self._function.startswith("arn:") and self._function.count(":") >= 5:
            region = self._function.split(":")[3]
        session = boto3.Session(profile_name=profile, region_name=region)
        if not session.region_name:
            raise CliError("no region is set: give --region, or set AWS_REGION")
        # The layer's code, which sends messages and reads records, uses boto3's default session.
        session.client = partial(session.client, endpoint_url=endpoint_url)
        boto3.DEFAULT_SESSION = session
        sdk.reset()
        self.client = client = partial(session.client, config=_CONFIG)
        self._configurations: dict[str, dict[str, Any]] = {}
        try:
            self.sqs = client("sqs")
            self.dynamodb = client("dynamodb")
            self._lambda = client("lambda")
            self._logical = dict(self._resources(client("cloudformation"), stack)) if stack else {}
        except ValueError as error:  # botocore's answer to a malformed endpoint or setting
            raise CliError(f"check the endpoint and the AWS settings: {error}") from None

    def queue(self, arn: str) -> Queue:
        """The queue as it stands now."""
        *_, account, name = arn.split(":")
        url = self.sqs.get_queue_url(QueueName=name, QueueOwnerAWSAccountId=account)["QueueUrl"]
        facts = self.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
        redrive_policy = json.loads(facts.get("RedrivePolicy") or "{}")
        return Queue(
            name,
            arn,
            url,
            waiting=int(facts["ApproximateNumberOfMessages"]),
            in_flight=int(facts["ApproximateNumberOfMessagesNotVisible"]),
            delayed=int(facts["ApproximateNumberOfMessagesDelayed"]),
            max_bytes=int(facts["MaximumMessageSize"]),
            dead_letter_arn=redrive_policy.get("deadLetterTargetArn"),
            attributes=facts,
        )

    @cached_property
    def mappings(self) -> list[dict[str, Any]]:
        """All in the Region, since listing by function would leave out those of its aliases."""
        pages = self._lambda.get_paginator("list_event_source_mappings").paginate()
        return list(pages.search("EventSourceMappings[]"))

    def configuration(self, function: str) -> dict[str, Any]:
        """The settings of a function, or of the version or alias that its ARN names."""
        if function not in self._configurations:
            found = self._lambda.get_function_configuration(FunctionName=function)
            self._configurations[function] = found
        return self._configurations[function]

    def _covers(self, mapping: dict[str, Any]) -> bool:
        arn, source = mapping["FunctionArn"], mapping.get("EventSourceArn", "")
        if not self._function:
            return ("AWS::Lambda::Function", function_name(arn)) in self._logical
        parts = arn.split(":")
        names = [arn, ":".join(parts[:7]), ":".join(parts[6:]), parts[6]]
        if ":sqs:" in source:
            names += [source, source.rpartition(":")[2]]
        return self._function in names

    @cached_property
    def sources(self) -> list[SourceQueue]:
        found = []
        for mapping in filter(self._covers, self.mappings):
            arn, function = mapping.get("EventSourceArn", ""), function_name(mapping["FunctionArn"])
            logical = self._logical.get(("AWS::Lambda::Function", function))
            if ":sqs:" not in arn:
                continue
            table = self.table_of(mapping["FunctionArn"])
            if table or self._on_postgres(mapping["FunctionArn"]):
                name = short_name(logical) if logical else function
                found.append((name, logical or function, self.queue(arn), table, mapping))
        if not found:
            hint = ". Give a function's whole name, or --stack" if self._function else ""
            raise CliError(
                f"found no consumer for {self.label}: that is a function with both an SQS event"
                f" source and the variable IDEMPOTENCY_TABLE, or {STORE_VARIABLE}=postgres{hint}"
            )
        uses = Counter(name for name, *_ in found)
        sources = []
        for name, logical, queue, table, mapping in found:
            queue_id = self._logical.get(("AWS::SQS::Queue", queue.name), queue.name)
            names = (logical, function_name(mapping["FunctionArn"]), queue.name, queue_id)
            name = name if uses[name] == 1 else queue.name
            others = (*names, self._function or name)
            records = partial(self._table, name, mapping["FunctionArn"])
            sources.append(SourceQueue(name, others, queue, table, mapping, records))
        return sorted(sources, key=lambda source: source.name)

    def named(self, consumer: str | None) -> list[SourceQueue]:
        """The sources that a command's CONSUMER stands for. A function may read several queues."""
        sources = self.sources
        return sources if consumer is None or self._function else [pick(sources, consumer)]

    def has_other_sources(self, dead: Queue, known: int) -> bool:
        """Whether more than the `known` queues use this dead-letter queue.

        A stack's own resources answer that. A function's name says nothing of its neighbours.
        """
        if not self._function:
            return False
        reply = self.sqs.list_dead_letter_source_queues(QueueUrl=dead.url)
        return len(reply.get("queueUrls", ())) > known

    def tables(self) -> list[DeployedTable]:
        """The idempotency tables that the functions use, once for each layout."""
        tables = {self._table(name, name) for name in self._functions() if self.table_of(name)}
        if not tables:
            self.require_records(None)
            raise CliError(
                f"found no function with the variable IDEMPOTENCY_TABLE for {self.label}"
            )
        return sorted(tables, key=lambda table: (table.name, table.layout.text))

    def require_records(self, consumer: str | None) -> None:
        """For a command that reads records: refuses a consumer on PostgreSQL, and notes others.

        Finding nothing about such a consumer in the other consumers' tables would mean nothing.
        """
        functions = self._functions()
        for function in filter(self._on_postgres, functions):
            name = self._logical.get(("AWS::Lambda::Function", function), function)
            is_named = consumer and short_name(consumer) in map(short_name, (name, function))
            if is_named or not any(map(self.table_of, functions)):
                raise _unreadable(name)
            note(f"Left out: {_unreadable(name)}.")

    def _on_postgres(self, function: str) -> bool:
        return self._variables(function).get(STORE_VARIABLE) == "postgres"

    def _functions(self) -> list[str]:
        if not self._function:
            return [name for kind, name in self._logical if kind == "AWS::Lambda::Function"]
        fed = [one["FunctionArn"] for one in self.mappings if self._covers(one)]
        return fed or [self._function]

    def table_named(self, name: str) -> DeployedTable:
        """For what the relay stores, which is the same in every partition's layout."""
        first, *others = (table for table in self.tables() if table.name == name)
        for other in others:
            first.check_agrees_with(other)
        return first

    def _table(self, label: str, function: str) -> DeployedTable:
        if self._on_postgres(function):
            raise _unreadable(label)
        return DeployedTable.of(label, self._variables(function), self.dynamodb)

    def scheduler_roles(self) -> dict[DeployedTable, str | None]:
        """Each idempotency table, with the role that its relay gives to schedules, if any."""
        roles: dict[str, str | None] = {table.name: None for table in self.tables()}
        for mapping in self.mappings:
            for table in roles:
                if f":table/{table.rpartition('/')[2]}/stream/" in mapping.get(
                    "EventSourceArn", ""
                ):
                    role = self._variables(mapping["FunctionArn"]).get(schedules.ROLE_VARIABLE)
                    roles[table] = roles[table] or role
        return {self.table_named(table): role for table, role in roles.items()}

    def table_of(self, function: str) -> str | None:
        if self._on_postgres(function):  # it may have the variable from Globals, and never use it
            return None
        return self._variables(function).get("IDEMPOTENCY_TABLE")

    def _variables(self, function: str) -> dict[str, str]:
        environment = self.configuration(function).get("Environment") or {}
        if problem := environment.get("Error"):
            raise CliError(f"cannot read the variables of {function}: {problem.get('Message')}")
        return dict(environment.get("Variables", {}))

    def _resources(self, cloudformation: Any, stack: str) -> Iterator[tuple[tuple[str, str], str]]:
        """Each resource's (type, name) and logical id, including those in nested stacks."""
        pages = cloudformation.get_paginator("list_stack_resources").paginate(StackName=stack)
        for resource in pages.search("StackResourceSummaries[?PhysicalResourceId]"):
            kind, physical = resource["ResourceType"], resource["PhysicalResourceId"]
            if kind == "AWS::CloudFormation::Stack":
                yield from self._resources(cloudformation, physical)
            else:
                yield (kind, physical.rpartition("/")[2]), resource["LogicalResourceId"]


def _unreadable(name: str) -> CliError:
    return CliError(f"{name} keeps its records in PostgreSQL, which this command cannot read yet")


def pick(sources: list[SourceQueue], typed: str | None) -> SourceQueue:
    """The consumer that the user named. A stack's only consumer needs no name."""
    by_name = {source.name: source for source in sources}
    if typed is not None:
        names = {name: source.other_names for name, source in by_name.items()}
        return by_name[choose(typed, names, "consumer")]
    if len(by_name) > 1:
        raise CliError(f"name a consumer: {', '.join(by_name)}")
    return sources[0]
