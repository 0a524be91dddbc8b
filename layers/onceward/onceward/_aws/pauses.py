"""How many seconds to pause before repeating a request. `chance` is random, from 0 to 1."""


def retry_pause(tries: int, chance: float) -> float:
    """Before asking a throttled or failing service again."""
    return min(0.025 * (1 << min(tries, 6)), 1.0) * (0.5 + chance / 2)


def conflict_pause(tries: int, chance: float) -> float:
    """A cancelled transaction has already waited about as long as its rival takes."""
    return min(0.005 * tries * tries, 0.05) * chance
