"""A deployed stack, as the operator commands find it: its consumers, queues and tables."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import boto3
from botocore.config import Config

from onceward._aws import sdk
from onceward.cli.common.output import CliError
from onceward.local.names import choose, short_name

_CONFIG = Config(
    connect_timeout=5,
    read_timeout=30,
    retries={"mode": "standard"},
    max_pool_connections=sdk.THREADS,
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

    @property
    def fifo(self) -> bool:
        return self.name.endswith(".fifo")


@dataclass(frozen=True)
class Source:
    """A queue and the consumer that it feeds."""

    name: str
    other_names: tuple[str, ...]
    queue: Queue
    table: str
    state: str  # of the event source mapping


class Deployment:
    def __init__(
        self, stack: str, profile: str | None, region: str | None, endpoint_url: str | None
    ) -> None:
        self.name = stack
        session = boto3.Session(profile_name=profile, region_name=region)
        if not session.region_name:
            raise CliError("no region is set: give --region, or set AWS_REGION")
        # These commands send messages with the layer's code, which uses boto3's default session.
        session.client = partial(session.client, endpoint_url=endpoint_url)
        boto3.DEFAULT_SESSION = session
        sdk.reset()
        client = partial(session.client, config=_CONFIG)
        try:
            self.sqs = client("sqs")
            self.dynamodb = client("dynamodb")
            self._lambda = client("lambda")
            self._logical = dict(self._resources(client("cloudformation"), stack))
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
        )

    def sources(self) -> list[Source]:
        # Listing by function would leave out the mappings of its aliases, so list them all.
        pages = self._lambda.get_paginator("list_event_source_mappings").paginate()
        found = []
        for mapping in pages.search("EventSourceMappings[]"):
            arn = mapping.get("EventSourceArn", "")
            function = mapping["FunctionArn"].split(":")[6]
            logical = self._logical.get(("AWS::Lambda::Function", function))
            if logical and ":sqs:" in arn and (table := self._table_of(mapping["FunctionArn"])):
                found.append((logical, function, self.queue(arn), table, mapping["State"]))
        if not found:
            raise CliError(
                f"stack {self.name} has no consumer: no function of it has both"
                " an SQS event source and the variable IDEMPOTENCY_TABLE"
            )
        uses = Counter(short_name(logical) for logical, *_ in found)
        sources = []
        for logical, function, queue, table, state in found:
            queue_id = self._logical.get(("AWS::SQS::Queue", queue.name), queue.name)
            names = (logical, function, queue.name, queue_id)
            name = short_name(logical) if uses[short_name(logical)] == 1 else queue.name
            sources.append(Source(name, names, queue, table, state))
        return sorted(sources, key=lambda source: source.name)

    def tables(self) -> list[str]:
        """The idempotency tables that the stack's functions use."""
        functions = [name for kind, name in self._logical if kind == "AWS::Lambda::Function"]
        tables = sorted({table for name in functions if (table := self._table_of(name))})
        if not tables:
            raise CliError(f"no function of stack {self.name} has the variable IDEMPOTENCY_TABLE")
        return tables

    def _table_of(self, function: str) -> str | None:
        settings = self._lambda.get_function_configuration(FunctionName=function)
        environment = settings.get("Environment") or {}
        if problem := environment.get("Error"):
            raise CliError(f"cannot read the variables of {function}: {problem.get('Message')}")
        table: str | None = environment.get("Variables", {}).get("IDEMPOTENCY_TABLE")
        return table

    def _resources(self, cloudformation: Any, stack: str) -> Iterator[tuple[tuple[str, str], str]]:
        """Each resource's (type, name) and logical id, including those in nested stacks."""
        pages = cloudformation.get_paginator("list_stack_resources").paginate(StackName=stack)
        for resource in pages.search("StackResourceSummaries[?PhysicalResourceId]"):
            kind, physical = resource["ResourceType"], resource["PhysicalResourceId"]
            if kind == "AWS::CloudFormation::Stack":
                yield from self._resources(cloudformation, physical)
            else:
                yield (kind, physical.rpartition("/")[2]), resource["LogicalResourceId"]


def pick(sources: list[Source], typed: str | None) -> Source:
    """The consumer that the user named. A stack's only consumer needs no name."""
    by_name = {source.name: source for source in sources}
    if typed is not None:
        names = {name: source.other_names for name, source in by_name.items()}
        return by_name[choose(typed, names, "consumer")]
    if len(by_name) > 1:
        raise CliError(f"name a consumer: {', '.join(by_name)}")
    return sources[0]
