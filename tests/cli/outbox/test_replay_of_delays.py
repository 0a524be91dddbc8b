"""A replay sends no delayed message early, and loses none."""

from datetime import timedelta

import pytest

from onceward import Queue, Topic
from onceward.local.faults import error

TOPIC = Topic("arn:aws:sns:us-east-1:123456789012:news")
OWN = Queue("https://sqs.us-east-1.amazonaws.com/123456789012/local-queue")
HOUR = timedelta(hours=1)


@pytest.fixture
def delayed(consume):
    def handler(message: dict, tx):
        tx.publish(TOPIC, "x", after=HOUR)

    def start(**env):
        stack = consume(handler, TOPIC, env=env)
        stack.send({"id": "a"})
        return stack

    return start


def test_a_replay_leaves_parked_what_it_cannot_delay_and_sends_it_once_it_is_due(delayed, cli):
    stack = delayed(ONCEWARD_SCHEDULER_ROLE_ARN="")
    stack.drain(parked=1)
    assert "NoSchedulerRole" in cli("outbox replay").out
    assert (len(stack.parked()), sent_by_hand(stack)) == (1, 0)
    stack.clock.advance(HOUR)
    assert cli("outbox replay").code == 0
    assert (stack.parked(), sent_by_hand(stack)) == ([], 1)


def sent_by_hand(stack):
    return sum(each.operation == "PublishBatch" and not each.function for each in stack.requests)


def test_a_replay_schedules_what_scheduler_refused(delayed, cli):
    stack = delayed()
    stack.inject(
        lambda request, _: error(request, "AccessDeniedException", 403),
        when=lambda request: request.service == "scheduler",
    )
    stack.drain(parked=1)
    assert cli("outbox replay --since 1h").code == 0
    stack.drain()
    assert (stack.published(), sent_by_hand(stack)) == ([], 0)
    stack.clock.advance(HOUR)
    stack.drain()
    assert [each.body for each in stack.published(repeats=True)] == ["x"]


def test_a_replay_sends_a_message_whose_schedule_never_fired(delayed, cli):
    stack = delayed()
    stack.drain()
    client = stack.client("scheduler")
    client.delete_schedule(Name=client.list_schedules()["Schedules"][0]["Name"])
    cli("outbox replay")
    assert sent_by_hand(stack) == 0
    stack.clock.advance(2 * HOUR)
    cli("outbox replay")
    assert (sent_by_hand(stack), stack.scheduled()) == (1, [])


def test_a_replay_lets_a_loop_go_one_hop_further(consume, cli):
    def handler(message: dict, tx):
        tx.publish(OWN, {"id": message["id"] + 1})

    stack = consume(handler, env={"ONCEWARD_MAX_HOPS": "1"})
    stack.send({"id": 0})
    stack.drain(parked=1)
    assert cli("outbox replay").code == 0
    stack.drain(parked=1)
    assert stack.parked()[0]["id"].endswith("-3")
