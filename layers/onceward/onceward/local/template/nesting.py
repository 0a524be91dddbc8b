"""Which nested stacks are read with their parent, and what their resources are then called.

A nested stack whose template is a local file counts as part of its parent, one level deep. Its
name goes before the names of its resources, so `Function` in the stack `Relay` is `RelayFunction`.
The local stack and `onceward check` both follow these rules.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from onceward.local.names import StackError

APPLICATION = "AWS::Serverless::Application"
STACK = "AWS::CloudFormation::Stack"
LOCATIONS = {APPLICATION: "Location", STACK: "TemplateURL"}


class NotFollowed(Exception):
    """The nested stack may be valid, but it is left out for this reason."""


def template_of(resource: dict[str, Any], parent: Path, parent_is_nested: bool) -> Path:
    """The file of a nested stack that the template at `parent` declares."""
    location = (resource.get("Properties") or {}).get(LOCATIONS[resource["Type"]])
    if not isinstance(location, str) or "://" in location:
        raise NotFollowed("its template is not a local file")
    if parent_is_nested:
        raise NotFollowed("it is nested in a nested stack, and only one level is read")
    return parent.parent / location


def output_named(attribute: str) -> str | None:
    """The output that a nested stack's attribute stands for, as in `Outputs.FunctionName`."""
    kind, _, name = attribute.partition(".")
    return name if kind == "Outputs" else None


def check_parameters(stack: str, declared: dict[str, Any], given: Any) -> None:
    """CloudFormation would refuse these mistakes too, but only in the middle of a deployment."""
    if not isinstance(given, dict):
        raise StackError(f"the Parameters of {stack} must map names to values")
    if unknown := given.keys() - declared.keys():
        names = ", ".join(declared) or "none"
        raise StackError(f"{stack} has no parameter {min(unknown)}; there are: {names}")
    for name, rules in declared.items():
        if name not in given and "Default" not in rules:
            raise StackError(f"{stack} needs the parameter {name}")
        if isinstance(given.get(name), list):
            raise StackError(f"the parameter {name} of {stack} is a list: join it with commas")


def flat_name(stack: str, logical_id: str, taken: Collection[str]) -> str:
    if (name := stack + logical_id) in taken:
        raise StackError(
            f"{logical_id} in the nested stack {stack} is read as {name}, and another resource "
            "has that name: rename one"
        )
    return name
