"""Two ways in which a scenario can bring about, with a few messages, what otherwise takes many."""

from onceward._core import loop
from onceward._stores.dynamodb.api import packing
from onceward._stores.dynamodb.batching import read_ahead
from onceward._stores.dynamodb.batching.habits import READS, Habits


def replacements(scenario, items, chance):
    """Arguments for `patch.object`. There are none unless the scenario asks for them."""
    return _cramped(scenario) * scenario.cramped + _hasty(items, chance) * scenario.hasty


def _cramped(scenario):
    """Just enough for one message: its items, their partitions' counters and a receipt."""
    return [(packing, "MAX_ACTIONS", 7 if scenario.queried else 4), (loop, "WINDOW", 6)]


def _hasty(items, chance):
    """Guesses may only affect speed, so the worst ones must do no harm."""
    fresh = Habits.__init__

    def sure_of_itself(habits):
        fresh(habits)
        habits.uses = READS

    def guess(*_):
        return {item: READS for item in items.values() if chance.random() < 0.3}

    return [
        (Habits, "__init__", sure_of_itself),
        (Habits, "learn", lambda *_: None),
        (Habits, "guess", guess),
        (read_ahead, "FIRST_KEYS", 1),
        (read_ahead, "MORE_KEYS", 0),
    ]
