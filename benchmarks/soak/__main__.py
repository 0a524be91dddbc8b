"""Send transfers and checkouts to workers that get killed, then audit all their effects."""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

from benchmarks import report, runtime
from benchmarks.gateway import SQS, STREAMS, Gateway
from benchmarks.loopback import serving
from benchmarks.model import Json
from benchmarks.provider import Provider
from benchmarks.soak import audit
from benchmarks.soak.faults import FaultyGateway, FaultyProvider
from benchmarks.soak.pollers import TIMEOUT, Mapping, Poller, QueuePoller, StreamPoller, preload
from benchmarks.soak.traffic import Traffic, generate

LOG = runtime.RESULTS / "soak.log"
QUEUE = "transfers"
RECEIVES = 10  # the template's
VISIBILITY = TIMEOUT + 1
CALL_SECONDS = 0.02
BACKLOG = 400  # MiniStack walks the whole queue for each request, so it is fed as it drains
SURVIVORS = 2  # workers that are never killed, so that a leak has time to show
TABLES = {"idempotency": "id", "accounts": "account_id", "transfers": "transfer_id"}


@dataclass
class Soak:
    gateway: Gateway
    pollers: list[Poller]  # the survivors first
    relay: StreamPoller
    rng: random.Random
    deadline: float
    kills: int = 0
    memory: list[list[float]] = field(default_factory=lambda: [[] for _ in range(SURVIVORS)])

    def drain(self, bodies: list[str], kills: int) -> bool:
        """Feed the queue and kill at an even pace. False if the time ran out first."""
        url, sent, shown = self.gateway.queue_url(QUEUE), 0, time.monotonic()
        while time.monotonic() < self.deadline:
            visible, in_flight = self._depth(url)
            if sent == len(bodies) and not visible + in_flight and self._relayed():
                return True
            # Kills fall due early, and the feed waits for them, so that all are dealt in time.
            owed = min(kills, int(1.1 * kills * sent / len(bodies))) - self.kills
            room = BACKLOG if owed <= 2 else 30
            for _ in range((room - visible) // 10):
                if chunk := bodies[sent : sent + 10]:
                    entries = [{"Id": str(n), "MessageBody": body} for n, body in enumerate(chunk)]
                    self.gateway.call(SQS + "SendMessageBatch", QueueUrl=url, Entries=entries)
                    sent += len(chunk)
            time.sleep(self.rng.uniform(0.02, 0.08))
            self._watch(sample=sent < len(bodies))
            if owed > 0:
                self._kill_one()
            if time.monotonic() > shown + 10:
                shown = time.monotonic()
                print(f"{sent:,} of {len(bodies):,} sent, {self.kills} kills", file=sys.stderr)
        return False

    def _depth(self, url: str) -> tuple[int, int]:
        counts = self.gateway.call(SQS + "GetQueueAttributes", QueueUrl=url)["Attributes"]
        name = "ApproximateNumberOfMessages"
        return int(counts[name]), int(counts[name + "NotVisible"])

    def _relayed(self) -> bool:
        page = self.gateway.call(STREAMS + "GetRecords", ShardIterator=self.relay.iterator, Limit=1)
        return not page["Records"]

    def _watch(self, sample: bool) -> None:
        if not all(poller.process.is_alive() for poller in self.pollers):
            sys.exit("FAILED: a worker ended without being killed.")
        if sample:
            for poller, samples in zip(self.pollers, self.memory, strict=False):
                samples.append(runtime.megabytes("VmRSS", str(poller.process.pid)))

    def _kill_one(self) -> None:
        # Every kill costs a batch one receive. Enough of them dead-letter any message, by SQS's
        # own rule, so a batch that has used half of its receives is left alone.
        busy = [p for p in self.pollers[SURVIVORS:] if 0 < p.receives <= RECEIVES // 2]
        if busy:
            victim = self.rng.choice(busy)
            self.kills += victim.kill()
            victim.start()


def prepare(gateway: Gateway, provider: Provider, traffic: Traffic) -> str:
    """Make the tables and queues, and give this process, and so its workers, their environment."""
    accounts = [{"account_id": name, "balance": cents} for name, cents in traffic.seeded.items()]
    for table, key in TABLES.items():
        gateway.create_table(table, key, accounts if table == "accounts" else ())
    names = {f"{table.upper()}_TABLE": table for table in TABLES}
    names |= {"LEDGER_TOPIC_ARN": runtime.TOPIC, "PROVIDER_URL": provider.url}
    os.environ.clear()
    os.environ.update(runtime.environment(gateway.url, **names))
    return gateway.create_queue(QUEUE, visibility=VISIBILITY, receives=RECEIVES)


def end_state(gateway: FaultyGateway, provider: Provider) -> audit.EndState:
    request = {"QueueUrl": gateway.queue_url(f"dead-{QUEUE}"), "MaxNumberOfMessages": 10}
    dead: list[str] = []
    while messages := gateway.call(SQS + "ReceiveMessage", VisibilityTimeout=3600, **request).get(
        "Messages"
    ):
        dead += [message["Body"] for message in messages]
    tables = {table: gateway.scan(table) for table in TABLES}
    return audit.EndState(
        dead_letters=dead, charges=provider.charges, published=gateway.published, **tables
    )


def run(options: argparse.Namespace) -> Json:
    traffic, started = generate(options.messages, options.seed), time.monotonic()
    LOG.write_bytes(b"")
    with (
        serving(FaultyGateway(runtime.MINISTACK, options.seed)) as gateway,
        serving(FaultyProvider(CALL_SECONDS)) as provider,
    ):
        url, rng = prepare(gateway, provider, traffic), random.Random(options.seed)
        preload("benchmarks.soak.function")
        mapping = Mapping("benchmarks.soak.function:CONSUMERS", [url])
        relay = StreamPoller(LOG, gateway.start_stream("idempotency"))
        pollers = [QueuePoller(LOG, mapping, place) for place in range(options.workers)]
        soak = Soak(gateway, [*pollers, relay], relay, rng, started + 60 * options.minutes)
        try:
            drained = soak.drain(traffic.openings, 0) and soak.drain(traffic.bodies, options.kills)
        finally:
            for poller in soak.pollers:
                poller.kill()
        end = end_state(gateway, provider)
    growth = max(audit.growth(samples or [0]) for samples in soak.memory)
    checks = audit.audit(traffic, end) | {
        "Memory is flat": [f"{growth:+.1f} MB"] if growth > audit.MAX_GROWTH_MB else [],
        "All the kills landed": [f"only {soak.kills}"] if soak.kills < options.kills else [],
        "The queue drained in time": [] if drained else [f"not in {options.minutes} minutes"],
    }
    outcomes = sum((poller.outcomes for poller in pollers), Counter[str]())
    figures = {
        "seed": options.seed,
        "messages": options.messages,
        "workers": options.workers,
        "seconds": round(time.monotonic() - started),
        "kills inside an invocation": soak.kills,
        **gateway.injected,
        "all conflicts": gateway.usage.conflicts,
        **Counter(f"transfers {row['status']}" for row in end.transfers.values()),
        "calls to the provider": provider.requests.total(),
        **Counter("refunds" if "refunds" in each else "charges" for each in end.charges.values()),
        "events published": len(set(end.published)),
        "events published again": len(end.published) - len(set(end.published)),
        "dead letters": len(end.dead_letters),
        **{f"deliveries that ended as {outcome}": n for outcome, n in outcomes.items()},
        "peak MB of a worker that was never killed": round(max(max([0, *s]) for s in soak.memory)),
        "its growth in MB": round(growth, 1),
    }
    return {"figures": figures, "checks": checks}


def summarize(figures: Json) -> str:
    return report.wrapped(
        f"A run of {figures['messages']:,} messages, with {figures['kills inside an invocation']} "
        f"kills, {figures['charges']:,} charges and {figures.get('refunds', 0)} refunds, "
        f"passed in {figures['seconds']} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("--messages", type=int, default=100_000, help="default: %(default)s")
    add("--kills", type=int, help="default: one for every 200 messages")
    add("--workers", type=int, default=8, help="default: %(default)s")
    add("--seed", type=int, default=1, help="fixes the messages; timing still varies")
    add("--minutes", type=float, default=15, help="give up after this long (default: %(default)s)")
    add("--write-docs", action="store_true", help="put the figures into the manual, if it passes")
    options = parser.parse_args()
    if options.kills is None:
        options.kills = options.messages // 200
    if options.messages < 1_000 or options.workers <= SURVIVORS:
        parser.error(f"it takes at least 1000 messages and {SURVIVORS + 1} workers")
    runtime.require_tools("soak")
    result = run(options)
    (runtime.RESULTS / "soak.json").write_text(json.dumps(result, indent=1))
    if not audit.show(result):
        sys.exit(f"The soak failed with seed {options.seed}. The functions' log is {LOG}.")
    summary = summarize(result["figures"])
    print(f"\n{summary}")
    if options.write_docs:
        report.write(runtime.PAGES, {"soak": summary})


if __name__ == "__main__":
    main()
