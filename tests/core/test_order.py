"""The rules of order within a group, apart from any store."""

from types import SimpleNamespace

import pytest

from onceward._core import order
from onceward._core.deliveries import Delivery
from onceward._core.source import Budget
from onceward._core.tasks import Task
from onceward.errors import StoreError
from onceward.outcomes import Outcome, Result


def message(group=None, **facts):
    return Delivery("m", "", {}, "queue", 0, 0, group=group, **facts)


def task(key, group=None):
    return Task(message(group), SimpleNamespace(identity=SimpleNamespace(id=key)))


def test_a_task_that_is_moved_back_takes_its_followers_and_later_copies_along():
    before, late, follower = task("a", "g"), task("b", "g"), task("c", "g")
    copy, after_copy, other = task("b", "h"), task("d", "h"), task("e")
    tasks = [before, late, follower, copy, after_copy, other]
    assert order.with_followers({late}, tasks) == {late, follower, copy, after_copy}


@pytest.mark.parametrize(("group", "expected"), [(None, True), ("g", False)])
def test_only_records_outside_a_group_can_pass_each_other(group, expected):
    one, another = message(group), message(group)
    assert order.could_pass_each_other([one, another, one]) is expected
    assert not order.could_pass_each_other([one, another])


def test_a_message_of_a_group_does_not_run_while_its_verdict_cannot_be_read():
    assert isinstance(order.why_barred(message("g", history_lost=True)), StoreError)
    assert order.why_barred(message(history_lost=True)) is None


class LastChance(Budget):
    def is_last_chance(self, message):
        return True

    def gives_up(self, message, result):
        return True


def test_only_a_message_with_a_later_one_of_its_group_has_followers():
    messages = [message(), message("g"), message("g"), message()]
    groups = order.Groups(messages, LastChance(), None)
    assert list(map(groups.is_last_with_followers, messages)) == [False, True, False, False]


@pytest.mark.parametrize("fenced", [True, False])
def test_a_head_that_no_longer_parses_is_passed_only_once_its_receipts_are_fenced(fenced):
    head, follower = message("g", history=SimpleNamespace(receipts={"id": "hash"})), message("g")
    history = SimpleNamespace(
        fence=lambda ids, given_up: {id: {} for its in ids.values() for id in its if fenced},
        bind=lambda results: [setattr(each, "verdict", True) for each in results],
    )
    groups = order.Groups([head, follower], LastChance(), history)
    assert groups.take_failures({Task(head): Result("m", Outcome.POISON)})
    assert groups.is_held(follower) is not fenced
