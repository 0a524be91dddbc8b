"""The `onceward` command.

`app` lists the commands, and each has a module or a package of its own. Commands may use `common`
and `deployed`, but never each other. They import boto3 and moto inside their functions, so that
`--help` stays quick. Nothing here goes into the Lambda layer.
"""

import sys
from importlib.util import find_spec


def main() -> None:
    if find_spec("typer") is None:
        sys.exit(
            "onceward: the command needs the 'cli' or 'local' extra, as in: pip install '.[local]'"
        )
    from onceward.cli.app import run

    run()
