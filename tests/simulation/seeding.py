"""The seed and the size of every random test here. `make simulate` sets them, to look further."""

import os

from hypothesis import HealthCheck, Phase, seed, settings

SEED = int(os.environ.get("SIMULATION_SEED", "1"))
SCALE = float(os.environ.get("SIMULATION_SCALE", "1"))


def seeded(examples, shrink=True):
    """Goes above `@given`. A failure names the seed and the scale that found it."""
    chosen = settings(
        max_examples=max(round(examples * SCALE), 1),
        deadline=None,
        database=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )

    def decorate(test):
        inner = test.hypothesis.inner_test

        def noted(*args, **kwargs):
            try:
                inner(*args, **kwargs)
            except Exception as error:
                error.add_note(f"Found with SIMULATION_SEED={SEED} SIMULATION_SCALE={SCALE:g}")
                raise

        test.hypothesis.inner_test = noted
        return seed(SEED)(chosen(test))

    return decorate
