import textwrap
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from functools import cache

import boto3
import pytest
from botocore.config import Config

from onceward import ConditionFailed, Consumer, Queue, Table
from onceward.local import StackError
from onceward.testing import NotExactlyOnce
from onceward.testing.states import EndState

things = Table("things", key="id")
outgoing = Queue("https://sqs.us-east-1.amazonaws.com/123456789012/outgoing")


def consuming(function, key="id", **settings):
    consumer = Consumer("test", **settings)

    @consumer.handler(key=key)
    def handle(message: dict, tx):
        function(message, tx)

    return consumer


def count(message, tx):
    tx.add(things["total"], "n", 1, create=True)


def one_message(stack):
    stack.send({"id": "a"})


def test_a_write_behind_the_transactions_back_is_caught_and_located(onceward):
    def sneak(message, tx):
        client("sqs").send_message(QueueUrl=outgoing.url, MessageBody="hello")

    client = cache(boto3.client)
    with pytest.raises(NotExactlyOnce) as failure:
        onceward(consuming(sneak), outgoing).check_exactly_once(one_message)
    headline, difference, stray, _ = str(failure.value).splitlines()
    assert "is killed after its SendMessage number 1" in headline
    assert difference == "  'hello' is published to outgoing twice, not once"
    assert f"calls SendMessage at {__file__}:{sneak.__code__.co_firstlineno + 1}" in stray


def test_such_a_write_is_named_even_if_repeating_it_does_no_harm(onceward):
    def sneak(message, tx):
        client("dynamodb").put_item(TableName="things", Item={"id": {"S": "same"}})

    client = cache(boto3.client)
    with pytest.raises(NotExactlyOnce, match=r"No fault changed.*\n.*calls PutItem"):
        onceward(consuming(sneak), things).check_exactly_once(one_message)


@pytest.mark.slow
def test_a_read_and_a_write_through_tx_call_are_not_named(onceward):
    def store(*, idempotency_key):
        boto3.client("dynamodb").put_item(TableName="things", Item={"id": {"S": idempotency_key}})

    def honest(message, tx):
        boto3.client("dynamodb").describe_table(TableName="things")
        tx.call("store", store)

    report = onceward(consuming(honest), things).check_exactly_once(one_message)
    # The call's claim, its own write, and the two records of a consumer's first start.
    assert sum(request.operation == "PutItem" for request in report.requests) == 4
    assert report.missed == []


def test_an_effect_outside_aws_is_seen_through_observe(onceward):
    mail = []

    def scenario(stack):
        mail.clear()
        one_message(stack)

    stack = onceward(consuming(lambda message, tx: mail.append("sent")))
    with pytest.raises(NotExactlyOnce, match=r"observe\(\) returns 2, not 1"):
        stack.check_exactly_once(scenario, observe=lambda _: len(mail))


@pytest.mark.slow
def test_a_key_that_a_second_copy_does_not_share_is_caught_unless_chosen(onceward):
    stack = onceward(consuming(count, key="message_id()"), things)
    with pytest.raises(NotExactlyOnce, match=r"sent twice:\n.*n is 2, not 1"):
        stack.check_exactly_once(one_message)
    assert stack.check_exactly_once(one_message, resend=False).survived


def test_receipts_that_expire_before_a_redrive_are_caught(onceward):
    consumer = consuming(count, keep_receipts=timedelta(hours=1))
    with pytest.raises(NotExactlyOnce, match=r"redriven a day later.*\n.*n is 2, not 1"):
        onceward(consumer, things).check_exactly_once(one_message)


def test_a_lost_message_is_caught(onceward):
    def swallowing(event, context):
        with suppress(Exception):
            once = Config(retries={"total_max_attempts": 1})
            boto3.client("dynamodb", config=once).put_item(
                TableName="things", Item={"id": {"S": "a"}}
            )

    with pytest.raises(NotExactlyOnce, match=r'throttled.*\n  things\["a"\] is missing'):
        onceward(swallowing, things).check_exactly_once(one_message)


@pytest.mark.slow
def test_another_legal_order_is_no_alarm_and_is_reported(onceward):
    def take_the_last_seat(message, tx):
        try:
            tx.add(things["seats"], "free", -1, floor=0)
        except ConditionFailed:
            return
        tx.put(things["winner"], {"name": message["id"]})

    def scenario(stack):
        stack.seed(things, {"id": "seats", "free": 1})
        stack.send({"id": "ann"}, {"id": "bob"})

    stack = onceward(consuming(take_the_last_seat), things, batch_size=1)
    assert "killed before" in stack.check_exactly_once(scenario).reordered[0]


