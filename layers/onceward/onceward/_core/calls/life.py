"""The life of one call. Its record says how far its function has got:

    NO_RECORD --claim--> CLAIMED --the function returns--> COMPLETED, with the result
        ^                 | | ^
        +-----NotMade-----+ | +----claim, under the same key----+
                            |                                   |
                            +--any other end, or a crash--> IN_DOUBT --23 hours--> TOO_OLD
                                                                ^                     |
                                                                +-operator: `repeat`--+

Only a result ends a doubt. If a later try raises NotMade, the call goes back to IN_DOUBT.

The first claim also puts the call on its message's list, which says whether it still stands:

    MADE --its undo is claimed--> UNDOING --its undo is COMPLETED--> UNDONE

    any but UNDONE --operator: `kept` or `undone`--> KEPT or UNDONE

An undo is a call too, with a record and a key of its own, so it lives by the first diagram. No run
undoes a call that is KEPT. After one is UNDONE, its name is used for a new call with a new key.
An operator's decisions are written by `onceward calls`, and every other step is taken here.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from decimal import Decimal
from enum import Enum, auto
from functools import partial
from typing import Any

from onceward._aws.error_codes import error_code
from onceward._core.boundary.endings import Again
from onceward._core.boundary.gate import calling
from onceward._core.calls import advice, call_checks, call_results
from onceward._core.calls.advice import Problem
from onceward._core.calls.call_checks import Function
from onceward._core.calls.ledger import Ledger
from onceward._core.stored import call_records, receipts
from onceward._core.stored.call_records import CallState
from onceward._core.stored.receipts import Identity
from onceward._core.stored.records import Record
from onceward.errors import Interrupt, ProcessEnding, Retry


class Stage(Enum):
    NO_RECORD = auto()
    CLAIMED = auto()  # its function may be running
    IN_DOUBT = auto()
    TOO_OLD = auto()  # in doubt for so long that the provider may have forgotten its key
    COMPLETED = auto()


class Unwanted(Interrupt):
    """A call is not started, because nobody is waiting for its result any more."""


class Call:
    """A call or an undo, as one run sees it. A run that tries it again makes another of these."""

    def __init__(self, ledger: Ledger, identity: Identity, digest: str, about: Record) -> None:
        self._ledger, self._memory, self._gate = ledger, ledger.memory, ledger.gate
        self.identity, self.digest = identity, digest
        self.about = about  # what its record holds besides Powertools' own attributes
        self._claim: Record = {}
        self._was_in_doubt = False  # before this try

    @classmethod
    def keyed(cls, ledger: Ledger, key: str | list[Any], arguments: Any, about: Record) -> Call:
        receipt_id = ledger.memory.receipt_id
        prefix = call_records.prefix_of(receipt_id)
        identity = ledger.tools.idempotency.identify(prefix, key, arguments)
        source = f"{receipt_id}\n{key}" if isinstance(key, str) else identity.id
        provider_key = hashlib.sha256(source.encode()).hexdigest()[:32]
        return cls(ledger, identity, identity.id.rpartition("#")[2], about | {"key": provider_key})

    @property
    def record(self) -> Record | None:
        return self._memory.record(self.digest)

    @property
    def stage(self) -> Stage:
        if (record := self.record) is None:
            return Stage.NO_RECORD
        if call_records.has_result(record):
            return Stage.COMPLETED
        # A claim of our own is from a run that was cut off, as when the event loop was blocked.
        if call_records.is_running(record) and record.get("revision") not in self._memory.claims:
            return Stage.CLAIMED
        since = call_records.in_doubt_since(record, self._memory.time)
        return Stage.TOO_OLD if call_records.is_too_old(since) else Stage.IN_DOUBT

    def require_unclaimed(self) -> None:
        if self.stage is Stage.CLAIMED:
            left = float((self.record or {}).get("in_progress_expiration", 0)) / 1000 - time.time()
            problem = f"tx.call({self.about['label']}) is in progress in another invocation"
            self._gate.fail(Retry(problem, after=max(left, 0) + 1))

    def take_up(self, change_from: Callable[[Record], str | None]) -> bool:
        """Find what earlier runs did. False if the call is UNDONE, and so needs a new key.

        `change_from` says how this run's call differs from a stored one, which is then undone.
        """
        if (state := self._memory.states.get(self.digest)) == CallState.UNDONE:
            return False
        listed = self._ledger.look_up(self.digest)
        self.require_unclaimed()
        if (record := self.record) and not listed:
            # Format version 1 kept no list. Add this call, so that no later run can drop it.
            known = {name: self.about[name] for name in ("name", "label", "key")}
            record = known | {"claimed_at": _microseconds()} | record
            self._ledger.write(self.digest, record, {self.digest: CallState.MADE})
        change = change_from(record) if record else None
        if state == CallState.KEPT or not (change or state == CallState.UNDOING):
            return True
        # If it were kept with no result, it would be repeated with other arguments under its key.
        problem = Problem(change or "and its undo has begun", in_doubt=advice.REVERSE)
        undo_all(self._ledger, [self.digest], problem)
        return False

    def claim(self, undoes: str | None = None) -> None:
        """Store that the call is about to be made, and wait for its turn."""
        memory, tools = self._memory, self._ledger.tools
        self.require_unclaimed()
        if self.stage is Stage.TOO_OLD:
            self._gate.fail(advice.too_old(self.about["label"], is_undo=bool(undoes)))
        earlier = self.record
        since = call_records.in_doubt_since(earlier, memory.time)
        times = {"claimed_at": _microseconds(), "since": since}
        state = memory.states.get(self.digest, CallState.MADE)
        listed = {undoes: CallState.UNDOING} if undoes else {self.digest: state}
        attributes = self.about | tools.idempotency.claim(self.identity) | times
        self._claim = self._ledger.write(self.digest, attributes, listed)
        self._was_in_doubt = earlier is not None
        try:
            self._ledger.host.make_way()
            tools.pace.await_call()
            if self._gate.ending or time.monotonic() >= tools.pace.run_by:
                self._gate.stop(Again())
        except BaseException:
            self._release(not_made=True)
            raise

    def run(self, bound: Function, is_wanted: Callable[[], bool] = lambda: True) -> Any:
        """Run the claimed call's function on this thread. Give its result to `complete`."""
        token = calling.set(self._gate)
        try:
            with self._span():
                result = self._start(bound, is_wanted)
                return self._gate.wait_for(result) if inspect.isawaitable(result) else result
        except BaseException as error:
            self._raised(error)
            raise
        finally:
            calling.reset(token)

    async def run_async(self, bound: Function, is_wanted: Callable[[], bool]) -> Any:
        """As `run`, but no thread waits for an async function, so a fan-out cannot use them up."""
        from onceward._concurrency.event_loop import STORING_THREADS, in_thread

        calling.set(self._gate)  # the call has a task of its own, which ends with it
        start = partial(self._start, bound, is_wanted)
        try:
            with self._span():
                result = start() if inspect.iscoroutinefunction(bound) else await in_thread(start)
                return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            await in_thread(partial(self._raised, error), STORING_THREADS)
            raise

    def _span(self) -> AbstractContextManager[None]:
        trace = self._memory.trace
        return trace.call(self.about["label"]) if trace else nullcontext()

    def _start(self, bound: Function, is_wanted: Callable[[], bool]) -> Any:
        if self._gate.ending or not is_wanted():
            raise Unwanted
        return bound(idempotency_key=self.about["key"])

    def complete(self, result: Any, function: Function) -> Record:
        """The function has returned. A result that cannot be stored leaves the call IN_DOUBT."""
        try:
            data = call_results.dump(result, function)
        except ValueError as problem:
            self._release(not_made=False)
            self._gate.fail(advice.cannot_be_stored(self.about["label"], problem))
        self._ledger.doubts.pop(self.digest, None)
        completed = self._ledger.tools.idempotency.completed(self.identity, data)
        record = call_records.completed(self._claim, completed)
        self._ledger.store_result(self.digest, record)
        return record

    def _raised(self, error: BaseException) -> None:
        if isinstance(error, Unwanted):
            self._release(not_made=True)
            return
        not_made = call_checks.says_not_made(error, self._ledger.tools.not_made)
        # The provider may still be working on a call that was cut off, so that one stays CLAIMED.
        stays = not not_made and (self._gate.cut_off or isinstance(error, ProcessEnding))
        if stays or self._release(not_made=not_made):
            label = self.about["label"]
            self._ledger.doubts[self.digest] = f"tx.call({label}) raised {error_code(error)}"

    def _release(self, *, not_made: bool) -> bool:
        """Give the claim up. Returns whether the call is now IN_DOUBT, or else has NO_RECORD.

        An SDK's own retry can be refused after its first try has worked, and so can ours. So a try
        that did nothing says nothing about an earlier one.
        """
        in_doubt = self._was_in_doubt or not not_made
        left = self._ledger.release(self._claim, in_doubt=in_doubt)
        if not self._gate.cut_off:  # or else a later run may have taken the call over
            self._memory.records[self.digest] = left
        return in_doubt

    def undo_by(self, undo: Call) -> None:
        """Take a call that was made from its stored record to UNDONE."""
        record, tools = self.about, self._ledger.tools
        declared = call_checks.undo_for(tools.undos, record["name"])
        assert declared is not None
        if not call_records.has_result(record):
            # Repeating the call under its key gives its result, whether or not it was made before.
            assert declared.call is not None
            args, kwargs = call_results.load_arguments(record["arguments"], declared.call)
            self.claim()
            record = self.complete(self.run(partial(declared.call, *args, **kwargs)), declared.call)
        result = call_results.load_for(json.loads(record["data"]), declared.function)
        tools.records.store(call_records.spoilt(record))
        undo.claim(undoes=self.digest)
        undo.run(partial(declared.function, result))
        undo.complete(None, declared.function)
        self._ledger.note_undone(self.digest)


