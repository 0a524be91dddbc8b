"""What a check finds, and what a rule looks like."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from onceward.cli.check.template import Resource

# A rule yields the resource at fault, what is wrong with it, and the fix.
Problems = Iterator[tuple[Resource, str, str]]


@dataclass(frozen=True, slots=True, order=True)
class Finding:
    file: str  # empty for a deployed resource
    line: int  # 0 for one
    resource: str
    rule: str
    problem: str
    fix: str


@dataclass(slots=True)
class Report:
    checked: list[str] = field(default_factory=list)
    findings: set[Finding] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)  # advice about what is safe as it stands
    unchecked: dict[str, set[str]] = field(default_factory=dict)  # reason: rules

    def skip(self, rule: str, reason: object) -> None:
        self.unchecked.setdefault(str(reason), set()).add(rule)