def test_a_broken_fifo_order_is_no_legal_order(onceward):
    def carries_on(event, context):
        client = boto3.client("dynamodb", config=Config(retries={"total_max_attempts": 1}))
        failed = []
        for record in event["Records"]:
            try:
                item = {"id": {"S": "last"}, "body": {"S": record["body"]}}
                client.put_item(TableName="things", Item=item)
            except Exception:
                failed.append({"itemIdentifier": record["messageId"]})
        return {"batchItemFailures": failed}

    def scenario(stack):
        stack.send("first", "second")

    with pytest.raises(NotExactlyOnce, match='body is "first", not "second"'):
        onceward(carries_on, things, fifo=True).check_exactly_once(scenario, resend=False)
    assert onceward(carries_on, things).check_exactly_once(scenario, resend=False).reordered


def test_times_and_random_values_are_not_blamed_on_a_fault(onceward):
    def stamp(message, tx):
        tx.put(things[str(uuid.uuid4())], {"at": int(time.time()), "of": message["id"]})

    stack = onceward(consuming(stamp), things)
    with pytest.raises(NotExactlyOnce, match="Two runs without any fault end differently"):
        stack.check_exactly_once(one_message, ignore=["id"])
    assert stack.check_exactly_once(one_message, ignore=["id", "at"]).missed == []


def test_a_check_that_would_prove_nothing_is_refused(onceward):
    stack = onceward(consuming(count), things)
    with pytest.raises(StackError, match="ran no function"):
        stack.check_exactly_once(lambda stack: None)
    with pytest.raises(AssertionError, match="expected 0 dead letters, found 1"):
        stack.check_exactly_once(lambda stack: stack.send({"no": "key"}))
    stack.seed(things, {"id": "early"})
    with pytest.raises(StackError, match="seed and send in the scenario"):
        stack.check_exactly_once(one_message)


@pytest.mark.slow
def test_a_scenario_may_expect_a_dead_letter(onceward):
    def scenario(stack):
        stack.send({"id": "a"}, "not json")
        stack.drain(dead_letters=1)

    report = onceward(consuming(count), things, max_receives=2).check_exactly_once(scenario)
    assert any("ChangeMessageVisibilityBatch" in fault for fault in report.survived)


@pytest.mark.slow
def test_a_timer_fires_only_when_the_scenario_moves_the_clock_that_far(onceward):
    def remind(message, tx):
        tx.publish(outgoing, "reminder", after=timedelta(minutes=30))

    def scenario(stack):
        one_message(stack)
        stack.drain()
        assert not stack.published()
        stack.clock.advance(30 * 60)
        stack.drain()
        assert len(stack.published()) == 1

    # After a crash the message is invisible for 36 minutes, which `drain` skips.
    stack = onceward(consuming(remind), outgoing, timeout=360)
    assert stack.check_exactly_once(scenario, resend=False).missed == []


def test_a_scenario_that_invokes_and_never_retries_is_told_how_to(onceward):
    consumer = consuming(count)

    def api(event, context):
        return consumer.process(event, context).value

    stack = onceward(api, things)
    with pytest.raises(NotExactlyOnce, match="not tried again as a client would") as failure:
        stack.check_exactly_once(lambda stack: stack.invoke("handler", {"id": "a"}))
    advised = textwrap.dedent(str(failure.value).partition("Retry in the scenario:\n")[2])
    names = {"stack": stack, "event": {"id": "a"}}
    assert stack.check_exactly_once(lambda _: exec(advised, names)).survived


def test_a_delayed_message_that_varies_is_caught(onceward):
    def remind(message, tx):
        tx.publish(outgoing, {"token": str(uuid.uuid4())}, after=timedelta(days=30))

    with pytest.raises(NotExactlyOnce, match="is scheduled for outgoing once, not 0 times"):
        onceward(consuming(remind), outgoing).check_exactly_once(one_message)


def test_a_delayed_message_counts_once_for_each_id_whenever_it_is_due(onceward, monkeypatch):
    def remind(message, tx):
        tx.publish(outgoing, {"at": time.time()}, after=timedelta(days=30))

    stack = onceward(consuming(remind), outgoing)
    stack.send({"id": "a"}, {"id": "b"})
    stack.drain()
    waiting = stack.scheduled()
    monkeypatch.setattr(stack, "scheduled", lambda: [*waiting, waiting[0] | {"due_at": 1}])
    assert EndState.of(stack, ["at"], None, None).events == {"{} is scheduled for outgoing": 2}
    stack.clock.advance(31 * 86400)
    stack.drain()
    assert EndState.of(stack, ["at"], None, None).events == {"{} is published to outgoing": 2}