def undo_all(ledger: Ledger, digests: list[str], problem: Problem | None) -> None:
    """Undo these calls, the latest first.

    If one cannot be undone, fail with the `problem` before undoing any, since a later run may
    still want them all. With no problem given, undo the others.
    """
    undos = {each: Call.keyed(ledger, call_records.undo_key(each), None, {}) for each in digests}
    ledger.read([*digests, *(undo.digest for undo in undos.values())])
    made = [(digest, record) for digest in digests if (record := ledger.memory.record(digest))]
    steps = []
    for digest, record in sorted(made, key=lambda pair: -pair[1].get("claimed_at", 0)):
        undo = undos[digest]
        undo.about |= {"name": record["name"], "label": f"the undo of {record['label']}"}
        # The call's arguments may be gone. To claim it again, Powertools needs only their hash.
        identity = replace(undo.identity, fingerprint=record["validation"])
        call = Call(ledger, identity, digest, record)
        call.require_unclaimed()
        undo.require_unclaimed()
        if receipts.is_completed(undo.record):  # its result, if any, is of no use
            ledger.note_undone(digest)
        elif not (obstacle := advice.why_no_undo(record, ledger.tools.undos, problem)):
            steps.append((call, undo))
        elif problem:
            ledger.gate.fail(advice.mismatch(record, problem, obstacle))
    try:
        for call, undo in steps:
            call.undo_by(undo)
    except Exception as error:
        ledger.gate.fail(error)


def _microseconds() -> Decimal:
    return Decimal(time.time_ns() // 1000)
