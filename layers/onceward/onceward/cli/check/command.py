"""The options of `onceward check`, and how it prints its report."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from onceward.cli.common.options import (
    Json,
    Parameters,
    find_template,
    local_extra,
    parse_parameter,
)
from onceward.cli.common.output import CliError, count, print_json, say


def check(
    template: Annotated[
        Path | None, typer.Argument(help="The SAM template.  [default: template.yaml]")
    ] = None,
    parameters: Parameters = None,
    as_json: Json = False,
) -> None:
    """Find settings in a SAM template that silently break the guarantee.

    Exits 1 on a finding.
    """
    with local_extra():
        from onceward.cli.check.rules import apply_rules
        from onceward.cli.check.template import Template

    path = find_template(template)
    report = apply_rules(Template(path, dict(map(parse_parameter, parameters or []))))
    findings = sorted(report.findings)
    unchecked = {reason: sorted(rules) for reason, rules in report.unchecked.items()}
    if as_json:
        print_json(
            {
                "checked": report.checked,
                "findings": [asdict(finding) for finding in findings],
                "unchecked": [{"rules": rules, "reason": why} for why, rules in unchecked.items()],
            }
        )
    else:
        for finding in findings:
            say(f"{path}:{finding.line}: {finding.resource} [{finding.rule}] {finding.problem}")
            say(f"  Fix: {finding.fix}")
        for reason, rules in unchecked.items():
            say(f"Not checked [{', '.join(rules)}]: {reason}.")
        if report.checked:
            sources = count(len(report.checked), "event source")
            say(f"{count(len(findings), 'finding')} in {sources}.")
    # If this passed, the user would not notice a wrong file or a mistyped resource type.
    if not report.checked:
        raise CliError(f"nothing was checked: {path} has no function that SQS feeds")
    if findings:
        raise typer.Exit(1)
