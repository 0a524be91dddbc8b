"""What a stack is made of, as plain data: CloudFormation resources with every value resolved."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from onceward.local.names import ACCOUNT, REGION, choose

STREAM_LABEL = "2020-01-01T00:00:00.000"

TABLE = "AWS::DynamoDB::Table"
QUEUE = "AWS::SQS::Queue"
TOPIC = "AWS::SNS::Topic"
BUS = "AWS::Events::EventBus"
FUNCTION = "AWS::Lambda::Function"
LAYER = "AWS::Lambda::LayerVersion"
MAPPING = "AWS::Lambda::EventSourceMapping"

Handler = Callable[[Any, Any], Any]


def is_true(value: object) -> bool:
    return str(value).lower() == "true"


def last_name(reference: str) -> str:
    """The name at the end of a URL or an ARN."""
    return re.split("[:/]", reference)[-1]


@dataclass(frozen=True)
class Resource:
    logical_id: str
    type: str
    name: str
    properties: dict[str, Any] = field(default_factory=dict)

    @property
    def arn(self) -> str:
        *_, service, kind = self.type.lower().split("::")
        paths = {QUEUE: "", TOPIC: "", BUS: "event-bus/", FUNCTION: "function:", TABLE: "table/"}
        region = "" if service == "iam" else REGION
        return f"arn:aws:{service}:{region}:{ACCOUNT}:{paths.get(self.type, kind + '/')}{self.name}"

    @property
    def stream_arn(self) -> str:
        return f"{self.arn}/stream/{STREAM_LABEL}"

    @property
    def ref(self) -> str:
        """What `!Ref` gives, which is also the physical id."""
        if self.type == QUEUE:
            return f"https://sqs.{REGION}.amazonaws.com/{ACCOUNT}/{self.name}"
        return self.arn if self.type in (TOPIC, LAYER) else self.name


@dataclass(frozen=True)
class FunctionSpec:
    logical_id: str
    name: str
    arn: str
    handler: str | Handler
    code: Path | None
    layers: tuple[Path, ...]
    environment: dict[str, str]
    timeout: float
    memory: int


@dataclass(frozen=True)
class MappingSpec:
    """An event source mapping between a queue or a table's stream and a function."""

    function: str
    source: Resource
    properties: dict[str, Any]

    @property
    def batch_size(self) -> int:
        return int(self.properties.get("BatchSize", 10 if self.source.type == QUEUE else 100))

    @property
    def partial_responses(self) -> bool:
        return "ReportBatchItemFailures" in self.properties.get("FunctionResponseTypes", ())


@dataclass(frozen=True)
class Blueprint:
    name: str
    resources: dict[str, Resource]
    outputs: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)

    def of_type(self, *types: str) -> list[Resource]:
        return [resource for resource in self.resources.values() if resource.type in types]

    @cached_property
    def functions(self) -> dict[str, FunctionSpec]:
        return {each.logical_id: self._function(each) for each in self.of_type(FUNCTION)}

    @cached_property
    def mappings(self) -> list[MappingSpec]:
        """The event source mappings whose source and function are both in this stack."""
        sources = {queue.arn: queue for queue in self.of_type(QUEUE)}
        sources |= {table.stream_arn: table for table in self.of_type(TABLE)}
        return [
            MappingSpec(function.logical_id, source, mapping.properties)
            for mapping in self.of_type(MAPPING)
            if (source := sources.get(mapping.properties["EventSourceArn"]))
            for function in self.of_type(FUNCTION)
            if function.name in mapping.properties["FunctionName"].split(":")
        ]

    @cached_property
    def queue_mappings(self) -> list[MappingSpec]:
        return [mapping for mapping in self.mappings if mapping.source.type == QUEUE]

    def _function(self, resource: Resource) -> FunctionSpec:
        properties = resource.properties
        layers = [
            _folder(layer.properties.get("Content"))
            for layer in self.of_type(LAYER)
            if layer.ref in properties.get("Layers", ())
        ]
        variables = properties.get("Environment", {}).get("Variables", {})
        return FunctionSpec(
            resource.logical_id,
            resource.name,
            resource.arn,
            properties.get("Handler", ""),
            _folder(properties.get("Code")),
            tuple(filter(None, layers)),
            {name: text(value) for name, value in variables.items()},
            float(properties.get("Timeout", 3)),
            int(properties.get("MemorySize", 128)),
        )

    def find(self, wanted: object, *types: str) -> Resource:
        """Find a resource by logical id, physical id, Table, destination or short name."""
        choices = self.of_type(*types) if types else list(self.resources.values())
        kind = " or ".join(each.split("::")[-1].lower() for each in types) or "resource"
        if not isinstance(wanted, str):
            named = (getattr(wanted, each, None) for each in ("url", "arn", "name"))
            wanted = next(filter(None, named), repr(wanted))
        names = {each.logical_id: [each.name] for each in choices}
        return self.resources[choose(last_name(str(wanted)), names, kind)]


def text(value: object) -> str:
    """A template's scalar as CloudFormation passes it on."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _folder(code: object) -> Path | None:
    return Path(code) if isinstance(code, str) else None
