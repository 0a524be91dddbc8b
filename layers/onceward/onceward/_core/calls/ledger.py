"""What is known of a message's calls, and how a run reads and writes their records and list."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Protocol

from onceward._core.boundary.endings import Again, Failed
from onceward._core.boundary.gate import Gate
from onceward._core.calls.call_checks import Undo
from onceward._core.pace import Pace
from onceward._core.stored import call_records, receipts
from onceward._core.stored.call_records import CallRecords, CallState
from onceward._core.stored.receipts import Idempotency
from onceward._core.stored.records import Record, version_of

if TYPE_CHECKING:
    from onceward._core.tracing import Trace


class Host(Protocol):
    """What a run needs from the store in order to call."""

    def permit(self, ids: Sequence[str], *, paced: bool) -> Mapping[str, Record | None]:
        """Wait until what the run has staged is known to hold, reserve it, and read records.

        `paced` says that a new call follows, which counts against `calls_per_second`.
        """

    def make_way(self) -> None:
        """A call is about to start, and may take long. No other commit should wait for it."""

    def seen(self) -> dict[str, str]:
        """A hash of each thing that the run has learnt from the tables so far."""


@dataclass(frozen=True, slots=True)
class Tools:
    """What all the calls of one invocation share."""

    idempotency: Idempotency
    records: CallRecords
    pace: Pace
    undos: Mapping[str, Undo]
    not_made: tuple[type[Exception], ...]
    deadline: float  # for requests to the store


@dataclass(slots=True)
class Memory:
    """What this invocation knows of one task's calls. It lasts from one run to the next."""

    receipt_id: str
    fingerprint: str
    time: Decimal  # `tx.time`, in milliseconds
    trace: Trace | None = None
    # On a first receive there are almost never any earlier calls, so their records are not read.
    # If that is wrong, the claim's conditions fail and this is turned off.
    presumed_new: bool = False
    # The store charges for each write, so the first claim is written as part of the list of calls.
    claims_on_list: bool = False
    overridden: set[str] = field(default_factory=set)  # ids whose records make such a claim spare
    claims: set[str] = field(default_factory=set)  # the revision of each claim written from here
    stored: Record | None = None  # the item under the receipt's id
    unread_pages: Sequence[str] = ()  # of the list of calls
    states: dict[str, str] = field(default_factory=dict)  # by digest
    records: dict[str, Record | None] = field(default_factory=dict)

    def learn(self, stored: Record | None) -> bool:
        """Take in the item under the receipt's id. Returns whether it was news."""
        news = version_of(stored) != version_of(self.stored)
        if news:
            self.presumed_new = False
            self.stored, self.states, self.records = stored, call_records.calls_in(stored), {}
            self.overridden = set()
            self.unread_pages = call_records.pages_of(stored)
            self.time = call_records.time_in(stored, self.fingerprint) or self.time
        return news

    def record(self, digest: str) -> Record | None:
        found = self.records.get(digest)
        return None if found is None or receipts.is_expired(found) else found

    def wants_claim_on_list(self) -> bool:
        return self.claims_on_list and not self.states

    def standing(self) -> list[str]:
        """The calls that were made, or may have been, and that nobody has undone or accepted."""
        return [
            digest
            for digest, state in self.states.items()
            if state in (CallState.MADE, CallState.UNDOING) and self.records.get(digest, True)
        ]


