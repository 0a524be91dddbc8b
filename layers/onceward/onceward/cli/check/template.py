"""A template as `onceward check` sees it: read by cfn-lint, with what can be known filled in."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfnlint.decode.decode import decode_str
from cfnlint.template import Template as LintedTemplate

from onceward.cli.common.files import read_text
from onceward.cli.common.output import CliError

MAX_CHARACTERS = 4 << 20  # CloudFormation takes 1 MB
UNKNOWN = object()  # a value that exists only once the stack is deployed
_ABSENT = object()


class Undecided(Exception):
    """A check needs something that the template does not tell."""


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
        return str(self.get(path)).lower() == "true"

    def undecided(self, path: str) -> Undecided:
        return Undecided(f"the template does not give a value for {self.name}'s {path}")


class Template:
    def __init__(self, path: Path, parameters: Mapping[str, str]) -> None:
        self.folder = path.parent
        self.resources: dict[str, Resource] = {}
        self.switched_off: list[Resource] = []
        document = _decode(path)
        try:
            self._read(document, parameters)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise CliError(
                f"{path} is not a valid template ({type(error).__name__}: {error}); "
                "`sam validate --lint` says more"
            ) from None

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
        self._document = linted.template
        self._parameters = {
            name: UNKNOWN if "::SSM::" in entry["Type"] else entry.get("Default", UNKNOWN)
            for name, entry in declared.items()
        }
        self._conditions: dict[str, Any] = {}
        for name, entry in self._document["Resources"].items():
            resource = Resource(
                name=str(name),
                type=str(entry["Type"]),
                line=name.start_mark.line + 1 if hasattr(name, "start_mark") else 1,
                properties=self._resolve(entry.get("Properties") or {}),
                ignored=(entry.get("Metadata") or {}).get("OncewardIgnore") or (),
            )
            if "Condition" in entry and self._condition(entry["Condition"]) is False:
                self.switched_off.append(resource)
            else:
                self.resources[name] = resource

    def _resolve(self, node: Any) -> Any:
        if isinstance(node, list):
            return [value for value in map(self._resolve, node) if value is not _ABSENT]
        if not isinstance(node, dict):
            return node
        if len(node) == 1:
            [(key, argument)] = node.items()
            if key == "Ref" or str(key).startswith("Fn::"):
                return self._function(key, argument)
        pairs = ((key, self._resolve(value)) for key, value in node.items())
        return {key: value for key, value in pairs if value is not _ABSENT}

    def _function(self, name: str, argument: Any) -> Any:
        match name, argument:
            case "Ref", "AWS::NoValue":
                return _ABSENT
            case ("Ref", str(target)) | ("Fn::GetAtt", str(target) | [str(target), _]):
                if target in self._parameters:
                    return self._parameters[target]
                return UNKNOWN if "::" in target else Link(target.partition(".")[0])
            case "Fn::If", [condition, yes, no]:
                holds = self._condition(condition)
                return UNKNOWN if holds is UNKNOWN else self._resolve(yes if holds else no)
            case "Fn::FindInMap", [*keys]:
                found = self._document.get("Mappings") or {}
                for key in self._resolve(keys[:3]):
                    found = found.get(key, UNKNOWN) if isinstance(found, dict) else UNKNOWN
                return found
            case "Fn::Sub", str(text):
                if whole := re.fullmatch(r"\$\{([^}]+)\}", text):
                    return self._function("Ref", whole[1])
                return re.sub(r"\$\{(\w+)\}", self._substitute, text)
        return UNKNOWN

    def _substitute(self, match: re.Match[str]) -> str:
        value = self._parameters.get(match[1], UNKNOWN)
        return match[0] if value is UNKNOWN else str(value)

    def _condition(self, name: str) -> Any:
        if name not in self._conditions:
            self._conditions[name] = self._holds(self._document["Conditions"][name])
        return self._conditions[name]

    def _holds(self, test: Any) -> Any:
        match test:
            case bool():
                return test
            case {"Condition": name}:
                return self._condition(name)
            case {"Fn::Equals": sides}:
                left, right = map(_text, self._resolve(sides))
                return UNKNOWN if None in (left, right) else left == right
            case {"Fn::Not": [inner]}:
                holds = self._holds(inner)
                return UNKNOWN if holds is UNKNOWN else not holds
            case {"Fn::And": parts} | {"Fn::Or": parts}:
                decisive = "Fn::Or" in test
                results = [self._holds(part) for part in parts]
                if decisive in results:
                    return decisive
                return UNKNOWN if UNKNOWN in results else not decisive
        return UNKNOWN


def _text(value: object) -> str | None:
    """CloudFormation compares values as text."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int | float) and "${" not in str(value) else None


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
