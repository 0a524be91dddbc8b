"""The life of one call in the store. `stored/call_records.py` has the stored form.

    no record --claim--> claimed --its function returns--> completed, with the result
        ^                   |
        +------NotMade------+--anything else--> in doubt --claim, under the same key--> ...

A claim that has lapsed, as after a crash, is in doubt too. Only a result ends a doubt.
"""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

from onceward._core.boundary.endings import Again, Failed
from onceward._core.boundary.gate import Gate
from onceward._core.calls.call_checks import Undo
from onceward._core.pace import Pace
from onceward._core.stored import call_records, receipts
from onceward._core.stored.call_records import CallRecords, CallState
from onceward._core.stored.receipts import Idempotency, Identity
from onceward._core.stored.records import Record, version_of
from onceward.errors import CallInDoubt, Retry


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


class Tools(NamedTuple):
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
    # On a first receive there are almost never any earlier calls, so their records are not read.
    # If that is wrong, the claim's conditions fail and this is turned off.
    presumed_new: bool = False
    claims: set[str] = field(default_factory=set)  # the revisions of those that it has written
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
            self.unread_pages = call_records.pages_of(stored)
            self.time = call_records.time_in(stored, self.fingerprint) or self.time
        return news

    def record(self, digest: str) -> Record | None:
        found = self.records.get(digest)
        return None if found is None or receipts.is_expired(found) else found

    def standing(self) -> list[str]:
        """The calls that were made, or may have been, and that nobody has undone or accepted."""
        return [
            digest
            for digest, state in self.states.items()
            if state in (CallState.MADE, CallState.UNDOING) and self.records.get(digest, True)
        ]


class Call(NamedTuple):
    """A call or an undo. `about` is what its record holds besides Powertools' own attributes."""

    identity: Identity
    digest: str
    about: Record

    @property
    def label(self) -> str:
        return str(self.about["label"])


class Claim(NamedTuple):
    call: Call
    record: Record
    was_in_doubt: bool  # before this try


