"""From a new process to the first reply: the built transfers function and the usual recipe."""

from __future__ import annotations

import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import runtime
from benchmarks.gateway import WrongResult
from benchmarks.model import Json
from benchmarks.runtime import ROOT
from benchmarks.worker import Bench
from benchmarks.workloads import OPENING

SAM = ROOT / ".tools" / "sam" / "bin" / "sam"
ARCHITECTURE = "arm64" if platform.machine() == "aarch64" else "x86_64"
STARTS = 7

# It stands in for Lambda's runtime client, and imports nothing that a function could then skip.
BOOTSTRAP = """
import sys, time
module, name = sys.argv[1].split(":")
handler = getattr(__import__(module, fromlist=[name]), name)
ready = time.monotonic()
import json
class Context:
    function_name = aws_request_id = invoked_function_arn = "benchmark"
    memory_limit_in_mb = 1024
    def get_remaining_time_in_millis(self):
        return 30_000
response = handler(json.loads(sys.argv[2]), Context())
print(json.dumps([ready, time.monotonic(), response]))
"""


def measure(bench: Bench, python: str) -> list[Json]:
    gateway = bench.gateway
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        # A plain `sam build` wants the runtime's Python to have pip, and a new environment does.
        subprocess.run([python, "-m", "venv", f"{scratch}/python"], check=True)
        builds = [pool.submit(build, Path(scratch), bench.core) for build in (_ours, _usual)]
        functions = {
            "onceward": ("app:consumer", builds[0].result()),
            "usual": ("benchmarks.contenders.usual:transfers", builds[1].result()),
        }
        accounts = [{"account_id": name, "balance": OPENING} for name in ("a", "b")]
        gateway.create_table("cold-accounts", "account_id", accounts)
        gateway.create_table("cold-transfers", "transfer_id")
        gateway.create_table("cold-idempotency", "id")
        samples: dict[str, list[tuple[float, float]]] = {name: [] for name in functions}
        starts = 1 + (3 if bench.quick else STARTS)  # the first fills the file cache
        for _ in range(starts):
            for name, (handler, path) in functions.items():
                samples[name].append(_start(bench, python, handler, path))
    moved = gateway.scan("cold-accounts")["b"]["balance"] - OPENING
    if moved != 2 * starts:
        raise WrongResult(f"{2 * starts} cold starts posted {moved} transfers")
    return [
        {
            "contender": name,
            "starts": len(times) - 1,
            "init": statistics.median(init for init, _ in times[1:]),
            "first": statistics.median(first for _, first in times[1:]),
            "total": statistics.median(init + first for init, first in times[1:]),
        }
        for name, times in samples.items()
    ]


def _start(bench: Bench, python: str, handler: str, path: list[Path]) -> tuple[float, float]:
    """One message, since more would add the usual recipe's slow batch to its start."""
    key = str(time.time_ns())
    transfer = {"type": "transfer", "id": key, "transfer_id": key, "source": "a", "target": "b"}
    event = {"Records": [runtime.record(json.dumps(transfer | {"cents": 1}))]}
    variables = bench.environment(
        PYTHONPATH=os.pathsep.join(map(str, path)),
        IDEMPOTENCY_TABLE="cold-idempotency",
        ACCOUNTS_TABLE="cold-accounts",
        TRANSFERS_TABLE="cold-transfers",
        ENTRIES_TABLE="cold-transfers",
        ORDERS_TABLE="unused",
        LEDGER_TOPIC_ARN=runtime.TOPIC,
    )
    # -B: Lambda's code is read-only. -S and -P: only what was built is on the path.
    command = [python, "-BSP", "-c", BOOTSTRAP, handler, json.dumps(event)]
    started = time.monotonic()
    output = runtime.run_on(bench.core, command, variables)
    ready, done, response = json.loads(output.splitlines()[-1])
    if runtime.failed_ids(response):
        raise WrongResult(f"{handler} failed its first message: {output}")
    return ready - started, done - ready


def _ours(scratch: Path, core: int) -> list[Path]:
    built = _sam_build(ROOT, scratch, core, "TransfersFunction")
    return [built / "TransfersFunction", built / "OncewardLayer" / "python"]


def _usual(scratch: Path, core: int) -> list[Path]:
    """A project as `sam init` lays it out, with the same versions of the same libraries."""
    project = scratch / "project"
    shutil.copytree(ROOT / "benchmarks/contenders", project / "code/benchmarks/contenders")
    shutil.copy(ROOT / "layers/onceward/pins.txt", project / "code/requirements.txt")
    function = {
        "CodeUri": "code",
        "Handler": "benchmarks.contenders.usual.transfers",
        "Runtime": "python3.13",
        "Architectures": [ARCHITECTURE],
    }
    template = {
        "Transform": "AWS::Serverless-2016-10-31",
        "Resources": {"Usual": {"Type": "AWS::Serverless::Function", "Properties": function}},
    }
    (project / "template.yaml").write_text(json.dumps(template))
    return [_sam_build(project, scratch, core, "Usual") / "Usual"]


def _sam_build(project: Path, scratch: Path, core: int, function: str) -> Path:
    os.sched_setaffinity(0, os.sched_getaffinity(0) | {core})  # of this pool thread alone
    built = scratch / function
    variables = {
        "PATH": f"{scratch}/python/bin{os.pathsep}{os.environ['PATH']}",
        "SAM_CLI_TELEMETRY": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
        "LAYER_ARCHITECTURE": ARCHITECTURE,
        "PYTHON": sys.executable,
    }
    command = [str(SAM), "build", function, "--build-dir", str(built)]
    run = subprocess.run(
        command, cwd=project, env=os.environ | variables, capture_output=True, text=True
    )
    if run.returncode:
        raise RuntimeError(f"sam build failed for {function}:\n{run.stdout}{run.stderr}")
    return built
