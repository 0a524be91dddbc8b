import itertools
import json
import os
import threading
import time
from types import SimpleNamespace

import pytest

from onceward import Consumer, Discard, Poison, Table
from onceward._core.stored.failure_records import FailureRecord
from onceward.cli.dlq import reader
from onceward.cli.dlq.letters import verdict_of
from onceward.local import Response
from onceward.local.faults import Killed, error

TOTALS = Table("totals", key="name")


@pytest.fixture
def shop(onceward):
    """Opens a stack whose consumer refuses messages that have a `fault`, until it is mended."""

    def open_shop(key="id", **settings):
        consumer = Consumer("shop")

        @consumer.handler(key=key)
        def count(message: dict, tx):
            if message.get("junk"):
                raise Discard("junk")
            if "fault" in message and not stack.mended:
                raise Poison(message["fault"])
            tx.add(TOTALS["all"], "n", 1, create=True)

        stack = onceward(consumer, TOTALS, **{"max_receives": 2} | settings)
        stack.mended = False
        return stack

    return open_shop


def bury(stack, *bodies, **settings):
    """Straight into the dead-letter queue, with no failure record."""
    return stack.send(*bodies, to="DeadLetters", **settings)


def visible(stack):
    facts = stack.client("sqs").get_queue_attributes(
        QueueUrl=stack.physical_id("DeadLetters"), AttributeNames=["All"]
    )
    return int(facts["Attributes"]["ApproximateNumberOfMessages"])


def test_list_groups_by_reason_and_leaves_the_queue_as_it_was(shop, cli):
    stack = shop()
    stack.send(*({"id": n, "fault": "no stock" if n % 3 else "no price"} for n in range(33)))
    stack.drain(dead_letters=33)
    listing = cli("dlq list --json").json
    counts = {group["reason"]: group["count"] for group in listing["reasons"]}
    assert counts == {"Poison: no stock": 22, "Poison: no price": 11}
    assert (listing["unread"], visible(stack)) == (0, 33)
    assert "22 messages; effects committed: 22 no" in cli("dlq list shop").out


def test_only_its_own_payload_s_receipt_counts_as_its_effects(shop, cli):
    stack = shop()
    stack.send({"id": "reused"}, {"id": "junked", "junk": True})
    stack.drain()
    twice = {"id": "twice", "fault": "down"}
    ids = stack.send(twice, {"id": "reused", "more": 1}, {"id": "junked"}, {"id": 1, "fault": "x"})
    ids += stack.send("not JSON")
    stack.drain(dead_letters=5)
    ids += bury(stack, {"id": "reused"})
    stack.mended = True
    stack.send(twice)
    stack.drain(dead_letters=6)
    answers = {one["id"]: one["committed"] for one in cli("dlq list --json").json["dead_letters"]}
    assert [answers[one] for one in ids] == ["yes", "no", "no", "no", "no", "unknown"]


@pytest.mark.parametrize(
    ("first", "second", "answer"),
    [
        ({}, {}, "yes"),
        ({}, None, "partly"),
        ({"discarded": True}, None, "no"),
        ({"validation": ""}, None, "unknown"),
        ({"status": "INPROGRESS"}, {}, "unknown"),
    ],
)
def test_a_message_with_two_records(first, second, answer):
    record = FailureRecord("m", "shop", "failed", 1, 0, receipts={"shop#a": "f", "shop#b": "f"})
    receipts = {
        key: {"id": key, "status": "COMPLETED", "validation": "f"} | changes
        for key, changes in {"shop#a": first, "shop#b": second}.items()
        if changes is not None
    }
    assert verdict_of(record, receipts).committed == answer


def test_show_prints_content_as_harmless_text(shop, cli):
    stack = shop()
    [letter] = stack.send('{"id": 1, "fault": "[red]x", "note": "\x9b2J"}', attributes={"a": "b"})
    stack.drain(dead_letters=1)
    shown = cli("dlq show shop", letter).out
    for part in ("Poison: [red]x", "a = b", '"\\x9b2J"', "no: its key has no receipt"):
        assert part in shown
    assert (cli("dlq show nothing").code, visible(stack)) == (1, 1)


