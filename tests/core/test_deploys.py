"""A changed consumer either finds its old receipts or runs nothing."""

from pathlib import Path

import pytest

from onceward import Consumer
from onceward.local import Response
from onceward.testing import load
from tests.scenarios import test_deploy_guard as scenarios
from tests.scenarios.test_deploy_guard import CREDIT, REFUND, A, B, api, version
from tests.support import delays, value

stack = scenarios.stack


def test_a_renamed_type_is_refused_and_keeps_its_receipts_once_declared(stack):
    stack.run(version(A))
    assert "original_type='credit'" in stack.run(version(B))
    assert "original_type='credit'" in stack.run(version(B | {"original_type": "typo"}))
    renamed = version(B | {"original_type": "credit"})
    stack.run(renamed, REFUND)
    assert stack.item("idempotency", *renamed.receipt_ids('{"id": "2", "type": "refund"}'))
    assert "key reused" in stack.run(renamed, REFUND | {"id": "1"})
    assert "original_type='credit'" in stack.run(version(B))  # the declaration must stay


def test_its_own_name_or_type_as_the_original_declares_a_new_start(stack):
    stack.run(version(A))
    assert stack.run(version(B | {"original_type": "refund"}), REFUND) == "committed"
    assert stack.run(version(B, name="d", original_name="d"), REFUND) == "committed"


def test_a_declaration_left_in_the_code_does_not_cover_the_next_change(stack):
    stack.run(version())
    stack.run(version({"key": "other", "previous_key": "id"}))
    assert "from 'other'" in stack.run(version({"key": "kind", "previous_key": "id"}))


@pytest.mark.parametrize("rest", [{}, A | {"original_type": None}], ids=["stays", "has gone"])
def test_a_new_type_is_declared_once_there_has_been_a_handler_without_one(stack, rest):
    stack.run(version(), REFUND)
    stack.run(version(rest))
    assert "original_type='refund'" in stack.run(version(rest, B), REFUND)
    assert stack.run(version(rest, B | {"original_type": None}), REFUND) == "duplicate"


def test_a_type_can_be_renamed_beside_a_handler_without_one(stack):
    stack.run(version({}, A))
    renamed = B | {"original_type": "credit"}
    assert "new_type='refund'" in stack.run(version({}, renamed), CREDIT | B)
    assert "key reused" in stack.run(version({}, renamed | {"new_type": "refund"}), CREDIT | B)
    assert stack.run(version({}, renamed), REFUND) == "committed"
    assert "handled as type='credit'" in stack.run(version({}, B | {"new_type": "refund"}))


@pytest.mark.parametrize("left_over", [None, "credit"])
def test_another_type_s_prefix_does_not_hide_the_untyped_handler_s_receipts(stack, left_over):
    stack.run(version({}, A), REFUND)
    both = {"type": ["credit", "refund"], "new_type": left_over}
    refusal = stack.run(version({}, both | {"original_type": "credit"}), REFUND)
    assert "type='refund' may get messages that were handled without a type" in refusal
    assert stack.run(version({}, both | {"original_type": ["credit", None]}), REFUND) == "duplicate"
    assert value(stack) == 1


def test_without_a_context_the_environment_names_the_function(stack, monkeypatch):
    for name, handler, body in ("create", A, CREDIT), ("cancel", B, REFUND):
        monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", name)
        assert version(handler).process(body) == "committed"


@pytest.mark.parametrize(
    ("function", "handler", "body", "words"),
    [
        ("create", B, REFUND, "handled as type='credit'"),
        ("other", A | {"key": "other"}, CREDIT, "changed from 'id'"),
        ("other", {}, CREDIT, "has had a handler of its own"),
    ],
)
def test_an_api_function_cannot_lose_sight_of_receipts(stack, function, handler, body, words):
    api("create", version(A), CREDIT)
    assert words in api(function, version(handler), body)
    assert value(stack) == 1


def test_serving_an_api_does_not_let_two_functions_share_a_name(stack):
    api("f", version(), CREDIT)
    stack.run(version())
    api("g", version(), CREDIT)
    assert "share_receipts=True" in stack.run(version(), queue="2", function="g")


def test_two_functions_with_one_name_go_on_while_their_types_differ(stack):
    stack.run(version(A))
    assert stack.run(version(B), REFUND, queue="2", function="g") == "committed"
    assert "another function" in stack.run(version(A, B))


def test_a_function_may_get_another_queue_but_not_another_key_with_it(stack):
    stack.run(version())
    assert "changed from 'id'" in stack.run(version({"key": "other"}), queue="2")
    assert stack.run(version(), queue="2") == "duplicate"


@pytest.mark.parametrize("order", [1, -1])
def test_another_function_may_read_the_dead_letters(stack, order):
    places = [{}, {"queue": "-dead", "function": "g", "source": True}][::order]
    assert [stack.run(version(), **place) for place in places] == ["committed", "duplicate"]
    assert stack.run(version(name="d"), queue="-more", function="h", source=True) == "committed"


