"""Finding published messages in the idempotency table, and sending them again."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from onceward._core.stored.records import Record
from onceward._outbox import outgoing, parking, sending, services, unpacking
from onceward._stores.dynamodb import schedules
from onceward._stores.dynamodb.api.relay_items import AGAIN_PREFIX
from onceward.cli.common.output import CliError, progress, timestamp
from onceward.cli.deployed.table import DeployedTable
from onceward.local.records import Kind

_RECEIPT_NAMES = ("id", "committed_at", "expiration", outgoing.ATTRIBUTE)
_PARKED_NAMES = ("messages", "receipt", "parked_at", "due_at")
_USUAL_LIFETIME = 60 * 86400
_LONGEST_WAIT = 14 * 86400
_AT_ONCE = 1000


@dataclass
class Tally:
    destination: str
    sent: int = 0
    parked: int = 0
    failed: int = 0
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class _Stored:
    table: DeployedTable
    id: str
    messages: str
    time: int
    parked: bool


class Replay:
    def __init__(self, since: float | None, until: float | None) -> None:
        self._since = since
        self._until = math.inf if until is None else until
        # For each (table, receipt id): the messages stored in the receipt, and any that were
        # parked.
        self._found: dict[tuple[DeployedTable, str], list[_Stored]] = {}
        self._lifetimes: set[tuple[int, str]] = set()
        self._roles: Mapping[DeployedTable, str | None] = {}
        self.tallies: dict[str, Tally] = {}
        self.unreadable: list[str] = []
        self.fifo = 0  # messages that a FIFO destination may have dropped as repeats

    def find(self, tables: Mapping[DeployedTable, str | None]) -> None:
        """`tables` gives each idempotency table with the role that its schedules run under."""
        now, self._roles = time.time(), tables
        for table in tables:
            table.scan(Kind(fields=_RECEIPT_NAMES + _PARKED_NAMES), partial(self._visit, table))
        # A subscriber whose receipts have expired would repeat its effects. We cannot tell which
        # consumers subscribe, so go by the one whose receipts expire soonest.
        lifetime, consumer = min(self._lifetimes, default=(_USUAL_LIFETIME, "a consumer"))
        # The new copy may wait in the subscriber's queue, so the receipt must last that long too.
        earliest = now - lifetime + min(_LONGEST_WAIT, lifetime / 2)
        if self._since is not None and self._since < earliest:
            raise CliError(
                f"receipts of {consumer} last {lifetime / 86400:.3g} days, so a replay from before"
                f" {timestamp(earliest)} could miss some messages and repeat others' effects"
            )

    def _visit(self, table: DeployedTable, item: Record) -> None:
        if item["id"].startswith(parking.PREFIX):
            stored = _Stored(
                table, item["id"], item["messages"], int(item["parked_at"]), parked=True
            )
            self._found.setdefault((table, item["receipt"]), []).append(stored)
        elif item["id"].startswith(schedules.PREFIX) and "messages" in item:
            if item["due_at"] + schedules.OVERDUE_SECONDS < time.time():  # its schedule has failed
                due = int(item["due_at"])
                stored = _Stored(table, item["id"], item["messages"], due, parked=True)
                self._found[table, item["id"]] = [stored]
        elif item["id"].startswith(AGAIN_PREFIX):
            return  # a short-lived copy, which says nothing of how long receipts last
        elif "committed_at" in item and "expiration" in item:
            committed = int(item["committed_at"])
            self._lifetimes.add((int(item["expiration"]) - committed, item["id"].partition("#")[0]))
            wanted = self._since is not None and int(self._since) <= committed <= self._until
            if wanted and outgoing.ATTRIBUTE in item:
                stored = _Stored(
                    table, item["id"], item[outgoing.ATTRIBUTE], committed, parked=False
                )
                self._found.setdefault((table, item["id"]), []).append(stored)

    def send(self, dry_run: bool) -> None:
        receipts = sorted(self._found.values(), key=lambda items: min(one.time for one in items))
        with progress("Sending", len(receipts)) as advance:
            for start in range(0, len(receipts), _AT_ONCE):
                part = receipts[start : start + _AT_ONCE]
                self._send([stored for receipt in part for stored in receipt], dry_run)
                advance(len(part))

    def _send(self, items: list[_Stored], dry_run: bool) -> None:
        # When the relay fails partway through a FIFO sequence, it parks the remainder. The same
        # messages can then be found twice, in the receipt and in the parked item. Of the sequences
        # that end in the same message, send only the longest, which contains the others.
        longest: dict[str, tuple[list[outgoing.Outgoing], sending.Chain]] = {}
        needs: dict[_Stored, list[str]] = {}
        parked_ids: set[str] = set()
        for stored in items:
            try:
                delayer = schedules.Schedules(stored.table.address, self._roles[stored.table])
                sequences = unpacking.unpack(stored.messages, delayer)
            except ValueError:
                self.unreadable.append(stored.id)
                continue
            keys = [outgoing.encode_one(sequence[-1]) for sequence, _ in sequences]
            for key, (sequence, chain) in zip(keys, sequences, strict=True):
                if key not in longest or len(sequence) > len(longest[key][0]):
                    longest[key] = sequence, chain
            if stored.parked:
                needs[stored] = keys
                parked_ids.update(message.id for sequence, _ in sequences for message in sequence)
        if not dry_run:
            sending.deliver([chain for _, chain in longest.values()])
        for sequence, chain in longest.values():
            sent = sequence if dry_run else sequence[: len(chain.accepted)]
            parked = sum(message.id in parked_ids for message in sent)
            service, target = services.BY_NAME[sequence[0].service], sequence[0].target
            tally = self.tallies.setdefault(target, Tally(target))
            tally.sent += len(sent)
            tally.parked += parked
            tally.failed += len(sequence) - len(sent)
            tally.reason = tally.reason or chain.error
            self.fifo += len(sent) - parked if service.is_fifo(target) else 0
        finished = [
            stored
            for stored, keys in needs.items()
            if not dry_run and all(longest[key][1].done for key in keys)
        ]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._unpark, finished))

    def _unpark(self, stored: _Stored) -> None:
        stored.table.delete(stored.id)
