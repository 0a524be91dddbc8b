"""What the three audits share: questions about a finished run, answered by the model."""

from itertools import combinations

from tests.simulation import model
from tests.simulation.scenarios import DEPLOY_SECONDS, TIMEOUT


def subsets(members):
    members = sorted(members)
    return [set(some) for size in range(len(members) + 1) for some in combinations(members, size)]


class Audit:
    def __init__(self, world):
        self.world, self.scenario = world, world.scenario
        self.steps, self.messages = world.steps, world.scenario.messages
        self.paths = set()  # what the run reached
        self.committed = {}  # for each key, its message's number and its step's position
        for position, step in enumerate(self.steps):
            for receipt in step.receipts:
                key = self.messages[receipt.number].key
                self.committed.setdefault(key, (receipt.number, position))
        self.stored_runs = {}  # for each key, the model's runs that match its commit
        self._runs = {}

    def identity(self, number):
        return self.messages[number].key, self.messages[number].code

    def ahead_of(self, number):
        group = self.messages[number].group
        return [n for n in range(number) if group and self.messages[n].group == group]

    def receives_of(self, number):
        return [receive for receive in self.world.receives if number in receive.counts]

    def calls_of(self, number):
        return [call for call in self.world.calls if call.key == self.messages[number].key]

    def troubles(self):
        return [kind for receive in self.world.receives for kind in receive.troubles]

    def is_alone(self, receive):
        """Whether nobody else wrote while this invocation was under way."""
        return all(s.by is receive and not s.late for s in self.steps[receive.start : receive.end])

    def receipt_says(self, number, position):
        """Just before that step: "duplicate", "poison" for a reused key, or None."""
        owner, stored_at = self.committed.get(self.messages[number].key, (None, position))
        if stored_at >= position:
            return None
        return "duplicate" if self.identity(owner) == self.identity(number) else "poison"

    def refusals(self, number, receive):
        """Each set of this message's calls that may have gone unanswered in one run."""
        calls = (call for call in self.calls_of(number) if call.by is receive)
        return subsets({call.name for call in calls if call.ending in ("refused", "timed out")})

    def runs(self, number, receive):
        """The message alone, on each state that stood during the invocation before its receipt."""
        if (number, receive) not in self._runs:
            positions = range(receive.start, receive.end + 1)
            states = [
                self.steps[p - 1].state for p in positions if not self.receipt_says(number, p)
            ]
            self._runs[number, receive] = [
                model.run(self.messages[number], state, self.scenario.versioned, refused=refused)
                for state in states
                for refused in self.refusals(number, receive)
            ]
        return self._runs[number, receive]

    def endings(self, number, receive):
        """How the message may rightly end in this invocation, if nothing goes wrong."""
        runs = self.runs(number, receive)
        endings = {run.ending for run in runs} | {self.receipt_says(number, receive.end)} - {None}
        if number in receive.rejected:
            early = self.scenario.fifo and self.deploy_may_come(number, receive)
            endings.add("rejected" if early else "poison")
        # An undo needs the call's result, which only a fault can have kept from being stored.
        if self.contradicted_calls(number, receive) and (self.troubles() or not self.scenario.undo):
            endings.add("failed")
        # The first death names no suspect, and on a FIFO queue two more make it poison.
        if self.scenario.fifo and self.deaths_in_its_calls(number, receive) >= 3:
            endings.add("poison")
        return endings

    def deaths_in_its_calls(self, number, receive):
        earlier = {call.by for call in self.calls_of(number) if call.by.time < receive.time}
        return sum("killed in call" in each.upsets for each in earlier)

    def deploy_may_come(self, number, receive):
        return receive.time + TIMEOUT < self.receives_of(number)[0].time + DEPLOY_SECONDS

    def contradicted_calls(self, number, receive):
        """The calls that may have been made, and that a run in this invocation would not make."""
        return [
            call
            for call in self.calls_of(number)
            # After a fault, nobody can tell a claim that was never used from a call that was made.
            if (call.stands or call.by.troubles) and call.by.start <= receive.end
            if any((call.name, call.argument) not in r.calls for r in self.runs(number, receive))
        ]

    def is_guilty(self, number):
        """Whether it would ever have failed with nothing going wrong around it."""
        return any(self.endings(number, r) & {"poison", "failed"} for r in self.receives_of(number))
