"""Holds what happened in a world against the model."""

from collections import Counter
from itertools import combinations

from tests.simulation import model
from tests.simulation.scenarios import KILLER, MAX_RECEIVES
from tests.simulation.world import MAX_REQUESTS


class Audit:
    def __init__(self, world):
        self.world, self.steps, self.messages = world, world.steps, world.scenario.messages
        self.committed = {}  # for each key, its message's number and its step's position
        self.paths = set()  # what the run reached, for Hypothesis's statistics

    def check(self):
        for position, step in enumerate(self.steps):
            if step.by:
                self.each_key_commits_once(position, step)
                self.transaction_equals_one_at_a_time(position, step)
        self.groups_keep_their_order()
        for receive in self.world.receives:
            self.acknowledged_have_receipts(receive)
            self.failures_have_causes(receive)
            self.calls_are_due(receive)
        self.nothing_is_lost_and_no_dead_letter_is_healthy()
        self.published_if_and_only_if_committed()
        self.calls_are_made_once()

    def each_key_commits_once(self, position, step):
        for receipt in step.receipts:
            key = self.messages[receipt.number].key
            assert key not in self.committed, f"step {position} commits key {key} again"
            self.committed[key] = receipt.number, position

    def transaction_equals_one_at_a_time(self, position, step):
        """This also holds every floor and ceiling at every step, as the model checks each."""
        before = self.steps[position - 1].state
        states, choices = [before], self._maybe_unseen(step.by, position)
        for receipt in step.receipts:
            stored = "discarded" if receipt.discarded else "committed", receipt.published
            message = self.messages[receipt.number]
            runs = [model.run(message, state, unseen) for state in states for unseen in choices]
            matching = [run for run in runs if (run.ending, run.published) == stored]
            assert matching, (
                f"step {position}: message {receipt.number} is stored as {stored}, "
                f"but alone on {states[0]} it gives {runs[0].ending, runs[0].published}"
            )
            states = list({repr(run.state): run.state for run in matching}.values())
            self.paths |= {"stored decline" for run in matching if run.declined}
        assert step.state in states, (
            f"step {position} turns {before} into {step.state}, "
            f"but its messages one at a time give {states[0]}"
        )

    def _maybe_unseen(self, receive, position):
        """Each set of attributes that others added while this invocation was under way."""
        added = {
            (item, name)
            for at in range(receive.start, position)
            if self.steps[at].by is not receive or self.steps[at].late
            for item, attributes in self.steps[at].state.items()
            for name in attributes.keys() - self.steps[at - 1].state.get(item, {}).keys()
        }
        return [set(some) for size in range(len(added) + 1) for some in combinations(added, size)]

    def groups_keep_their_order(self):
        order = [(at, r.number) for at, step in enumerate(self.steps) for r in step.receipts]
        for index, (position, number) in enumerate(order):
            done = {self._identity(earlier) for _, earlier in order[:index]}
            for head in self._ahead_of(number):
                if self._identity(head) in done:
                    continue
                assert self._is_doomed(head, position), f"message {number} overtook message {head}"
                self.paths.add("follower passes a doomed head")
                for at in (at for at, later in order[index:] if later == head):
                    # Nothing can call back a commit that was sent before the head was doomed.
                    zombie = self.steps[at].late or "successor" in self.steps[at].by.upsets
                    assert zombie, f"message {head} commits after its follower {number}"
                    self.paths.add("zombie commits a doomed head")

    def _is_doomed(self, number, position):
        return any(
            receive.counts[number] >= MAX_RECEIVES - 1 or "poison" in self._endings(number, receive)
            for receive in self._receives_of(number)
            if receive.start <= position
        )

    def acknowledged_have_receipts(self, receive):
        for number, position in receive.acknowledged.items():
            assert self._receipt_says(number, position) == "duplicate", (
                f"message {number} is acknowledged with no receipt of its own"
            )

    def failures_have_causes(self, receive):
        invocation = receive.invocation
        upset = receive.mishaps
        assert not invocation.error or (upset and invocation.killed), invocation.error
        assert len(invocation.requests) <= MAX_REQUESTS, "an invocation goes round in circles"
        waiting = set()
        for number, result in zip(receive.counts, invocation.results, strict=False):
            if number in receive.acknowledged or result.error_type == "GivenUp":
                continue
            endings = self._endings(number, receive)
            if self.world.scenario.fifo:  # a stored verdict binds later receives
                earlier = (r for r in self._receives_of(number) if r.start <= receive.end)
                endings |= {"poison"} & {e for r in earlier for e in self._endings(number, r)}
            held = waiting & set(self._ahead_of(number)) and receive.counts[number] < MAX_RECEIVES
            claimed = "in progress" in (result.reason or "") and self._mishaps()
            waiting.add(number)
            problem = f"message {number} ends as {result}, but alone it gives {endings}"
            assert result.outcome != "poison" or "poison" in endings, problem
            assert endings & {"poison", "failed"} or upset or held or claimed, problem

    def nothing_is_lost_and_no_dead_letter_is_healthy(self):
        for number in range(len(self.messages)):
            receives = self._receives_of(number)
            if number not in self.world.dead:
                assert any(number in r.acknowledged for r in receives), f"message {number} is lost"
            elif not self._is_guilty(number):
                # A follower spends its receives waiting, and may have only the last for itself.
                heads = [n for n in self._ahead_of(number) if self.messages[n].code != KILLER]
                assert any(map(self._is_guilty, heads)) and (any(r.mishaps for r in receives)), (
                    f"message {number} is a healthy dead letter"
                )
                self.paths.add("follower loses its last receive to a fault")

    def published_if_and_only_if_committed(self):
        stored = [body for step in self.steps for r in step.receipts for body in r.published]
        assert Counter(self.world.published) == Counter(stored)

    def calls_are_made_once(self):
        calls = [call for receive in self.world.receives for call in receive.calls]
        named = Counter((key, name) for key, name, _ in calls)
        assert len(named) == len(set(calls)) == len({token for *_, token in calls}), (
            f"calls and their idempotency keys do not pair up: {calls}"
        )
        faults = self._mishaps()
        assert len(calls) - len(named) <= len(faults), f"a call is repeated: {calls}"

    def calls_are_due(self, receive):
        """A call cannot be undone, so with no rival only a message that would reach it makes it."""
        if all(step.by is receive for step in self.steps[receive.start : receive.end]):
            for key, name, _ in receive.calls:
                runs = (
                    model.run(self.messages[number], self.steps[position - 1].state)
                    for number in receive.counts
                    for position in range(receive.start, receive.end + 1)
                    if self.messages[number].key == key and not self._receipt_says(number, position)
                )
                assert any(name in run.calls for run in runs), f"{name} of {key} was not due"

    def _identity(self, number):
        return self.messages[number].key, self.messages[number].code

    def _ahead_of(self, number):
        group = self.messages[number].group
        return [n for n in range(number) if group and self.messages[n].group == group]

    def _receives_of(self, number):
        return [receive for receive in self.world.receives if number in receive.counts]

    def _mishaps(self):
        return [kind for receive in self.world.receives for kind in receive.mishaps]

    def _receipt_says(self, number, position):
        """Just before that step: "duplicate", "poison" for a reused key, or None."""
        owner, stored_at = self.committed.get(self.messages[number].key, (None, position))
        if stored_at >= position:
            return None
        return "duplicate" if self._identity(owner) == self._identity(number) else "poison"

    def _endings(self, number, receive):
        """How the message ends alone, on each state that stood during the invocation."""
        return {
            self._receipt_says(number, position)
            or model.run(self.messages[number], self.steps[position - 1].state).ending
            for position in range(receive.start, receive.end + 1)
        }

    def _is_guilty(self, number):
        return any(
            self._endings(number, r) & {"poison", "failed"} for r in self._receives_of(number)
        )