class Ledger:
    """One run's view of its message's calls. The handler's threads may use it at once."""

    def __init__(self, memory: Memory, gate: Gate, host: Host, tools: Tools) -> None:
        self._memory, self._gate, self._host, self._tools = memory, gate, host, tools
        self._lock = threading.RLock()  # held while the list of calls is read or written

    def identify(self, key: str | list[Any], arguments: Any, about: Record) -> Call:
        receipt_id = self._memory.receipt_id
        prefix = call_records.prefix_of(receipt_id)
        identity = self._tools.idempotency.identify(prefix, key, arguments)
        source = f"{receipt_id}\n{key}" if isinstance(key, str) else identity.id
        remote_key = hashlib.sha256(source.encode()).hexdigest()[:32]
        return Call(identity, identity.id.rpartition("#")[2], about | {"key": remote_key})

    def read_list(self) -> None:
        memory = self._memory
        with self._lock:
            if pages := memory.unread_pages:
                found = self._host.permit(pages, paced=False)
                memory.states = call_records.merged([found[page] for page in pages], memory.states)
                memory.unread_pages = ()

    def read(self, digests: Sequence[str]) -> None:
        """Have the engine check this run's guards, and read these calls' records."""
        memory = self._memory
        ids = {digest: call_records.record_id(memory.receipt_id, digest) for digest in digests}
        with self._lock:
            paced = any(digest not in memory.states for digest in digests)
            found = self._host.permit([memory.receipt_id, *ids.values()], paced=paced)
            if memory.learn(found[memory.receipt_id]):
                self._gate.stop(Again())  # this run began without knowing of earlier calls
            for digest, id in ids.items():
                if not call_records.has_result(memory.record(digest)):
                    memory.records[digest] = found[id]

    def look_up(self, call: Call) -> Record | None:
        """Unless the call has a result, this also gets the engine's leave to make it."""
        memory = self._memory
        listed = call.digest in memory.states
        if memory.presumed_new and not listed:
            self._host.permit([], paced=True)
            memory.records.setdefault(call.digest, None)
        else:
            with self._lock:
                if not (listed and call_records.has_result(memory.record(call.digest))):
                    # The run will probably come to its other listed calls too.
                    self.read([call.digest, *(memory.states.keys() - memory.records.keys())])
        record = memory.record(call.digest)
        self.require_idle(record, call.label)
        if record and not listed:
            # Format version 1 kept no list. Add this call, so that no later run can drop it.
            known = {name: call.about[name] for name in ("name", "label", "key")}
            record = known | {"claimed_at": _microseconds()} | record
            return self._write(call.digest, record, {call.digest: CallState.MADE})
        return record

    def require_idle(self, record: Record | None, label: str) -> None:
        """A claim of our own is from a run that was cut off, as when the event loop was blocked."""
        ours = self._memory.claims
        if record and call_records.is_running(record) and record.get("revision") not in ours:
            left = float(record.get("in_progress_expiration", 0)) / 1000 - time.time()
            problem = f"tx.call({label}) is in progress in another invocation"
            self._gate.fail(Retry(problem, after=max(left, 0) + 1))

    def claim(self, call: Call, undoes: str | None = None) -> Claim:
        """Store that the call is about to be made, and wait for its turn."""
        memory = self._memory
        earlier = memory.record(call.digest)
        since = call_records.in_doubt_since(earlier, memory.time)
        if call_records.is_too_old(since):
            made = "settle the call" if undoes else "reverse it, and settle it"
            self._gate.fail(
                CallInDoubt(
                    f"tx.call({call.label}) has been in doubt for over 23 hours, and the provider "
                    "may have forgotten its key. Look that key up there. If it was not made, "
                    f"settle the call as `repeat`. If it was, {made} as `undone`. "
                    "See `onceward calls --help`"
                )
            )
        claims: list[Any] = []
        self._tools.idempotency.run(call.identity, None, claims.append)
        ours = {"claimed_at": _microseconds(), "since": since}
        state = memory.states.get(call.digest, CallState.MADE)
        listed = {undoes: CallState.UNDOING} if undoes else {call.digest: state}
        attributes = call.about | receipts.attributes_of(claims[0]) | ours
        claim = Claim(call, self._write(call.digest, attributes, listed), earlier is not None)
        try:
            self._host.make_way()
            self._tools.pace.await_call()
            if self._gate.ending or time.monotonic() >= self._tools.pace.run_by:
                self._gate.stop(Again())
        except BaseException:
            self.release(claim, not_made=True)
            raise
        return claim

    def complete(self, claim: Claim, result: Any) -> Record:
        call, memory = claim.call, self._memory
        completed = self._tools.idempotency.run(call.identity, None, lambda _: result)
        assert completed is not None
        gone = ("in_progress_expiration", "revision", "arguments")
        record = {name: value for name, value in claim.record.items() if name not in gone}
        memory.records[call.digest] = record = record | receipts.attributes_of(completed)
        self._tools.records.store(record)
        return record

    def release(self, claim: Claim, *, not_made: bool) -> bool:
        """Let a call that has no result be tried again. Returns whether it is in doubt.

        An SDK's own retry can be refused after its first try has worked, and so can ours. So a try
        that did nothing says nothing about an earlier one.
        """
        in_doubt, digest = claim.was_in_doubt or not not_made, claim.call.digest
        left = self._tools.records.release(claim.record, in_doubt=in_doubt)
        if not self._gate.cut_off:  # or else a later run may have taken the call over
            self._memory.records[digest] = left
        return in_doubt

    def spoil(self, record: Record) -> None:
        self._tools.records.store(call_records.spoilt(record))

    def note_undone(self, digest: str) -> None:
        """The stored list goes on saying UNDOING. The undo's completed record tells the rest."""
        with self._lock:
            self._memory.states[digest] = CallState.UNDONE

    def _write(self, digest: str, attributes: Record, listed: Mapping[str, str]) -> Record:
        memory = self._memory
        id = call_records.record_id(memory.receipt_id, digest)
        with self._lock:
            if len(memory.states) >= call_records.MAX_CALLS and listed.keys() - memory.states:
                self._gate.misuse(f"a message can make at most {call_records.MAX_CALLS} calls")
            claim = call_records.replacing(id, memory.records[digest], attributes)
            listing = call_records.adding(
                memory.receipt_id, memory.stored, listed, memory.time, attributes
            )
            record = claim.after
            assert record is not None
            memory.claims.add(record["revision"])
            if (end := self._tools.records.claim([claim, *listing])) is True:
                memory.stored, memory.records[digest] = listing[-1].after, record
                memory.states.update(listed)
                return record
        memory.presumed_new = False
        # The claim may have stored the record and then failed on the list. Take the record back.
        if not receipts.is_completed(record):
            self._tools.records.release(record, in_doubt=bool(memory.record(digest)))
        return self._gate.stop(Again() if isinstance(end, bool) else Failed(end))


def _microseconds() -> Decimal:
    return Decimal(time.time_ns() // 1000)
