"""Runs the function of a call or an undo that has been claimed, and stores how it ended."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from onceward._aws.error_codes import error_code
from onceward._core.boundary.gate import Gate, calling
from onceward._core.calls import call_checks, call_results
from onceward._core.calls.call_checks import Function
from onceward._core.calls.ledger import Call, Claim, Ledger, Memory, Tools
from onceward._core.stored import call_records, receipts
from onceward._core.stored.records import Record
from onceward.errors import CallMismatch, Interrupt, InvalidEffect, ProcessEnding

KEEP = "settle it as `kept`"
REVERSE = "reverse it if it was made, and settle it as `undone`"
EITHER = f"{KEEP}, or {REVERSE}"


class Problem(NamedTuple):
    """Why a call has to be undone, and what an operator can do instead that will work."""

    text: str
    with_result: str = EITHER
    in_doubt: str = EITHER


class Unwanted(Interrupt):
    """A call is not started, because nobody is waiting for its result any more."""


class Maker:
    def __init__(self, memory: Memory, gate: Gate, ledger: Ledger, tools: Tools) -> None:
        self._memory, self._gate, self._ledger, self._tools = memory, gate, ledger, tools
        self.doubts: dict[str, str] = {}  # how each call that this run has left in doubt ended

    def start(self, claim: Claim, bound: Function, is_wanted: Callable[[], bool]) -> Any:
        """Call it with `calling` set. What it returns may have to be awaited."""
        if self._gate.ending or not is_wanted():
            raise Unwanted
        return bound(idempotency_key=claim.call.about["key"])

    def perform(
        self, claim: Claim, bound: Function, is_wanted: Callable[[], bool] = lambda: True
    ) -> Any:
        token = calling.set(self._gate)
        try:
            result = self.start(claim, bound, is_wanted)
            return self._gate.wait_for(result) if inspect.isawaitable(result) else result
        except BaseException as error:
            self.raised(claim, error)
            raise
        finally:
            calling.reset(token)

    def raised(self, claim: Claim, error: BaseException) -> None:
        unwanted = isinstance(error, Unwanted)
        not_made = unwanted or call_checks.says_not_made(error, self._tools.not_made)
        # The provider may still be working on a call that was cut off, so its claim stays.
        stays = not not_made and (self._gate.cut_off or isinstance(error, ProcessEnding))
        if (stays or self._ledger.release(claim, not_made=not_made)) and not unwanted:
            self.doubts[claim.call.digest] = (
                f"tx.call({claim.call.label}) raised {error_code(error)}"
            )

    def returned(self, claim: Claim, result: Any, function: Function) -> Record:
        """Returns the completed record."""
        try:
            stored = call_results.dump(result, function)
        except ValueError as problem:
            self._ledger.release(claim, not_made=False)
            self._gate.fail(
                InvalidEffect(
                    f"tx.call({claim.call.label}) was made, but its result {problem}. "
                    "Once that is fixed, the same message repeats the call under the same key"
                )
            )
        self.doubts.pop(claim.call.digest, None)
        return self._ledger.complete(claim, stored)

    def undo(self, digests: list[str], problem: Problem | None) -> None:
        """Undo these calls, the latest first.

        If one cannot be undone, fail with the `problem` before undoing any, since a later run may
        still want them all. With no problem given, undo the others.
        """
        memory, ledger = self._memory, self._ledger
        undos = {each: ledger.identify(call_records.undo_key(each), None, {}) for each in digests}
        ledger.read([*digests, *(undo.digest for undo in undos.values())])
        made = [(digest, record) for digest in digests if (record := memory.record(digest))]
        steps = []
        for digest, record in sorted(made, key=lambda pair: -pair[1].get("claimed_at", 0)):
            about = {"name": record["name"], "label": f"the undo of {record['label']}"}
            undo = undos[digest]._replace(about=undos[digest].about | about)
            ledger.require_idle(record, record["label"])
            ledger.require_idle(memory.record(undo.digest), undo.label)
            if receipts.is_completed(memory.record(undo.digest)):
                ledger.note_undone(digest)
            elif (why_not := self._why_no_undo(record, problem or Problem(""))) is None:
                steps.append((digest, record, undo))
            elif problem:
                done = "was made" if call_records.has_result(record) else "may have been made"
                text = f"tx.call({record['label']}) {done}, {problem.text}. {why_not}"
                self._gate.fail(CallMismatch(f"{text}. See `onceward calls --help`"))
        try:
            for step in steps:
                self._undo(*step)
        except Exception as error:
            self._gate.fail(error)

    def _why_no_undo(self, record: Record, problem: Problem) -> str | None:
        undo = call_checks.undo_for(self._tools.undos, record["name"])
        settle = problem.with_result
        if not call_records.has_result(record):
            if undo and undo.call and "arguments" in record:
                return None
            return (
                f"Look its key up at the provider. Then {problem.in_doubt}. "
                "An undo that has call= would settle the next such call by itself"
            )
        if undo is None:
            return (
                "Register an undo for it (which may do nothing, and covers several names if its "
                f"own ends in `*`), or {settle}"
            )
        try:
            call_results.load_for(json.loads(record["data"]), undo.function)
        except ValueError as error:
            return f"Its undo cannot take its result, which {error}. Correct the undo, or {settle}"
        return None

    def _undo(self, digest: str, record: Record, undo: Call) -> None:
        declared = call_checks.undo_for(self._tools.undos, record["name"])
        assert declared is not None
        ledger, (function, again) = self._ledger, declared
        if not call_records.has_result(record):
            # Repeating the call under its key gives its result, whether or not it was made before.
            assert again is not None
            args, kwargs = call_results.load_arguments(record["arguments"], again)
            identity = undo.identity._replace(fingerprint=record["validation"])
            claim = ledger.claim(Call(identity, digest, record))
            result = self.perform(claim, partial(again, *args, **kwargs))
            record = self.returned(claim, result, again)
        result = call_results.load_for(json.loads(record["data"]), function)
        ledger.spoil(record)
        claim = ledger.claim(undo, undoes=digest)
        self.perform(claim, partial(function, result))
        self.returned(claim, None, function)
        ledger.note_undone(digest)