class Ledger:
    """One run's view of its message's calls. The handler's threads may use it at once."""

    def __init__(self, memory: Memory, gate: Gate, host: Host, tools: Tools) -> None:
        self.memory, self.gate, self.host, self.tools = memory, gate, host, tools
        self.doubts: dict[str, str] = {}  # how each call that this run has left in doubt ended
        self._lock = threading.RLock()  # held while the list of calls is read or written

    def read_list(self) -> None:
        memory = self.memory
        with self._lock:
            if pages := memory.unread_pages:
                found = self.host.permit(pages, paced=False)
                memory.states = call_records.merged([found[page] for page in pages], memory.states)
                memory.unread_pages = ()

    def read(self, digests: Sequence[str]) -> None:
        """Have the store check what this run has staged, and read these calls' records."""
        memory = self.memory
        ids = {digest: call_records.record_id(memory.receipt_id, digest) for digest in digests}
        with self._lock:
            paced = any(digest not in memory.states for digest in digests)
            found = self.host.permit([memory.receipt_id, *ids.values()], paced=paced)
            if memory.learn(found[memory.receipt_id]):
                self.gate.stop(Again())  # this run began without knowing of earlier calls
            for digest, id in ids.items():
                claim = call_records.claim_in(memory.stored, id)
                if claim and call_records.overrides(found[id], claim):
                    memory.overridden.add(id)
                if not call_records.has_result(memory.record(digest)):
                    known = call_records.known_of(id, found[id], memory.stored, memory.claims)
                    memory.records[digest] = known

    def look_up(self, digest: str) -> bool:
        """Bring a call's record into `memory`, and return whether the call is on the list.

        Unless the call has a result, this also waits until the store allows it to be made.
        """
        memory = self.memory
        listed = digest in memory.states
        if memory.presumed_new and not listed:
            # Format version 1 kept records without a list. A claim on the list would not meet one.
            id = call_records.record_id(memory.receipt_id, digest)
            ids = [id] if memory.wants_claim_on_list() else []
            if not self.host.permit(ids, paced=True).get(id):
                memory.records.setdefault(digest, None)
                return False
        with self._lock:
            if not (listed and call_records.has_result(memory.record(digest))):
                # The run will probably come to its other listed calls too.
                self.read([digest, *(memory.states.keys() - memory.records.keys())])
        return listed

    def note_undone(self, digest: str) -> None:
        """The stored list goes on saying UNDOING. The undo's completed record tells the rest."""
        with self._lock:
            self.memory.states[digest] = CallState.UNDONE

    def write(self, digest: str, attributes: Record, listed: Mapping[str, str]) -> Record:
        """Store a call's record and put these states on the list, or else end the run."""
        memory = self.memory
        id = call_records.record_id(memory.receipt_id, digest)
        with self._lock:
            if len(memory.states) >= call_records.MAX_CALLS and listed.keys() - memory.states:
                self.gate.misuse(f"a message can make at most {call_records.MAX_CALLS} calls")
            earlier, in_doubt = memory.records[digest], bool(memory.record(digest))
            before = None if call_records.is_on_list(earlier, memory.stored) else earlier
            claim = call_records.replacing(id, before, attributes)
            record = claim.after
            assert record is not None
            on_list = (
                earlier is None
                and memory.wants_claim_on_list()
                and call_records.fits_on_list(record)
            )
            held = record if on_list else self._claim_to_keep(but=id)
            listing = call_records.adding(
                memory.receipt_id, memory.stored, listed, memory.time, attributes, held
            )
            memory.claims.add(record["revision"])
            chain = listing if on_list else [claim, *listing]
            swaps = [swap._replace(by_its_run=True) for swap in chain]
            if (end := self.tools.records.claim(swaps)) is True:
                memory.stored, memory.records[digest] = listing[-1].after, record
                memory.states.update(listed)
                return record
        memory.presumed_new = False
        # The claim may have stored the record and then failed on the list. Take the record back.
        if on_list:
            self.tools.records.withdraw(memory.receipt_id, record)
        elif not receipts.is_completed(record):
            self.tools.records.release(record, in_doubt=in_doubt)
        return self.gate.stop(Again() if isinstance(end, bool) else Failed(end))

    def _claim_to_keep(self, but: str) -> Record | None:
        """The list's claim may be all that is stored of its call, until its record is."""
        memory = self.memory
        claim: Record | None = (memory.stored or {}).get("claim") if memory.states else None
        return None if claim is None or claim["id"] in (but, *memory.overridden) else claim

    def store_result(self, digest: str, completed: Record) -> None:
        self.memory.records[digest] = completed
        if self.tools.records.store(completed):
            self.memory.overridden.add(completed["id"])

    def release(self, claim: Record, *, in_doubt: bool) -> Record | None:
        """Let a call that has no result be tried again. Returns what is then stored of it."""
        memory, records = self.memory, self.tools.records
        on_list = call_records.is_on_list(claim, memory.stored)
        if in_doubt or not on_list:
            left = records.release(claim, in_doubt=in_doubt, on_list=on_list)
            if on_list and left is not claim:
                memory.overridden.add(claim["id"])
            return left
        return None if self._withdraw(claim) else claim

    def drop_spare_claim(self) -> None:
        """Let an earlier release take the message up, if the list's claim is no longer needed."""
        claim = (self.memory.stored or {}).get("claim")
        if claim and claim["id"] in self.memory.overridden:
            self._withdraw(claim)

    def _withdraw(self, claim: Record) -> bool:
        memory = self.memory
        with self._lock:
            if (swap := self.tools.records.withdraw(memory.receipt_id, claim)) is None:
                return False
            # If another writer has changed the list, this run must not commit as if it knew that.
            if version_of(swap.before) == version_of(memory.stored) and not self.gate.cut_off:
                memory.stored = swap.after
        return True
