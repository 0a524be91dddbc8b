"""Audits what the provider saw. It comes after the audit of effects, which finds `stored_runs`."""

import re
from collections import Counter

from tests.simulation.programs import DECLINED

ITEM = re.compile(r"\b([A-F]|PARTS)\b")


def no_call_is_forgotten(audit):
    """The calls that stand for a key, from any receive, are those of the run that committed.

    A call in a savepoint that was rolled back must not stand, if it has an undo.
    """
    undone = {undo.key for undo in audit.world.undos if undo.stands}
    for key, runs in audit.stored_runs.items():
        calls = (call for call in audit.world.calls if call.key == key and call.stands)
        standing = {(call.name, call.argument) for call in calls if call.token not in undone}
        kept = [(run, set(run.calls) - _to_undo(audit, run)) for run in runs]
        assert any(_answered(run) & calls <= standing <= calls for run, calls in kept), (
            f"the calls {standing} stand for {key}, but the run that committed made {runs[0].calls}"
        )


def _to_undo(audit, run):
    return run.rolled_back if audit.scenario.undo else set()


def _answered(run):
    return {call for call in run.calls if call[0] not in run.refused and call[1] != DECLINED}


def calls_are_made_once(audit):
    """A fault can repeat a call or an undo, but only under its token and with its arguments."""
    calls = [call for call in audit.world.calls + audit.world.undos if call.stands]
    made = Counter((call.key, call.name, call.argument, call.token) for call in calls)
    assert len(made) == len({call.token for call in calls}), f"a token has two uses: {made}"
    undone = {undo.key for undo in audit.world.undos if undo.stands}
    named = Counter((key, name) for key, name, _, token in made if token not in undone)
    assert max(named.values(), default=1) == 1, f"a call stands under two tokens: {made}"
    assert max(made.values(), default=0) <= 1 + len(audit.troubles()), f"a call is repeated: {made}"
    assert not any(call.overdue for call in calls), "a call begins after its invocation has ended"


def calls_are_due(audit):
    """With no other writer about, only a message that would reach a call makes it."""
    for call in audit.world.calls:
        if call.token and audit.is_alone(call.by):
            numbers = (n for n in call.by.counts if audit.messages[n].key == call.key)
            runs = (run for number in numbers for run in audit.runs(number, call.by))
            assert any((call.name, call.argument) in run.calls for run in runs), (
                f"{call.name} of {call.key} for {call.argument} was not due"
            )


def mismatches_are_real_and_name_their_call(audit):
    for receive in audit.world.receives:
        for number, result in receive.results.items():
            if result.error_type != "CallMismatch":
                continue
            calls = audit.contradicted_calls(number, receive)
            assert any(call.name in result.reason for call in calls), (
                f"message {number} ends as {result}, but its runs contradict only {calls}"
            )


def batch_mates_spoil_no_call(audit):
    """One at a time, nothing would come between a call and its commit."""
    undone = {(undo.key, undo.by) for undo in audit.world.undos}
    for call in audit.world.calls:
        if call.stands and (number := _undisturbed(audit, call)) is not None:
            stuck = call.by.results[number].error_type == "CallMismatch"
            earlier = any(other.by is not call.by for other in audit.calls_of(number))
            runs = audit.runs(number, call.by)
            dropped = any((call.name, call.argument) in _to_undo(audit, run) for run in runs)
            spoilt = (call.token, call.by) in undone and not dropped
            assert earlier or not (stuck or spoilt) or _crosses_a_mate(audit, number, call.by), (
                f"a batch-mate came between {call.name} of {call.key} and its commit"
            )


def _crosses_a_mate(audit, number, receive):
    """Whether it and a mate each hold an item at one call that the other needs after one."""

    def orders(n):
        code = audit.messages[n].code
        calls = [found.end() for found in re.finditer(r"call\(.*", code)]
        held = [set(ITEM.findall(code[:end])) for end in calls]
        return {(a, b) for first in held for a in first for b in set(ITEM.findall(code)) - first}

    theirs = {(b, a) for mate in receive.counts if mate != number for a, b in orders(mate)}
    return audit.scenario.concurrency > 1 and not theirs.isdisjoint(orders(number))


def calling_costs_no_second_run(audit):
    """A FIFO follower that waits at its call gives up its place if its head must run again."""
    for call in audit.world.calls:
        if (number := _undisturbed(audit, call)) is not None and call.token:
            uses_items = ITEM.search(audit.messages[number].code)
            earlier = any(other.by is not call.by for other in audit.calls_of(number))
            gave_way = any(call.by.runs[head] > 1 for head in audit.ahead_of(number))
            assert uses_items or earlier or gave_way or call.by.runs[number] == 1, (
                f"message {number} only calls, and runs {call.by.runs[number]} times"
            )


def _undisturbed(audit, call):
    """The number of the call's message, if only other messages of its batch could disturb it."""
    numbers = [n for n in call.by.counts if audit.messages[n].key == call.key]
    calm = audit.is_alone(call.by) and not call.by.troubles
    return numbers[0] if calm and len(numbers) == 1 else None


CHECKS = [
    no_call_is_forgotten,
    calls_are_made_once,
    calls_are_due,
    mismatches_are_real_and_name_their_call,
    batch_mates_spoil_no_call,
    calling_costs_no_second_run,
]