def test_list_says_when_fifo_hides_some(shop, cli):
    bury(shop(fifo=True), *map(str, range(14)), group="g")
    ran = cli("dlq list")
    assert "10 dead letters read" in ran.out
    assert "About 4 messages" in ran.err and "FIFO hides" in ran.err


def test_messages_stay_hidden_through_a_pass_that_outlasts_the_hold(shop, cli, monkeypatch):
    stack = shop()
    bury(stack, "a")
    monkeypatch.setattr(reader, "HOLD_SECONDS", 1)
    renewed, in_time = threading.Event(), []

    def renew(request, send):
        reply = send()
        renewed.set()
        return reply

    def wait_for_a_renewal(request, send):
        in_time.append(renewed.wait(30))
        return send()

    stack.inject(renew, "ChangeMessageVisibilityBatch", outside=True)
    reading = {"when": lambda request: b"onceward:failure" in request.body, "outside": True}
    stack.inject(wait_for_a_renewal, "BatchGetItem", **reading)
    assert (len(cli("dlq list --json").json["dead_letters"]), visible(stack)) == (1, 1)
    assert in_time == [True]


def test_redrive_by_reason_by_id_and_all(shop, cli):
    stack = shop()
    ids = stack.send(*({"id": n, "fault": fault} for n, fault in enumerate(["aa", "bb", "cc"])))
    stack.drain(dead_letters=3)
    stack.mended = True
    assert sorted(cli("dlq redrive --dry-run --json").json["redriven"]) == sorted(ids)
    assert (stack.waiting(), visible(stack)) == ([], 3)
    assert cli("dlq redrive --json --reason BB").json["redriven"] == [ids[1]]
    assert cli("dlq redrive --json --id", ids[2]).json["redriven"] == [ids[2]]
    assert cli("dlq redrive --id nothing").code == 1
    assert cli("dlq redrive --reason", "").code == 2
    assert cli("dlq redrive shop").out == "Redrove 1 message.\n"
    stack.drain()
    assert stack.item(TOTALS, "all")["n"] == 3


def test_a_fifo_message_redriven_a_minute_after_it_was_sent_is_delivered_whole(shop, cli):
    stack = shop(fifo=True)
    sqs, url = stack.client("sqs"), stack.physical_id("Queue")
    attributes = {
        "blob": {"DataType": "Binary.gz", "BinaryValue": b"\0\xff"},
        "n": {"DataType": "Number", "StringValue": "1.5"},
    }
    sqs.send_message(
        QueueUrl=url,
        MessageBody='{"id": 1, "fault": "x"}',
        MessageAttributes=attributes,
        MessageGroupId="g",
        MessageDeduplicationId="once",
    )
    for _ in range(2):  # the second redrive must not be taken for a repeat of the first
        stack.drain(dead_letters=1)
        assert cli("dlq redrive").code == 0
    assert stack.clock.skipped < 60
    [message] = sqs.receive_message(
        QueueUrl=url, MessageAttributeNames=["All"], MessageSystemAttributeNames=["All"]
    )["Messages"]
    assert message["MessageAttributes"] == attributes
    assert message["Attributes"]["MessageGroupId"] == "g"


def test_redrive_does_not_move_a_fifo_message_ahead_of_one_that_stays(shop, cli):
    stack = shop(fifo=True)
    _, second = bury(stack, "first", "second", group="g")
    ran = cli("dlq redrive --id", second)
    assert (ran.code, stack.waiting(), "behind an earlier" in ran.err) == (1, [], True)


def test_a_refused_message_stays_with_its_followers(shop, cli):
    stack = shop(fifo=True)
    bury(stack, "a1", "a2", "a3", group="a")
    bury(stack, "b1", group="b")
    stack.inject(
        lambda request, send: error(request, "InvalidParameterValue"),
        "SendMessageBatch",
        when=lambda request: b'"a2"' in request.body,
        times=None,
        outside=True,
    )
    assert cli("dlq redrive --rate 1000").code == 1
    assert (stack.waiting(), stack.waiting("DeadLetters")) == (["a1", "b1"], ["a2", "a3"])


