"""`process` has no redrive and no dead letter, so it undoes its calls or has an operator told."""

import json

import pytest

from onceward import ConditionFailed, Poison, Retry
from tests.calls.provider import Provider
from tests.scenarios.stores import store
from tests.support import items


@pytest.fixture
def api(onceward, capsys):
    def start(then=None, *, undo=True, repeatable=False):
        consumer, provider = store.consumer("test"), Provider()
        if undo:
            consumer.undo("charge", call=provider.charge if repeatable else None)(provider.refund)

        @consumer.handler(key="id")
        def place(order: dict, tx):
            store.add(tx, "stock", -1, floor=0)
            tx.call("charge", provider.charge, 50)
            if then:
                raise then.pop()

        stack = onceward(consumer, items)
        store.seed(stack, {"pk": "stock", "n": 1})

        def post(error):
            """Returns how many calls the operator was told of."""
            with pytest.raises(error):
                consumer.process({"id": "a"})
            lines = map(json.loads, capsys.readouterr().out.splitlines())
            return sum(sum(line.get("UnsettledCalls", [])) for line in lines)

        return consumer, stack, provider, post

    return start


def sell_out(stack):
    store.seed(stack, {"pk": "stock", "n": 0})


@pytest.mark.parametrize("error", [Poison("no"), LookupError()])
def test_any_refusal_undoes_and_a_later_request_starts_afresh(api, error):
    consumer, _, provider, post = api([error])
    assert (post(type(error)), provider.kept) == (0, [])
    assert (consumer.process({"id": "a"}), provider.kept) == ("committed", [50])


def test_a_retry_keeps_the_call_for_the_next_request(api):
    consumer, _, provider, post = api([Retry()])
    assert (post(Retry), provider.kept) == (1, [50])
    assert (consumer.process({"id": "a"}), provider.requests) == ("committed", 1)


def test_a_refusal_undoes_what_an_earlier_request_left(api):
    _, stack, provider, post = api([Retry()])
    post(Retry)
    sell_out(stack)
    assert (post(ConditionFailed), provider.kept) == (0, [])


@pytest.mark.parametrize(("repeatable", "kept", "told"), [(True, [], 0), (False, [50], 1)])
def test_a_call_in_doubt(api, repeatable, kept, told):
    _, _, provider, post = api(repeatable=repeatable)
    provider.errors = [ConnectionResetError()]
    assert (post(ConnectionResetError), provider.kept) == (told, kept)


def test_an_undo_that_fails_does_not_hide_the_refusal(api):
    _, _, provider, post = api([Poison("no")])
    provider.refunds = None
    assert post(Poison) == 1


def test_an_unknown_outcome_undoes_nothing(api):
    _, stack, provider, post = api()
    stack.inject(store.NO_ANSWER, store.COMMIT, times=None, outside=True)
    assert (post(Retry), provider.kept) == (1, [50])
