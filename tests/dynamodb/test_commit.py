"""How DynamoDB's answers are read."""

import time
from concurrent.futures import Future

import pytest

from onceward._aws import sdk
from onceward._concurrency import jobs
from onceward._stores.dynamodb.api import commit
from onceward._stores.dynamodb.api.commit import Reply, Setback, Trouble
from onceward._stores.dynamodb.api.packing import Pack
from onceward.errors import StoreError
from onceward.local import Response, faults
from tests.support import count, ids, inject, operations, pass_time, time_left, transactions, value


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        ("ThrottlingException", "committed"),
        ("TransactionCanceledException", "committed"),  # with no reasons
        ("TransactionInProgressException", "unknown"),
        ("AccessDeniedException", "failed"),
    ],
)
def test_an_error_that_comes_six_times(consume, code, outcome):
    stack = consume(count)
    stack.inject(lambda request, _: faults.error(request, code), "TransactWriteItems", times=6)
    stack.send(*ids("a"))
    assert stack.deliver().outcomes == [outcome]


def test_a_validation_error_names_its_member_and_its_limit(consume):
    reasons = [
        {"Code": "ValidationError", "Message": "Item size has exceeded the maximum"},
        {},
        {},
        {},
    ]
    reply = {"__type": "TransactionCanceledException", "CancellationReasons": reasons}
    stack = consume(count)
    stack.inject(Response.of(reply, 400), "TransactWriteItems")
    stack.send({"id": 1, "to": "a"}, {"id": 2, "to": "b"})
    invocation = stack.deliver()
    assert invocation.outcomes == ["failed", "committed"]
    assert "Item size has exceeded" in invocation.results[0].reason
    assert len(transactions(stack)) == 2


@pytest.mark.parametrize(
    ("answers", "heard"),
    [([True], [None, Trouble.UNKNOWN]), ([False], [None]), ([True] * 3, [None] * 3)],
)
def test_at_the_deadline_only_the_pack_under_way_is_unknown(monkeypatch, answers, heard):
    def never_ends(job):
        job.args[1].extend(map(Reply, answers))
        return Future()

    monkeypatch.setattr(sdk, "start_and_see_off", never_ends)
    found = [answer.setbacks for _, answer in commit.Flight(["one", "two", "three"]).replies()]
    assert [setbacks[0].trouble if setbacks else None for setbacks in found] == heard


def test_a_busy_item_is_polled_with_one_message_and_not_with_full_packs(consume):
    stack = consume(count, batch_size=60)
    stack.inject("conflict", "TransactWriteItems", times=12)
    stack.send(*ids(*range(60)))
    (invocation,) = stack.drain()
    assert [len(actions) for actions in transactions(stack)] == [61] + [2] * 12 + [60]
    assert (invocation.metrics["Conflicts"], value(stack)) == (12, 60)


@pytest.mark.parametrize("fault", ["reply lost", "throttled", "killed after"])
def test_any_other_answer_ends_the_polling(consume, fault):
    stack = consume(count, batch_size=60)
    stack.inject("conflict", "TransactWriteItems", times=2)
    stack.inject(fault, "TransactWriteItems", when=lambda _: len(transactions(stack)) >= 3)
    stack.send(*ids(*range(60)))
    stack.drain()
    assert value(stack) == 60


def test_polling_that_runs_out_of_time_leaves_no_outcome_unknown(consume, quick, longest_pauses):
    def conflict(request, send):
        if len(transactions(stack)) == 3:
            pass_time(time_left() - 0.001)  # less than the pause
        return faults.FAULTS["conflict"](request, send)

    stack = consume(count, batch_size=30)
    stack.inject(conflict, "TransactWriteItems", times=None)
    stack.send(*ids(*range(30)))
    assert set(stack.deliver().outcomes) <= {"failed", "deferred"}


def test_an_idempotency_table_with_the_wrong_key_makes_nothing_poison(consume):
    def refuse(request, send):
        return faults.error(request, "ValidationException")

    stack = consume(count)
    for operation in ("TransactWriteItems", "BatchGetItem"):
        inject(stack, refuse, operation, times=None)
    stack.send(*ids("a"))
    assert stack.deliver().outcomes == ["failed"]


def test_a_read_ahead_that_fails_is_not_tried_in_every_wave(consume, quick):
    stack = consume(count)
    for _ in range(2):  # a duplicate turns reading ahead on
        stack.send(*ids("x"))
        stack.drain()
    stack.inject("throttled", "BatchGetItem", times=None)
    stack.inject("conflict", "TransactWriteItems", times=12)
    stack.send(*ids("a"))
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed"]
    assert 0 < operations(invocation).count("BatchGetItem") <= 8  # the tries of one request


def test_unrelated_plans_that_conflict_are_sent_once_more_as_they_were(consume, quick):
    stack = consume(count)
    stack.send({"id": "a", "to": "a"}, {"id": "b", "to": "b"})
    stack.inject("conflict", "TransactWriteItems", times=2)
    assert stack.deliver().outcomes == ["committed"] * 2
    first, second, *later = transactions(stack)
    assert first == second
    assert [len(each) for each in (first, *later)] == [4, 2, 2]


BUSY = Reply(setbacks=[Setback(Trouble.CONFLICT, StoreError())])


@pytest.mark.parametrize(
    ("actions", "answers", "sent"),
    [
        ([25, 9], [BUSY], 9),
        ([26, 9], [BUSY], 1),
        ([2], [BUSY], 1),
        ([2, 2], [Reply(committed=True), BUSY], 2),
        ([2, 9], [Reply(found={"item": None}, setbacks=BUSY.setbacks)], 1),
    ],
)
def test_only_a_small_first_pack_polls_and_only_on_conflicts(monkeypatch, actions, answers, sent):
    packs, waits = [], []

    def send(pack):
        packs.append(pack)
        return answers[min(len(packs), len(answers)) - 1]

    monkeypatch.setattr(commit, "_send", send)
    monkeypatch.setattr(Pack, "request", lambda _: [])
    monkeypatch.setattr(jobs, "pause", waits.append)
    list(commit.commit([[Pack(changes=dict.fromkeys(range(n))) for n in actions]]))
    assert (len(packs), len(waits)) == (sent, sent - len(answers))


def test_packs_leave_in_order_even_if_the_first_is_slow_to_leave(consume):
    sizes, slow = [], [0.05]

    def commit(request, send):
        if slow:
            time.sleep(slow.pop())
        sizes.append(len(request.params["TransactItems"]))
        return send()

    stack = consume(count, batch_size=30)
    stack.inject(commit, "TransactWriteItems", times=None)
    stack.send(*({"id": n, "to": str(n)} for n in range(30)))
    assert stack.deliver().outcomes == ["committed"] * 30
    assert sizes == sorted(sizes, reverse=True) and sizes[0] > sizes[-1]