def test_redrive_ends_although_its_copies_fail_again_at_once(shop, cli):
    stack = shop(max_receives=1)
    bury(stack, "bad")

    def fail_again(request, send):
        reply = send()
        for _ in range(2):
            stack.client("sqs").receive_message(QueueUrl=stack.physical_id("Queue"))
            stack.clock.advance(200)
        return reply

    stack.inject(fail_again, "DeleteMessageBatch", times=None, outside=True)
    assert (len(cli("dlq redrive --json").json["redriven"]), visible(stack)) == (1, 1)


def test_redrive_keeps_to_its_rate(shop, cli, monkeypatch):
    stack = shop()
    bury(stack, *"abcde")
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr("onceward.cli.dlq.redrive.time", clock)
    assert cli("dlq redrive --rate 0.5").code == 0
    assert (clock.now, len(stack.waiting())) == (8, 5)


def test_redrive_leaves_a_committed_message_whose_key_it_would_change(shop, cli):
    stack = shop(key="message_id()", max_receives=1)
    stack.inject("server error after", "TransactWriteItems", times=None)
    stack.inject("server error", "BatchGetItem", times=None, when=lambda _: stack.items(TOTALS))
    stack.inject("server error", "GetItem", times=None, when=lambda _: stack.items(TOTALS))
    stack.send({"id": 1})
    stack.drain(dead_letters=1)
    ran = cli("dlq redrive")
    assert (ran.code, stack.waiting(), "would repeat" in ran.err) == (1, [], True)


def kill_at(stack, nth, after):
    """From the nth request that touches a message on, none reaches AWS, as after SIGKILL."""
    seen = itertools.count(1)

    def hook(request, send):
        number = next(seen)
        if number < nth:
            return send()
        if number == nth and after:
            send()
        raise Killed

    return stack.inject(hook, times=None, outside=True, when=lambda one: "Message" in one.operation)


def killed_everywhere(stack, cli, command, bodies, **settings):
    """Yields after each run that was killed at another request and then run again."""
    for nth, after in ((nth, after) for nth in itertools.count(1) for after in (False, True)):
        stack.reset()
        bury(stack, *bodies, **settings)
        kill = kill_at(stack, nth, after)
        try:
            cli(command)
        except Killed:
            kill.cancel()
        else:
            assert nth > 3
            return
        stack.clock.advance(reader.HOLD_SECONDS + 1)
        assert (cli(command).code, stack.waiting("DeadLetters")) == (0, [])
        yield


@pytest.mark.slow
def test_a_redrive_killed_at_any_request_loses_nothing(shop, cli):
    stack = shop()
    for _ in killed_everywhere(stack, cli, "dlq redrive", "abc"):
        assert set(stack.waiting()) == set("abc")


@pytest.mark.slow
def test_a_killed_fifo_redrive_also_keeps_order_and_repeats_nothing(shop, cli):
    stack = shop(fifo=True)
    for _ in killed_everywhere(stack, cli, "dlq redrive", "ab", group="g"):
        assert stack.waiting() == ["a", "b"]


def test_a_discard_killed_at_any_request_loses_nothing(shop, cli, tmp_path):
    for _ in killed_everywhere(shop(), cli, "dlq discard --all --yes --save s.jsonl", "ab"):
        saved = (tmp_path / "s.jsonl").read_text().splitlines()
        assert {json.loads(line)["body"] for line in saved} == {"a", "b"}
        (tmp_path / "s.jsonl").unlink()


@pytest.mark.parametrize("answer", ["", "\n", "no\n"])
def test_discard_needs_a_yes(shop, cli, tmp_path, answer):
    stack = shop()
    bury(stack, "a")
    ran = cli("dlq discard --all", stdin=answer)
    assert (ran.code, visible(stack), list(tmp_path.iterdir())) == (1, 1, [])


def test_discard_covers_what_fifo_hid_but_not_what_came_after_the_question(shop, cli, tmp_path):
    stack = shop(fifo=True)
    bury(stack, *map(str, range(14)), group="g")
    answer = SimpleNamespace(readline=lambda: bury(stack, "late", group="g") and "Y\n")
    ran = cli("dlq discard --all", stdin=answer)
    assert ("Save 14 messages" in ran.err, stack.waiting("DeadLetters")) == (True, ["late"])
    [saved] = tmp_path.iterdir()
    bodies = [json.loads(line)["body"] for line in saved.read_text().splitlines()]
    assert (bodies, saved.stat().st_mode & 0o777) == (list(map(str, range(14))), 0o600)


