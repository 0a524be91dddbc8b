"""Why a call keeps its message from committing, and what a developer or an operator can do."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from onceward._core.calls import call_checks, call_results
from onceward._core.calls.call_checks import Undo
from onceward._core.stored import call_records
from onceward._core.stored.records import Record
from onceward.errors import CallInDoubt, CallMismatch, InvalidEffect

KEEP = "settle it as `kept`"
REVERSE = "reverse it if it was made, and settle it as `undone`"
EITHER = f"{KEEP}, or {REVERSE}"


class Problem(NamedTuple):
    """Why a call has to be undone, and what an operator can do instead that will work."""

    text: str
    with_result: str = EITHER
    in_doubt: str = EITHER


def why_no_undo(record: Record, undos: Mapping[str, Undo], problem: Problem | None) -> str | None:
    """None if the call can be undone."""
    undo = call_checks.undo_for(undos, record["name"])
    _, settle, settle_doubt = problem or Problem("")
    if not call_records.has_result(record):
        if undo and undo.call and "arguments" in record:
            return None
        return (
            f"Look its key up at the provider. Then {settle_doubt}. "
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


def mismatch(record: Record, problem: Problem, obstacle: str) -> CallMismatch:
    done = "was made" if call_records.has_result(record) else "may have been made"
    text = f"tx.call({record['label']}) {done}, {problem.text}. {obstacle}"
    return CallMismatch(f"{text}. See `onceward calls --help`")


def too_old(label: str, *, is_undo: bool) -> CallInDoubt:
    made = "settle the call" if is_undo else "reverse it, and settle it"
    return CallInDoubt(
        f"tx.call({label}) has been in doubt for over 23 hours, and the provider "
        "may have forgotten its key. Look that key up there. If it was not made, "
        f"settle the call as `repeat`. If it was, {made} as `undone`. "
        "See `onceward calls --help`"
    )


def cannot_be_stored(label: str, problem: ValueError) -> InvalidEffect:
    return InvalidEffect(
        f"tx.call({label}) was made, but its result {problem}. "
        "Once that is fixed, the same message repeats the call under the same key"
    )
