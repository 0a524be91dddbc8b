"""`process` has no redrive and no dead letter, so it undoes its calls or has an operator told."""

import pytest

from onceward import ConditionFailed
from tests.scenarios import test_calls_without_a_queue as scenarios
from tests.scenarios.test_calls_without_a_queue import sell_out

api = scenarios.api


@pytest.mark.parametrize(("undo", "kept", "told"), [(True, [], 0), (False, [50], 1)])
def test_the_loser_of_a_race_for_the_last_unit(api, undo, kept, told):
    _, stack, provider, post = api(undo=undo)

    def rival(request, send):
        sell_out(stack)
        return send()

    stack.inject(rival, "TransactWriteItems", outside=True)
    assert (post(ConditionFailed), provider.kept) == (told, kept)
