"""The file that keeps dead letters before they are discarded or replaced by an edit."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from pathlib import Path

from onceward.cli.common.output import CliError, to_json


def dated(name: str) -> Path:
    return Path(time.strftime(f"{name}-%Y%m%dT%H%M%SZ.jsonl", time.gmtime()))


def save(path: Path, letters: Sequence[object]) -> None:
    lines = "".join(to_json(letter) + "\n" for letter in letters).encode()
    try:
        with open(path, "ab+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # an earlier run was killed in mid-line
                    file.write(b"\n")
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
        # A new file survives a power cut only after its folder has been synced too.
        if os.name == "posix":
            folder = os.open(path.resolve().parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        reason = error.strerror or error
        raise CliError(f"cannot save to {path} ({reason}); nothing unsaved was deleted") from None
