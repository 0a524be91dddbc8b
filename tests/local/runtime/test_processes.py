import sys

import pytest

CODE = """
    import os, signal, time
    import boto3

    def handler(event, context):
        print("starting")
        if event == "exit":
            os._exit(3)
        if event == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if event == "memory":
            held = b"x" * 200_000_000
            time.sleep(60)
        if event == "hang":
            time.sleep(60)
        if event == "write":
            client = boto3.client("dynamodb")
            for key in "ab":
                client.put_item(TableName=os.environ["TABLE"], Item={"id": {"S": key}})
        return {"pid": os.getpid(), "now": time.time()}
"""


@pytest.fixture
def stack(onceward, project):
    path = project(work=CODE)
    path.write_text(path.read_text().replace("Timeout: 1", "Timeout: 20"))
    return onceward(path, processes=True)


@pytest.mark.parametrize(
    ("event", "error"),
    [
        ("exit", "exit status 3"),
        ("segfault", "SIGSEGV"),
        pytest.param(
            "memory",
            "OutOfMemory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs /proc"),
        ),
    ],
)
def test_a_death_ends_the_child_and_not_the_test(stack, event, error):
    invocation = stack.invoke("work", event)
    assert invocation.killed
    assert error in invocation.error
    assert invocation.output.startswith("starting\n")


def test_a_hang_is_killed_at_the_timeout(onceward, project):
    stack = onceward(project(work=CODE), processes=True)
    assert "Timedout" in stack.invoke("work", "hang").error


def test_a_child_stays_warm_shares_the_clock_and_dies_of_an_injected_kill(stack):
    first = stack.invoke("work", "").response
    stack.clock.advance(3600)
    second = stack.invoke("work", "")
    assert second.response["pid"] == first["pid"]
    assert second.response["now"] > first["now"] + 3600
    assert second.output == "starting\n"

    stack.inject("killed after", "PutItem")
    killed = stack.invoke("work", "write")
    assert [request.function for request in killed.requests] == ["WorkFunction"]
    assert stack.items("things") == [{"id": "a"}]
    assert stack.invoke("work", "").response["pid"] != first["pid"]


def test_a_consumers_outcomes_and_error_texts_come_back_from_the_child(onceward, project):
    code = """
        import onceward
        handler = onceward.Consumer("work")
        class OwnError(Exception): pass
        @handler.handler(key="id")
        def handle(message: dict, tx):
            if message["id"] == "bad":
                raise OwnError("no such customer")
    """
    path = project(work=code)
    path.write_text(path.read_text().replace("Timeout: 1", "Timeout: 20"))
    stack = onceward(path, processes=True, env={"IDEMPOTENCY_TABLE": "local-Things"})
    stack.send({"id": "good"}, {"id": "bad"})
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed", "failed"]
    assert str(invocation.results[1].error) == "no such customer"
