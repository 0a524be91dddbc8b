"""How often to repeat a request, and how long to pause. `chance` is random, from 0 to 1."""

TRIES = 4  # how often a request is made before it is given up


def retry_pause(tries: int, chance: float) -> float:
    """Before asking a throttled or failing service again. It doubles each time, up to a second."""
    return min(0.025 * (1 << min(tries, 6)), 1.0) * (0.5 + chance / 2)


def conflict_pause(tries: int, chance: float) -> float:
    """Before repeating a transaction that conflicted with another.

    It is short, because the other one has usually finished by the time the cancellation arrives.
    """
    return min(0.005 * tries * tries, 0.05) * chance
