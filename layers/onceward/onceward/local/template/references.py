"""Gives a template's resources their local names and ARNs, and resolves references to them."""

from __future__ import annotations

from typing import Any

from onceward.local.names import ACCOUNT, REGION, StackError
from onceward.local.template.blueprint import (
    QUEUE,
    TABLE,
    TOPIC,
    Blueprint,
    Resource,
    is_true,
    text,
)
from onceward.local.template.evaluator import NO_VALUE, Evaluator

_ALIASES = ("AWS::Lambda::Alias", "AWS::Lambda::Version")


class LocalEvaluator(Evaluator):
    def __init__(self, template: dict[str, Any], name: str, parameters: dict[str, Any]) -> None:
        super().__init__(template, parameters)
        self._name = name
        self._values = parameters | {
            "AWS::AccountId": ACCOUNT,
            "AWS::NoValue": NO_VALUE,
            "AWS::NotificationARNs": [],
            "AWS::Partition": "aws",
            "AWS::Region": REGION,
            "AWS::StackId": stack_id(name),
            "AWS::StackName": name,
            "AWS::URLSuffix": "amazonaws.com",
        }

    def blueprint(self) -> Blueprint:
        resources = {}
        for logical_id, body in self._present("Resources").items():
            named = self._named(logical_id)
            properties = self.value(body.get("Properties") or {})
            resources[logical_id] = Resource(logical_id, named.type, named.name, properties)
        outputs = {
            key: text(self.value(output["Value"]))
            for key, output in self._present("Outputs").items()
        }
        return Blueprint(self._name, resources, outputs, self.parameters)

    def _present(self, section: str) -> dict[str, Any]:
        return {
            key: body
            for key, body in (self.template.get(section) or {}).items()
            if "Condition" not in body or self.condition(body["Condition"])
        }

    def _named(self, logical_id: str) -> Resource:
        """The resource with only its name, since its other properties may refer to the caller."""
        body = self.template["Resources"].get(logical_id)
        if body is None:
            raise StackError(f"{logical_id} is neither a resource nor a parameter")
        kind = TABLE if body["Type"] == "AWS::DynamoDB::GlobalTable" else body["Type"]
        noun = kind.split("::")[-1]
        properties = body.get("Properties") or {}
        name = self.value(properties.get(f"{noun}Name", properties.get("Name", NO_VALUE)))
        if name is NO_VALUE:
            fifo = kind in (QUEUE, TOPIC) and is_true(self.value(properties.get(f"Fifo{noun}")))
            name = f"{self._name}-{logical_id}"[-75:] + ".fifo" * fifo
        return Resource(logical_id, kind, str(name))

    def reference(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        resource = self._named(name)
        if resource.type in _ALIASES:
            function = self.template["Resources"][name]["Properties"]["FunctionName"]
            return f"{self.value(function)}:{resource.name}"
        return resource.ref

    def attribute(self, logical_id: str, attribute: str) -> str:
        resource = self._named(logical_id)
        if attribute == "StreamArn":
            return resource.stream_arn
        if attribute.endswith("Arn"):
            return resource.arn
        if attribute.endswith("Name"):
            return resource.name
        return resource.ref if attribute == "QueueUrl" else f"{resource.name}-{attribute}"

    def function(self, name: str, argument: Any) -> Any:
        # Other stacks and networks do not exist here and seldom matter to a handler, so the
        # functions that ask about them get made-up values.
        if name == "GetAZs":
            return [REGION + zone for zone in "abc"]
        if name in ("ImportValue", "Cidr"):
            return [name] * int(argument[1]) if name == "Cidr" else f"imported-{argument}"
        return super().function(name, argument)


def stack_id(name: str) -> str:
    return f"arn:aws:cloudformation:{REGION}:{ACCOUNT}:stack/{name}/local"
