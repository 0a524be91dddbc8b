"""Invocations that fight over a row back off."""

from onceward._stores.postgres.bursts import LARGEST, Bursts


def test_losing_most_of_a_burst_leaves_one_try_and_winning_restores_the_size():
    bursts = Bursts()
    bursts.note(runs=100, conflicts=50)
    assert (bursts.size, bursts.not_before) == (LARGEST, 0)
    bursts.note(runs=100, conflicts=51)
    assert bursts.size == 1 and bursts.not_before > 0
    sizes = []
    for _ in range(5):
        bursts.note(runs=bursts.size, conflicts=0)
        sizes.append(bursts.size)
    assert sizes == [4, 16, 64, LARGEST, LARGEST]
