"""`onceward init`: a new project."""

from __future__ import annotations

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from onceward.cli.common.output import CliError, say

STARTER = Path(__file__).with_name("starter")


def init(directory: Annotated[Path, typer.Argument(help="Where to write the project.")]) -> None:
    """Write a SAM project with one consumer, sample messages and tests.

    It never overwrites a file.
    """
    files = {
        # The starter's .gitignore is stored without its dot, or the wheel would leave it out.
        directory / str(path.relative_to(STARTER)).replace("gitignore", ".gitignore"): (
            path.read_text("utf-8").replace("STACK_NAME", _stack_name(directory))
        )
        for path in sorted(STARTER.rglob("*"))
        if path.is_file() and path.suffix != ".pyc"
    }
    files[directory / "layer" / "pins.txt"] = "".join(f"{pin}\n" for pin in _installed_pins())
    for path in files:
        if path.exists() or path.is_symlink():
            raise CliError(f"{path} already exists, so nothing was written")
        for folder in path.parents:
            if folder.exists() and not folder.is_dir():
                raise CliError(f"{folder} is not a folder, so nothing was written")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    say(f"Wrote a project to {directory}. Its handler is functions/points/app.py. Next:")
    for command in (f"cd {shlex.quote(str(directory))}", "onceward run", "pytest", "sam build"):
        say(f"  {command}")


def _stack_name(directory: Path) -> str:
    """CloudFormation takes letters, digits and hyphens, starting with a letter."""
    words = re.findall("[A-Za-z0-9]+", directory.resolve().name)
    return "-".join(words).lstrip("0123456789-")[:60] or "points"


def _installed_pins() -> list[str]:
    """What the layer needs, at the versions that the project's tests will run on."""
    from importlib.metadata import requires, version

    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    seen: set[tuple[str, str]] = set()
    waiting = [("onceward", "")]
    while waiting:
        name, extra = waiting.pop()
        for need in map(Requirement, requires(name) or []):
            if need.marker is None or need.marker.evaluate({"extra": extra}):
                package = canonicalize_name(need.name)
                new = {(package, wanted) for wanted in ("", *need.extras)} - seen
                seen |= new
                waiting += new
    return sorted({f"{name}=={version(name)}" for name, _ in seen})
