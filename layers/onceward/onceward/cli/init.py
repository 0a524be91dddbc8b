"""`onceward init`: a new project."""

from __future__ import annotations

import re
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from onceward.cli.common.options import extra
from onceward.cli.common.output import CliError, say

STARTER = Path(__file__).with_name("starter")
SQL_STARTER = STARTER.with_name("starter_postgres")
_SHARED = ("gitignore", "layer/Makefile", "pytest.ini", "samconfig.toml", "stacks/alarms.yaml")


class Store(StrEnum):
    DYNAMODB = "dynamodb"
    POSTGRES = "postgres"


def init(
    directory: Annotated[Path, typer.Argument(help="Where to write the project.")],
    store: Annotated[
        Store, typer.Option(case_sensitive=False, help="Where its effects and receipts go.")
    ] = Store.DYNAMODB,
) -> None:
    """Write a SAM project with one consumer, sample messages and tests.

    It never overwrites a file.
    """
    if store is Store.POSTGRES:
        handler = "functions/ledger/app.py"
        texts = _read(SQL_STARTER) | {name: (STARTER / name).read_text("utf-8") for name in _SHARED}
        # The starter is also the example, which runs where it is, beside the files that it shares.
        texts["template.yaml"] = texts["template.yaml"].replace("../starter/", "")
        with extra("postgres"):
            pins = _installed_pins("postgres")
    else:
        handler, texts, pins = "functions/points/app.py", _read(STARTER), _installed_pins()
    texts["layer/pins.txt"] = "".join(f"{pin}\n" for pin in pins)
    # It is stored without its dot, or the wheel would leave it out.
    texts[".gitignore"] = texts.pop("gitignore")
    stack = _stack_name(directory)
    files = {directory / name: text.replace("STACK_NAME", stack) for name, text in texts.items()}
    for path in files:
        if path.exists() or path.is_symlink():
            raise CliError(f"{path} already exists, so nothing was written")
        for folder in path.parents:
            if folder.exists() and not folder.is_dir():
                raise CliError(f"{folder} is not a folder, so nothing was written")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    say(f"Wrote a project to {directory}. Its handler is {handler}. Next:")
    for command in (f"cd {shlex.quote(str(directory))}", "onceward run", "pytest", "sam build"):
        say(f"  {command}")


def _read(starter: Path) -> dict[str, str]:
    """Its files by their relative paths, without what running or building it has left there."""
    names = (path.relative_to(starter) for path in sorted(starter.rglob("*")) if path.is_file())
    return {
        name.as_posix(): (starter / name).read_text("utf-8")
        for name in names
        if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    }


def _stack_name(directory: Path) -> str:
    """CloudFormation takes letters, digits and hyphens, starting with a letter."""
    words = re.findall("[A-Za-z0-9]+", directory.resolve().name)
    return "-".join(words).lstrip("0123456789-")[:60] or "points"


def _installed_pins(*extras: str) -> list[str]:
    """What the layer needs, at the versions that the project's tests will run on."""
    from importlib.metadata import requires, version

    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    seen: set[tuple[str, str]] = set()
    waiting = [("onceward", each) for each in ("", *extras)]
    while waiting:
        name, chosen = waiting.pop()
        for need in map(Requirement, requires(name) or []):
            if need.marker is None or need.marker.evaluate({"extra": chosen}):
                package = canonicalize_name(need.name)
                new = {(package, wanted) for wanted in ("", *need.extras)} - seen
                seen |= new
                waiting += new
    return sorted({f"{name}=={version(name)}" for name, _ in seen})
