"""Follows docs/tutorial.md: it runs each command, and makes each edit."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
ONCEWARD = [sys.executable, "-c", "from onceward.cli import main; main()"]


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    folder, env, said, serve = tmp_path, dict(os.environ), {}, None

    def wait_for(outcome, times=1):
        """In place of the reader's wait, follow what `serve` prints."""
        while times:
            batch = json.loads(serve.stdout.readline())
            times -= sum(each["outcome"] == outcome for each in batch["messages"])

    with ExitStack() as undo:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
            if language == "python":
                app = folder / "functions/points/app.py"
                app.write_text(
                    re.sub(r"(    bonus = .*\n)?    points = .*\n", block, app.read_text())
                )
                continue
            for program, *words in map(shlex.split, block.splitlines()):
                if program == "cd":
                    folder /= words[0]
                elif words[0] == "serve":
                    template = folder / "template.yaml"  # two tries take less time than ten
                    template.write_text(template.read_text().replace("Count: 10", "Count: 2"))
                    command = [*ONCEWARD, *words, "--port", "0", "--json"]
                    serve = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
                    undo.enter_context(serve)
                    undo.callback(serve.terminate)
                    env |= json.loads(serve.stdout.readline())["environment"]
                else:
                    said[" ".join(words[:2])] = run(words, folder, env)
                    if words[0] == "send":
                        wait_for("failed", times=2)
                        wait_for_the_dead_letter(folder, env)
                    elif words == ["dlq", "redrive"]:
                        wait_for("committed")

    assert "DUPLICATE" in said["run"]
    assert re.search(r"KeyError.*1 message.*app\.py:\d+", said["dlq list"], re.DOTALL)
    assert "Redrove 1 message" in said["dlq redrive"]
    assert "committed" in said["receipt points"].lower()


def run(words, folder, env):
    done = subprocess.run([*ONCEWARD, *words], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wait_for_the_dead_letter(folder, env):
    """SQS moves a message only when it is next received, a second after its last failure."""
    listings = (json.loads(run(["dlq", "list", "--json"], folder, env)) for _ in range(20))
    assert any(listing["dead_letters"] for listing in listings)
