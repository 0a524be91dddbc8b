"""CloudFormation's references, conditions and functions, evaluated for a local stack."""

from __future__ import annotations

import base64
import json
import re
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

_NO_VALUE = object()
_ALIASES = ("AWS::Lambda::Alias", "AWS::Lambda::Version")


class Evaluator:
    def __init__(self, template: dict[str, Any], name: str, parameters: dict[str, Any]) -> None:
        self._template = template
        self._name = name
        self._parameters = parameters
        self._values = parameters | {
            "AWS::AccountId": ACCOUNT,
            "AWS::NoValue": _NO_VALUE,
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
        return Blueprint(self._name, resources, outputs, self._parameters)

    def _present(self, section: str) -> dict[str, Any]:
        return {
            key: body
            for key, body in (self._template.get(section) or {}).items()
            if "Condition" not in body or self._condition(body["Condition"])
        }

    def _condition(self, name: str) -> bool:
        if name not in self._template.get("Conditions", {}):
            raise StackError(f"there is no condition {name}")
        return is_true(self.value(self._template["Conditions"][name]))

    def _named(self, logical_id: str) -> Resource:
        """Without its other properties, which may refer back to the resource that asks."""
        body = self._template["Resources"].get(logical_id)
        if body is None:
            raise StackError(f"{logical_id} is neither a resource nor a parameter")
        kind = TABLE if body["Type"] == "AWS::DynamoDB::GlobalTable" else body["Type"]
        noun = kind.split("::")[-1]
        properties = body.get("Properties") or {}
        name = self.value(properties.get(f"{noun}Name", properties.get("Name", _NO_VALUE)))
        if name is _NO_VALUE:
            fifo = kind in (QUEUE, TOPIC) and is_true(self.value(properties.get(f"Fifo{noun}")))
            name = f"{self._name}-{logical_id}"[-75:] + ".fifo" * fifo
        return Resource(logical_id, kind, str(name))

    def _reference(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        resource = self._named(name)
        if resource.type in _ALIASES:
            function = self._template["Resources"][name]["Properties"]["FunctionName"]
            return f"{self.value(function)}:{resource.name}"
        return resource.ref

    def _attribute(self, logical_id: str, attribute: str) -> str:
        resource = self._named(logical_id)
        if attribute == "StreamArn":
            return resource.stream_arn
        if attribute.endswith("Arn"):
            return resource.arn
        if attribute.endswith("Name"):
            return resource.name
        return resource.ref if attribute == "QueueUrl" else f"{resource.name}-{attribute}"

    def _substitute(self, pattern: str, variables: dict[str, Any]) -> str:
        def replace(match: re.Match[str]) -> str:
            name = match[1].strip()
            if name.startswith("!"):
                return f"${{{name[1:]}}}"
            if name in variables:
                return text(variables[name])
            return text(self.value({"Fn::GetAtt" if "." in name else "Ref": name}))

        return re.sub(r"\$\{([^}]*)\}", replace, pattern)

    def value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [value for each in node if (value := self.value(each)) is not _NO_VALUE]
        if not isinstance(node, dict):
            return node
        if len(node) == 1:
            ((name, argument),) = node.items()
            if name == "Fn::If":
                return self.value(argument[1 if self._condition(argument[0]) else 2])
            if name == "Condition" and isinstance(argument, str):
                return self._condition(argument)
            if name == "Ref" or str(name).startswith("Fn::"):
                return self._function(name.removeprefix("Fn::"), self.value(argument))
        values = {key: self.value(each) for key, each in node.items()}
        return {key: value for key, value in values.items() if value is not _NO_VALUE}

    def _function(self, name: str, argument: Any) -> Any:
        match name, argument:
            case "Ref", str():
                return self._reference(argument)
            case "GetAtt", str():
                return self._attribute(*argument.split(".", 1))
            case "GetAtt", [logical_id, attribute]:
                return self._attribute(logical_id, attribute)
            case "Sub", str():
                return self._substitute(argument, {})
            case "Sub", [pattern, variables]:
                return self._substitute(pattern, variables)
            case "Join", [separator, parts]:
                return separator.join(map(text, parts))
            case "Split", [separator, whole]:
                return whole.split(separator)
            case "Select", [index, parts]:
                return parts[int(index)]
            case "FindInMap", [mapping, first, second, *default]:
                found = self._template["Mappings"][mapping].get(first, {})
                return found.get(second, default[0]["DefaultValue"]) if default else found[second]
            case "Equals", [left, right]:
                return text(left) == text(right)
            case "Not", [condition]:
                return not is_true(condition)
            case "And", list():
                return all(map(is_true, argument))
            case "Or", list():
                return any(map(is_true, argument))
            case "Length", list():
                return len(argument)
            case "ToJsonString", _:
                return json.dumps(argument)
            case "Base64", str():
                return base64.b64encode(argument.encode()).decode()
            case "GetAZs", _:
                return [REGION + zone for zone in "abc"]
            case "ImportValue" | "Cidr", _:
                # Other stacks and networks do not exist here, and seldom matter to a handler.
                return [name] * int(argument[1]) if name == "Cidr" else f"imported-{argument}"
        raise StackError(f"the local stack cannot evaluate Fn::{name} of {argument!r}")


def stack_id(name: str) -> str:
    return f"arn:aws:cloudformation:{REGION}:{ACCOUNT}:stack/{name}/local"