def test_discard_deletes_nothing_that_is_not_on_disk(shop, cli, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    stack = shop()
    bury(stack, "a")
    monkeypatch.setattr(os, "fsync", full)
    ran = cli("dlq discard --all --yes")
    assert (ran.code, visible(stack), "No space left" in ran.err) == (2, 1, True)


def test_a_shared_dead_letter_queue_returns_each_message_to_its_own_queue(onceward, cli, tmp_path):
    dead = {"deadLetterTargetArn": {"Fn::GetAtt": ["Dead", "Arn"]}, "maxReceiveCount": 1}
    resources = {
        "Dead": {"Type": "AWS::SQS::Queue"},
        "Receipts": {"Type": "AWS::Serverless::SimpleTable"},
    }
    for name in ("Red", "Blue"):
        source = {"Queue": {"Fn::GetAtt": [f"{name}Queue", "Arn"]}}
        resources[f"{name}Queue"] = {
            "Type": "AWS::SQS::Queue",
            "Properties": {"RedrivePolicy": dead},
        }
        resources[f"{name}Function"] = {
            "Type": "AWS::Serverless::Function",
            "Properties": {
                "CodeUri": ".",
                "Handler": "app.consumer",
                "Runtime": "python3.13",
                "Environment": {"Variables": {"IDEMPOTENCY_TABLE": {"Ref": "Receipts"}}},
                "Events": {"Messages": {"Type": "SQS", "Properties": source}},
            },
        }
    template = tmp_path / "template.json"
    transform = "AWS::Serverless-2016-10-31"
    template.write_text(json.dumps({"Transform": transform, "Resources": resources}))
    stack = onceward(template)
    for name in ("red", "blue"):
        [letter] = stack.send(name, to="Dead")
        record = FailureRecord(letter, name, "failed", 1, int(time.time()))
        stack.seed("Receipts", record.to_item())
    stack.send("stray", to="Dead")

    cli("dlq redrive blue")
    assert (stack.waiting("RedQueue"), stack.waiting("BlueQueue")) == ([], ["blue"])
    ran = cli("dlq redrive")
    assert (ran.code, stack.waiting("RedQueue"), stack.waiting("Dead")) == (1, ["red"], ["stray"])


def test_a_later_s3_record_keyed_on_the_sqs_id_is_not_redriven(shop, cli):
    stack = shop(key="message_id()")
    stack.send({"Records": [{"eventSource": "aws:s3", "fault": "x"}, {"eventSource": "aws:s3"}]})
    stack.drain(dead_letters=1)
    assert cli("dlq redrive").code == 1
    stack.drain(dead_letters=1)
    assert stack.item(TOTALS, "all")["n"] == 1


def test_a_consumers_letters_do_not_include_another_queues(shop, cli):
    def from_elsewhere(request, send):
        reply = json.loads(send().body)
        for message in reply.get("Messages", ()):
            message["Attributes"]["DeadLetterQueueSourceArn"] = "arn:aws:sqs:us-east-1:1:theirs"
        return Response.of(reply)

    stack = shop()
    bury(stack, {"id": "theirs"})
    stack.inject(from_elsewhere, "ReceiveMessage", outside=True, times=None)
    cli("dlq discard shop --all --yes")
    assert len(stack.dead_letters()) == 1


def test_empty_polls_do_not_end_a_pass_while_letters_remain(shop, cli):
    stack = shop()
    bury(stack, "a", "b")
    stack.inject(lambda *_: Response.of({}), "ReceiveMessage", outside=True, times=8)
    assert len(cli("dlq list --json").json["dead_letters"]) == 2


def test_progress_is_printed_when_there_is_no_terminal(shop, cli, monkeypatch):
    bury(shop(), "a", "b")
    monkeypatch.setattr("onceward.cli.common.output._PROGRESS_SECONDS", 0)
    assert "2 of about 2" in cli("dlq list").err
