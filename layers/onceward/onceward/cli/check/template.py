"""A template as `onceward check` sees it: read by cfn-lint, with what can be known filled in."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cfnlint.decode.decode import decode_str
from cfnlint.template import Template as LintedTemplate

from onceward.cli.common.files import read_text
from onceward.cli.common.output import CliError
from onceward.local.names import StackError
from onceward.local.template import files, sam
from onceward.local.template.blueprint import Blueprint, is_true
from onceward.local.template.evaluator import MALFORMED, NO_VALUE, UNKNOWN, Evaluator

MAX_CHARACTERS = 4 << 20  # CloudFormation takes 1 MB


class Undecided(Exception):
    """A rule needs a value that the template does not give, so it is reported as not checked."""


@dataclass(frozen=True, slots=True)
class Link:
    """A Ref or GetAtt that names a resource."""

    name: str


@dataclass(frozen=True, slots=True)
class Resource:
    name: str
    type: str
    line: int
    properties: Any
    ignored: Any = ()

    def get(self, path: str, default: Any = None) -> Any:
        """The property at a dotted path."""
        value = self.properties
        for step in path.split("."):
            if not isinstance(value, dict):
                raise self.undecided(path)
            if (value := value.get(step)) is None:
                return default
        if value is UNKNOWN:
            raise self.undecided(path)
        return value

    def number(self, path: str, default: int) -> int:
        try:
            return int(self.get(path, default))
        except (TypeError, ValueError, OverflowError):
            raise self.undecided(path) from None

    def flag(self, path: str) -> bool:
        return is_true(self.get(path))

    def undecided(self, path: str) -> Undecided:
        return Undecided(f"the template does not give a value for {self.name}'s {path}")


class Template:
    def __init__(self, path: Path, parameters: Mapping[str, str]) -> None:
        self.folder = path.parent
        self._path, self._parameters = path, parameters
        self.resources: dict[str, Resource] = {}
        self.switched_off: list[Resource] = []
        document = _decode(path)
        try:
            self._read(document, parameters)
        except (*MALFORMED, RecursionError) as error:
            raise CliError(
                f"{path} is not a valid template ({type(error).__name__}: {error}); "
                "`sam validate --lint` says more"
            ) from None

    @cached_property
    def blueprint(self) -> Blueprint:
        """The template as the local stack reads it, with SAM's roles and policies written out."""
        try:
            return sam.read(self._path, "local", self._parameters, to_run=False)
        except StackError as error:
            raise Undecided(str(error).rstrip(".")) from None

    def function_of(self, mapping: Resource) -> Link | None:
        found = self.blueprint.resources.get(mapping.name)
        function = found and self.blueprint.function_of(found)
        return Link(function.logical_id) if function else None

    def of_type(self, *types: str) -> Iterator[Resource]:
        return (resource for resource in self.resources.values() if resource.type in types)

    def follow(self, value: object, name_property: str, what: str) -> Resource:
        """The resource that a value links to, or gives the name or ARN of."""
        if isinstance(value, Link) and value.name in self.resources:
            return self.resources[value.name]
        if isinstance(value, str):
            name = re.split(r":(?!:)(?<!::)", value)[-1]
            for resource in self.resources.values():
                with suppress(Undecided):
                    if resource.get(name_property) == name:
                        return resource
        raise Undecided(f"{what} is not defined in this template")

    def _read(self, document: Any, parameters: Mapping[str, str]) -> None:
        declared = document.get("Parameters") or {}
        for name, value in parameters.items():
            if name not in declared:
                raise CliError(f"the template has no parameter {name!r}")
            declared[name] = {"Type": "String", "Default": value}
        linted = LintedTemplate(None, document)
        # Twice, as cfn-lint merges Globals before it expands Fn::ForEach.
        if errors := linted.transform() or linted.transform():
            raise ValueError(errors[0].message)
        defaults = {
            name: UNKNOWN if "::SSM::" in entry["Type"] else entry.get("Default", UNKNOWN)
            for name, entry in declared.items()
        }
        files.use_cdk_assets(linted.template["Resources"], self.folder)
        evaluator = _BeforeDeployment(linted.template, defaults)
        for name, entry in linted.template["Resources"].items():
            match entry:
                case {"Type": str()} if isinstance(entry.get("Properties") or {}, dict):
                    pass
                case _:
                    raise StackError(f"{name} needs a Type, and Properties")
            resource = Resource(
                name=str(name),
                type=str(entry["Type"]),
                line=name.start_mark.line + 1 if hasattr(name, "start_mark") else 1,
                properties=evaluator.value(entry.get("Properties") or {}),
                ignored=(entry.get("Metadata") or {}).get("OncewardIgnore") or (),
            )
            if "Condition" in entry and evaluator.condition(entry["Condition"]) is False:
                self.switched_off.append(resource)
            else:
                self.resources[name] = resource


class _BeforeDeployment(Evaluator):
    """Works out what the template alone decides. Everything else is a Link or UNKNOWN."""

    def reference(self, name: str) -> Any:
        if name == "AWS::NoValue":
            return NO_VALUE
        return self.parameters.get(name, UNKNOWN if "::" in name else Link(name.partition(".")[0]))

    def attribute(self, logical_id: str, attribute: str) -> Any:
        return self.reference(logical_id)

    def function(self, name: str, argument: Any) -> Any:
        if name == "Sub" and (whole := re.fullmatch(r"\$\{([^}]+)\}", str(argument))):
            return self.reference(whole[1])  # a lone placeholder can be followed like a Ref
        if name == "GetAtt" or isinstance(argument, str) or _is_known(argument):
            # Reporting a malformed function is the job of `sam validate`.
            with suppress(*MALFORMED):
                return super().function(name, argument)
        return UNKNOWN


def _is_known(value: object) -> bool:
    """Whether it is free of Links, UNKNOWN, and placeholders that Fn::Sub could not fill."""
    if isinstance(value, list | dict):
        return all(map(_is_known, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float) and "${" not in str(value)


def _decode(path: Path) -> Any:
    text = read_text(path)
    if len(text) > MAX_CHARACTERS:
        raise CliError(f"{path} is larger than {MAX_CHARACTERS >> 20} MiB")
    document, errors = decode_str(text)
    if errors:
        raise CliError(f"{path}, line {errors[0].linenumber}: {errors[0].message}")
    if not isinstance(document, dict) or not isinstance(document.get("Resources"), dict):
        raise CliError(f"{path} is not a SAM template: it has no Resources")
    return document
