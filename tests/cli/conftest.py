import io
import json
import sys
from dataclasses import dataclass
from functools import partial

import boto3
import botocore.loaders
import botocore.session
import pytest

from onceward._concurrency import jobs
from onceward.cli.app import run

LOADER = botocore.loaders.create_loader()


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def quick_session(make, **settings):
    """Commands share what botocore has read from disk, which is most of a command's time here."""
    core = botocore.session.get_session()
    core.register_component("data_loader", LOADER)
    return make(botocore_session=core, **settings)


@pytest.fixture
def cli(onceward, monkeypatch, capsys, tmp_path):
    """Runs `onceward WORDS --stack local` against the open local stack."""
    monkeypatch.setattr(jobs, "pause", lambda seconds: None)
    monkeypatch.chdir(tmp_path)

    def command(line, *words, stdin=""):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(boto3, "DEFAULT_SESSION", boto3.DEFAULT_SESSION)
            patch.setattr(boto3, "Session", partial(quick_session, boto3.Session))
            patch.setenv("ONCEWARD_STACK", "local")
            patch.setattr(sys, "argv", ["onceward", *line.split(), *words])
            if isinstance(stdin, str):
                stdin = io.TextIOWrapper(io.BytesIO(stdin.encode()))
            patch.setattr(sys, "stdin", stdin)
            with pytest.raises(SystemExit) as exit:
                run()
        return Ran(exit.value.code, *capsys.readouterr())

    return command
