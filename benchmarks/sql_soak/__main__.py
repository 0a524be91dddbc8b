"""Send transfers through consumers and PostgreSQL servers that get killed, then audit them."""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import report, runtime
from benchmarks.loopback import serving
from benchmarks.model import Json
from benchmarks.soak.audit import show
from benchmarks.soak.pollers import Mapping, QueuePoller, preload
from benchmarks.soak.traffic import TIGHT, Traffic, generate
from benchmarks.sql_soak import audit, database
from benchmarks.sql_soak.cluster import FAULTS, Cluster
from benchmarks.sql_soak.queues import FIFO, RECEIVES, STANDARD, Endpoint, Queues
from onceward.local import StackError

FUNCTION = "benchmarks.sql_soak.function"
WORKERS = 8
BACKLOG = 800  # messages that are ready to be received


@dataclass
class Soak:
    traffic: Traffic
    queues: Queues
    cluster: Cluster
    pollers: list[QueuePoller]
    options: argparse.Namespace
    kills: int = 0
    checked: int = 0  # of the acknowledgements
    lost: list[str] = field(default_factory=list)

    def drain(self) -> bool:
        """Feed the queues, with kills and faults at an even pace. False if time ran out first."""
        bodies, options, rng = self.traffic.bodies, self.options, random.Random(self.options.seed)
        sent, shown = 0, time.monotonic()
        deadline, poison = shown + 60 * options.minutes, set(self.traffic.poison)
        while time.monotonic() < deadline:
            waiting, now = self.queues.waiting(), time.time()
            if sent == len(bodies) and not waiting:
                return True
            if not all(poller.process.is_alive() for poller in self.pollers):
                sys.exit("FAILED: a worker ended without being killed.")
            # Both fall due early, and the feed waits for them, so that all are dealt in time.
            progress = min(1.15 * sent / len(bodies), 1)
            kills = int(options.kills * progress) - self.kills
            faults = int(options.faults * progress) - self.cluster.faults.total()
            # With the back-off hurried, a run of outages could use up any message's receives.
            spared = any(m.receives > RECEIVES // 2 and m.body not in poison for m in waiting)
            ready = sum(message.visible_at <= now for message in waiting)
            room = 0 if faults > 0 and spared else BACKLOG // 4 if kills > 5 else BACKLOG
            for body in bodies[sent : sent + max(room - ready, 0)]:
                self.queues.send(body, audit.group_of(self.traffic, audit.key_of(body)))
                sent += 1
            time.sleep(rng.uniform(0.02, 0.08))
            if faults > 0 and room and not spared and self._is_busy():
                self._fail()
            elif kills > 0:
                self._kill_one(rng)
            if time.monotonic() > shown + 10:
                shown = time.monotonic()
                dealt = f"{self.kills} kills, {self.cluster.faults.total()} faults of servers"
                print(f"{sent:,} of {len(bodies):,} sent, {dealt}", file=sys.stderr)
        return False

    def _is_busy(self) -> bool:
        """Whether the consumers have got back to work since the last fault."""
        return len(self.queues.acknowledged) > self.checked

    def _kill_one(self, rng: random.Random) -> None:
        # Onceward takes a message for poison if processes keep dying while it runs, as it should.
        if busy := [poller for poller in self.pollers if 0 < poller.receives <= 2]:
            victim = rng.choice(busy)
            self.kills += victim.kill()
            victim.start()

    def _fail(self) -> None:
        """Look for losses at once, because a later duplicate could make up for one."""
        fault = self.cluster.fail()
        bodies = self.queues.acknowledged[self.checked :]
        self.checked += len(bodies)
        with self.cluster.connect() as connection:
            if keys := database.missing(connection, set(map(audit.key_of, bodies))):
                self.lost.append(f"{len(keys)} in one of the {fault}, such as {keys[0]}")


def run(options: argparse.Namespace, flush: str, endpoint: Endpoint) -> Json:
    # The accounts are all there from the start, so the messages that would open some are not sent.
    traffic, started = generate(options.messages + 2 * TIGHT, options.seed), time.monotonic()
    queues = endpoint.queues = Queues()
    log_of(flush).write_bytes(b"")
    with ExitStack() as stack:
        cluster = Cluster(stack.enter_context(ExitStack()), Path(os.environ["DATABASE_URL_FILE"]))
        with cluster.connect() as connection:
            database.create(connection, traffic.seeded | traffic.opened)
        urls = [endpoint.queue_url(name) for name in (STANDARD, STANDARD, FIFO)]
        mapping = Mapping(f"{FUNCTION}:{flush.upper()}", urls, per_request=100)
        pollers = [QueuePoller(log_of(flush), mapping, place) for place in range(WORKERS)]
        soak = Soak(traffic, queues, cluster, pollers, options)
        try:
            drained = soak.drain()
        finally:
            for poller in pollers:
                poller.kill()
        with cluster.connect() as connection:
            end = database.end_state(connection, queues.dead_letters, soak.lost)
    dealt, faults = soak.kills + cluster.faults.total(), options.kills + options.faults
    checks = audit.audit(traffic, end) | {
        "All the kills and faults landed": [f"{dealt} of {faults}"] if dealt < faults else [],
        "The queues drained in time": [] if drained else [f"not in {options.minutes} minutes"],
    }
    outcomes = sum((poller.outcomes for poller in pollers), Counter[str]())
    figures = {
        "seed": options.seed,
        "messages": len(traffic.bodies),
        "seconds": round(time.monotonic() - started),
        "kills inside an invocation": soak.kills,
        **{fault: cluster.faults[fault] for fault in FAULTS},
        **Counter(f"transfers {row['status']}" for row in end.transfers),
        "transfers in FIFO groups": sum(
            bool(audit.group_of(traffic, k)) for k in traffic.transfers
        ),
        "dead letters": len(end.dead_letters),
        **{f"deliveries that ended as {outcome}": n for outcome, n in outcomes.items()},
    }
    return {"figures": figures, "checks": checks}


def log_of(flush: str) -> Path:
    return runtime.RESULTS / f"soak-{flush}.log"


def summarize(flush: str, figures: Json) -> str:
    faults = ", ".join(f"{fault}: {figures[fault]}" for fault in FAULTS)
    return report.wrapped(
        f'With `flush="{flush}"`, a run of {figures["messages"]:,} messages passed in '
        f"{figures['seconds']} s (killed consumers: {figures['kills inside an invocation']}, "
        f"{faults})."
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.sql_soak", description=__doc__)
    add = parser.add_argument
    add("--flush", choices=["message", "batch"], help="default: one run with each")
    add("--messages", type=int, default=100_000, help="default: %(default)s")
    add("--kills", type=int, help="of consumers. default: one for every 400 messages")
    add("--faults", type=int, help="of servers. default: one for every 6,250 messages, or 4")
    add("--seed", type=int, default=1, help="fixes the messages; timing still varies")
    add("--minutes", type=float, default=15, help="give up after this long (default: %(default)s)")
    add("--break-flush", action="store_true", help="take the batch's flush out, and so fail")
    add("--write-docs", action="store_true", help="put the figures into the manual, if it passes")
    options = parser.parse_args()
    if options.kills is None:
        options.kills = options.messages // 400
    if options.faults is None:
        options.faults = max(options.messages // 6_250, len(FAULTS))
    if options.messages < 5_000 or min(options.kills, options.faults) < 0:
        parser.error("it takes at least 5000 messages, and no negative number of kills or faults")
    if options.break_flush:
        if options.write_docs or options.flush == "message":
            parser.error("--break-flush takes neither --write-docs nor --flush message")
        options.flush = "batch"
    return options


def main() -> None:
    options, failed = parse(), []
    preload(FUNCTION)
    with tempfile.TemporaryDirectory() as folder, serving(Endpoint()) as endpoint:
        # The workers inherit this environment. PATH is for finding PostgreSQL.
        variables = {"DATABASE_URL_FILE": f"{folder}/url", "PATH": os.environ.get("PATH", "")}
        variables |= {"BREAK_FLUSH": "yes"} if options.break_flush else {}
        os.environ.clear()
        os.environ.update(runtime.environment(endpoint.url, **variables))
        for flush in [options.flush] if options.flush else ["message", "batch"]:
            print(f'\n### flush="{flush}"\n', flush=True)
            result = run(options, flush, endpoint)
            (runtime.RESULTS / f"soak-{flush}.json").write_text(json.dumps(result, indent=1))
            if not show(result):
                failed.append(str(log_of(flush)))
                continue
            summary = summarize(flush, result["figures"])
            print(f"\n{summary}")
            if options.write_docs:
                report.write(runtime.PAGES, {f"soak_{flush}": summary})
    if failed:
        sys.exit(f"The soak failed with seed {options.seed}. See {' and '.join(failed)}.")


if __name__ == "__main__":
    try:
        main()
    except StackError as error:
        sys.exit(str(error))