def test_a_table_with_another_key_is_explained_whatever_dynamodb_calls_that(stack):
    refusal = {"__type": "ValidationException", "message": "in other words"}
    stack.inject(lambda request, send: Response.of(refusal, 400), "BatchGetItem")
    assert "its key is not 'id'" in stack.run(version())


def test_a_cold_start_reads_its_records_and_a_warm_one_not_at_all(stack):
    stack.run(version())
    consumer = version()
    stack.run(consumer, CREDIT | {"id": "3"})
    assert [each.operation for each in stack.invocations[-1].requests] == [
        "BatchGetItem",  # the consumer's and the queue's
        "BatchGetItem",  # the table's
        "TransactWriteItems",
    ]
    stack.run(consumer, CREDIT | {"id": "4"})
    assert [each.operation for each in stack.invocations[-1].requests] == ["TransactWriteItems"]


@pytest.mark.parametrize(("rival", "outcome"), [("c", "committed"), ("d", "renamed from 'd'")])
def test_the_loser_of_a_race_is_judged_by_what_the_winner_stored(stack, rival, outcome):
    record = {"id": "onceward:queue#" + stack.blueprint.find("Queue").arn, "revision": 1}

    def win(request, send):
        stack.seed("idempotency", record | {"entries": f'["{rival}"]'})
        return send()

    stack.inject(win, "PutItem")
    assert outcome in stack.run(version())


@pytest.mark.parametrize(
    ("denied", "warm"), [("BatchGetItem", False), ("BatchGetItem", True), ("PutItem", False)]
)
def test_nothing_runs_while_the_record_is_out_of_reach(stack, denied, warm):
    consumer = version()
    if warm:
        stack.run(consumer, {"id": "0"})

    refusal = {"__type": "AccessDeniedException", "message": "no"}
    outage = stack.inject(lambda request, send: Response.of(refusal, 400), denied, times=None)
    assert "AccessDeniedException" in stack.run(consumer)
    outage.cancel()
    assert min(delays(stack.invocations[-1])) >= 15
    assert (value(stack) or 0) == warm
    stack.drain()
    assert value(stack) == warm + 1


def test_the_manual_s_example_honours_the_receipts_of_the_code_before_it(onceward, tmp_path):
    page = (Path(__file__).parents[2] / "docs/changes.md").read_text()
    (tmp_path / "example.py").write_text(page.split("```python\n")[1].split("```")[0])
    app, body = load(tmp_path / "example.py"), {"id": "1", "account": "a", "cents": 5}
    live = [Consumer("credits")]
    live[0].handler(key="id")(app.credit)
    stack = onceward(lambda event, context: live[0](event, context), app.accounts)
    stack.seed(app.accounts, {"account_id": "a", "balance": 0})
    stack.send(body | {"type": "credit"})
    stack.drain()
    live[0] = app.consumer
    stack.send(body | {"type": "credit"}, body | {"type": "fee", "cents": 1})
    stack.drain()
    assert stack.item(app.accounts, "a")["balance"] == 4


def test_adding_buckets_is_declared_only_by_a_handler_that_could_have_keyed_on_a_pointer(stack):
    def text(**options):
        def handle(message: str, tx): ...

        consumer = Consumer("text", **options)
        consumer.handler(key="@")(handle)
        return consumer

    assert stack.run(version()) == "committed"
    assert stack.run(version(payload_buckets="large")) == "duplicate"
    assert stack.run(text(), queue="2") == "committed"
    assert "after payload_buckets=" in stack.run(text(payload_buckets="large"), queue="2")


def test_a_list_of_types_keeps_the_receipts_of_each(stack):
    assert stack.run(version({"type": "credit"})) == "committed"
    assert stack.run(version({"type": ["refund", "credit"]})) == "duplicate"
    moved = version({"type": ["refund", "credit"], "original_type": "refund"})
    assert "handled as type='credit'" in stack.run(moved)


def test_a_list_of_types_does_not_hide_the_untyped_handlers_receipts(stack):
    assert stack.run(version()) == "committed"
    assert "handled without a type" in stack.run(version({"type": ["credit", "refund"]}))
    assert stack.run(version({"type": ["credit", "refund"], "original_type": None})) == "duplicate"


@pytest.mark.parametrize("queue_first", [True, False])
def test_process_shares_a_name_with_a_consumer_that_decodes(stack, queue_first):
    steps = [lambda: stack.run(version(decode=str)), lambda: version().process(CREDIT)]
    outcomes = [step() for step in steps[:: 1 if queue_first else -1] * 2]
    assert outcomes == ["committed", "duplicate", "duplicate", "duplicate"]
    assert "(as sent after decode=) to" in stack.run(version())
