"""Finds the machine's own PostgreSQL programs."""

from __future__ import annotations

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from onceward.local.names import StackError

HOW_TO_INSTALL = (
    "`apt install postgresql`, `dnf install postgresql-server` or `brew install postgresql`"
)

# Debian, the project's own RPMs, Homebrew and Postgres.app all keep the server off the PATH.
PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
    "/usr/local/pgsql/bin",
)


def find() -> Path:
    """The folder that holds `initdb` and `postgres`."""
    for folder in _candidates():
        # A machine with only the client has these folders too, but no server in them.
        if all(os.access(folder / name, os.X_OK) for name in ("initdb", "postgres")):
            return folder
    raise StackError(f"no PostgreSQL server is installed: {HOW_TO_INSTALL}")


def _candidates() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        answer = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        if answer.returncode == 0:
            yield Path(answer.stdout.strip())
    for place in PLACES:
        yield from map(Path, sorted(glob.glob(place), key=_version, reverse=True))


def _version(folder: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", folder)]
