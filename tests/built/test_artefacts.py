"""The built functions and layer, in processes that Lambda's own runtime drives."""

import json
import os
import signal
import socket
import threading
from importlib.util import cache_from_source, find_spec
from pathlib import Path

from demo.payments import PaymentServer

OPEN = [{"type": "open", "account_id": name, "cents": 100} for name in "ab"]
TRANSFER = {"type": "transfer", "transfer_id": "t1", "source": "a", "target": "b", "cents": 30}
STOCK = {"type": "stocked", "delivery_id": "d1", "sku": "tea", "quantity": 5}
ORDER = {"type": "placed", "order_id": "o1", "quantities": {"tea": 2}, "cents": 900}
PAYMENT = {"type": "paid", "order_id": "o1", "payment_id": "p1", "card_token": "tok"}
TRACE = "Root=1-6b36ec80-0123456789abcdef01234567;Parent=0123456789abcdef;Sampled=1"
TIMEOUT = "4"  # less than the five seconds that the orders function waits for a payment


def balances(stack, table):
    return {item["account_id"]: item["balance"] for item in stack.items(table)}


def test_the_layer_has_bytecode_for_everything_and_no_tools(layer):
    for source in layer.rglob("*.py"):
        compiled = Path(cache_from_source(source)).with_name(f"{source.stem}.cpython-313.pyc")
        assert compiled.read_bytes()[4] == 0b01, source  # hash-based and unchecked (PEP 552)
    folders = [path.name for path in (layer / "onceward").iterdir() if path.is_dir()]
    assert "_core" in folders and all(name.startswith("_") for name in folders)


def test_all_four_functions_do_their_work(built):
    with PaymentServer() as payments:
        stack = built({"PaymentApiUrl": payments.url}, PYTHONPROFILEIMPORTTIME="1")
        stack.send(*OPEN, TRANSFER, TRANSFER, "not json", to="transfers")
        stack.send(STOCK, ORDER, PAYMENT, PAYMENT, to="orders", group="o1")
        invocations = stack.drain()

    assert [each.error for each in invocations if each.error] == []
    assert {each.function for each in invocations} == set(stack.blueprint.functions)
    assert balances(stack, "accounts") == balances(stack, "statements") == {"a": 70, "b": 130}
    assert [letter.body for letter in stack.dead_letters()] == ["not json"]
    assert (stack.item("orders", "o1")["status"], len(payments.charges)) == ("paid", 1)

    imported = dict.fromkeys(stack.blueprint.functions, "")
    for each in invocations:
        imported[each.function] += each.output
    assert "pydantic" in imported["TransfersFunction"]
    assert "pydantic" not in imported["RelayFunction"]
    assert not any("aws_xray_sdk" in output for output in imported.values())


def test_without_the_declaration_a_failure_fails_the_invocation(built):
    stack = built(ONCEWARD_PARTIAL_RESPONSES="")
    stack.pause("relay")
    *opened, bad = stack.send(*OPEN, "not json", to="transfers")
    invocation = stack.deliver("transfers")
    assert "ONCEWARD_PARTIAL_RESPONSES=true" in invocation.error
    assert (invocation.deleted, invocation.metrics["Poison"]) == (opened, 1)
    stack.drain()
    assert [letter.id for letter in stack.dead_letters()] == [bad]


def test_a_timeout_after_the_commit_repeats_nothing(built):
    stack = built(AWS_LAMBDA_FUNCTION_TIMEOUT=TIMEOUT)
    stack.pause("relay")
    stack.send(*OPEN, to="transfers")
    stack.drain()
    runtime = stack.emulators["TransfersFunction"].runtime_pid

    def commit_then_freeze(request, send):
        response = send()
        os.kill(runtime, signal.SIGSTOP)  # so that only SIGKILL can end it
        return response

    stack.inject(commit_then_freeze, "TransactWriteItems", outside=True)
    stack.send(TRANSFER, to="transfers")
    killed = stack.deliver("transfers")
    assert "timed out" in killed.error
    assert (killed.deleted, balances(stack, "accounts")) == ([], {"a": 70, "b": 130})

    again = stack.drain()[-1]
    assert not Path(f"/proc/{runtime}").exists()
    assert (again.metrics["Duplicate"], again.metrics["Committed"]) == (1, 0)
    assert balances(stack, "accounts") == {"a": 70, "b": 130}
    assert stack.waiting("transfers") == stack.dead_letters() == []


def test_a_hanging_handler_is_reported_before_the_timeout(built):
    answer = threading.Event()
    with PaymentServer() as payments:
        payments.before_reply = lambda: answer.wait(60)
        stack = built({"PaymentApiUrl": payments.url}, AWS_LAMBDA_FUNCTION_TIMEOUT=TIMEOUT)
        stack.send(STOCK, ORDER, to="orders", group="o1")
        stack.drain()

        [hanging] = stack.send(PAYMENT, to="orders", group="o1")
        stack.send(STOCK | {"delivery_id": "d2"}, to="orders", group="tea")
        invocation = stack.deliver("orders")
        answer.set()
        assert invocation.response == {"batchItemFailures": [{"itemIdentifier": hanging}]}
        assert stack.item("stock", "tea")["available"] == 8

        # The call's claim lasts until the real timeout, and the stack would skip the backoff.
        threading.Event().wait(int(TIMEOUT))
        stack.drain()
    assert (stack.item("orders", "o1")["status"], len(payments.charges)) == ("paid", 1)


def test_tracing_sends_requests_to_x_ray_without_their_content(built, layer, tmp_path):
    # The layer has no X-Ray SDK. Those who want it add it, as this does.
    for package in ("aws_xray_sdk", "wrapt"):
        (tmp_path / package).symlink_to(find_spec(package).submodule_search_locations[0])
    # The emulator gives an invocation no trace id, where Lambda would.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, awslambdaric.bootstrap as ric\n"
        f"ric.update_xray_env_variable = lambda _: os.environ.update(_X_AMZN_TRACE_ID={TRACE!r})"
    )
    with socket.socket(type=socket.SOCK_DGRAM) as daemon:
        daemon.bind(("127.0.0.1", 0))
        daemon.settimeout(10)
        address = "{}:{}".format(*daemon.getsockname())
        stack = built(
            {"Tracing": "true"}, AWS_XRAY_DAEMON_ADDRESS=address, PYTHONPATH=f"{layer}:{tmp_path}"
        )
        stack.send({"type": "open", "account_id": "secret-account"}, to="transfers")
        assert stack.deliver("transfers").metrics["Committed"] == 1
        operation = None
        while operation != "TransactWriteItems":
            packet = daemon.recv(65536)
            assert b"secret-account" not in packet
            operation = json.loads(packet.partition(b"\n")[2]).get("aws", {}).get("operation")
