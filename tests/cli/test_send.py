import json

import pytest

from onceward.local.faults import error


def idle(event, context):
    raise AssertionError("nothing is delivered in these tests")


def lines(*messages):
    return "".join(json.dumps(message) + "\n" for message in messages)


def test_send_then_status(onceward, cli, tmp_path):
    stack = onceward(idle)
    bodies = [f'{{"n": {n}, "amount": 10.50}}' for n in range(25)]
    (tmp_path / "m.jsonl").write_text("\n".join(bodies))
    ran = cli("send Handler m.jsonl --attribute origin=a=b")
    assert (ran.code, ran.out) == (0, "Sent 25 messages to local-queue.\n")
    assert sorted(stack.waiting()) == sorted(bodies)

    [received] = stack.client("sqs").receive_message(
        QueueUrl=stack.physical_id("Queue"), MessageAttributeNames=["All"]
    )["Messages"]
    assert received["MessageAttributes"]["origin"]["StringValue"] == "a=b"
    stack.send("dead", to="DeadLetters")
    [row] = cli("status --json").json
    assert (row["waiting"], row["in_flight"], row["dead_letters"]) == (24, 1, 1)


def test_fifo_keeps_the_file_s_order_and_its_repeats_through_a_fault(onceward, cli):
    stack = onceward(idle, fifo=True)
    messages = [{"order": n % 2, "step": n // 4} for n in range(12)]
    stack.inject("reply lost", "SendMessageBatch", nth=2, outside=True)
    assert cli("send handler --group-key order", stdin=lines(*messages)).code == 0
    arrived = list(map(json.loads, stack.waiting()))
    for order in (0, 1):
        assert [one["step"] for one in arrived if one["order"] == order] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("command", "last_line", "problem"),
    [
        ("handler --group g", "{oops", "standard input, line 2: not valid JSON"),
        pytest.param("handler --group g", f'"{"x" * 2**20}"', "line 2: the message has", id="big"),
        ("handler --group-key order", "{}", "line 2: the message has no order"),
        ("handler --group-key order", '{"order": "a b"}', "line 2: order cannot be a group"),
        ("handler", "{}", "is a FIFO queue: give --group-key"),
        ("nobody", "{}", "no consumer is called 'nobody'; there are: handler"),
        ("handler --stack other", "{}", "Stack with id other does not exist"),
        ("handler --endpoint-url 127.0.0.1", "{}", "Invalid endpoint"),
        ("handler --profile missing", "{}", "(missing) could not be found"),
    ],
)
def test_nothing_is_sent_after_a_mistake(onceward, cli, command, last_line, problem):
    stack = onceward(idle, fifo=True)
    ran = cli(f"send {command}", stdin='{"order": 1}\n' + last_line)
    assert (ran.code, ran.out, stack.waiting()) == (2, "", [])
    [line] = ran.err.splitlines()
    assert problem in line


def test_a_refused_message_is_named_and_holds_back_its_group(onceward, cli):
    stack = onceward(idle, fifo=True)
    stack.inject(
        lambda request, send: error(request, "InvalidMessageContents"),
        "SendMessageBatch",
        when=lambda request: b"second" in request.body,
        outside=True,
    )
    ran = cli("send handler --group g", stdin=lines("first", "second", "third"))
    assert (ran.code, stack.waiting()) == (2, ['"first"'])
    assert "2 messages not confirmed as sent; the first is standard input, line 2" in ran.err


def test_the_template_s_consumers_are_found(onceward, cli):
    onceward("template.yaml").pause("OrdersFunction")
    rows = cli("status --json").json
    assert {row["consumer"]: row["mapping"] for row in rows} == {
        "orders": "Disabled",
        "statements": "Enabled",
        "transfers": "Enabled",
    }
