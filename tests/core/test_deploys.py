"""A changed consumer either finds its old receipts or runs nothing."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import create_model

from onceward import Consumer
from onceward.errors import SetupError
from onceward.local import Response
from onceward.testing import load
from tests.support import delays, items, value

CREDIT = {"id": "1", "other": "x", "type": "credit", "kind": "credit"}
REFUND = {"id": "2", "type": "refund"}


def version(*handlers, name="c", id_type=str, **options):
    """A consumer with one handler for each dict of `handler` arguments."""
    consumer = Consumer(name, **options)
    model = create_model("Message", __config__={"extra": "allow"}, id=id_type)

    def handle(message: model, tx):
        tx.add(items["total"], "n", 1, create=True)

    for arguments in handlers or [{}]:
        consumer.handler(**{"key": "id", **arguments})(handle)
    return consumer


@pytest.fixture
def stack(onceward):
    """`stack.run(consumer, body)` deploys the consumer and gives the result of one receive."""
    live = SimpleNamespace()

    def function(event, context):
        for record in event["Records"]:
            record["eventSourceARN"] += live.queue
            if live.source:
                record["attributes"]["DeadLetterQueueSourceArn"] = arn
        context.function_name = live.function
        return live.consumer(event, context)

    def run(consumer, body=CREDIT, queue="", function="f", source=False):
        vars(live).update(consumer=consumer, queue=queue, function=function, source=source)
        stack.send(body)
        stack.deliver()
        result = stack.invocations[-1].results[0]
        return result.reason or result.outcome.value

    stack = onceward(function, items)
    arn = stack.blueprint.find("Queue").arn
    stack.run = run
    return stack


A, B = {"type": "credit"}, {"type": "refund"}
NEW_B = B | {"original_type": "refund"}
# The code before, the code after, what the refusal says, and the code after with its declaration.
CHANGES = {
    "rename": (
        lambda: version(),
        lambda: version(name="d"),
        "renamed from 'c' to 'd'",
        lambda: version(name="d", original_name="c"),
    ),
    "type gained": (
        lambda: version(),
        lambda: version(A, B),
        "original_type=None",
        lambda: version(A | {"original_type": None}, NEW_B),
    ),
    "type lost": (
        lambda: version(A),
        lambda: version(),
        "original_type='credit'",
        lambda: version({"original_type": "credit"}),
    ),
    "type taken from the untyped handler": (
        lambda: version(),
        lambda: version({}, A),
        "original_type=None",
        lambda: version({}, A | {"original_type": None}),
    ),
    "type taken under a field that was not watched": (
        lambda: version(type_field="missing"),
        lambda: version({}, A, type_field="kind"),
        "original_type=None",
        lambda: version({}, A | {"original_type": None}, type_field="kind"),
    ),
    "typed handler removed": (
        lambda: version({}, A),
        lambda: version(),
        "type='credit' has had a handler of its own",
        lambda: version({}, A),
    ),
    "key": (
        lambda: version(),
        lambda: version({"key": "id || other"}),
        "changed from 'id' (as sent) to 'id || other'",
        lambda: version({"key": "id || other", "previous_key": "id"}),
    ),
    "type of the key": (
        lambda: version(),
        lambda: version(id_type=int),
        "(as sent) to 'id' (int)",
        lambda: version({"previous_key": "id"}, id_type=int | str),
    ),
    "type_field": (
        lambda: version(A),
        lambda: version(A, type_field="kind"),
        "type_field changed from 'type' to 'kind'",
        lambda: version(A, type_field="kind", previous_type_field="type"),
    ),
}


@pytest.mark.parametrize(("old", "new", "words", "declared"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_refused_until_declared_and_can_be_rolled_back(
    stack, old, new, words, declared
):
    assert stack.run(old()) == "committed"

    assert words in stack.run(new())
    assert min(delays(stack.invocations[-1])) >= 15
    assert words in stack.invocations[-1].output

    later = CREDIT | {"id": "3"}
    assert [stack.run(declared()), stack.run(declared(), later)] == ["duplicate", "committed"]
    assert [stack.run(old()), stack.run(old(), later)] == ["duplicate", "duplicate"]
    assert value(stack) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda: version(A), lambda: version(A, B)),
        (lambda: version(A), lambda: version(A, {})),
        (lambda: version(A, B), lambda: version(A)),
        (lambda: version(), lambda: version(type_field="kind")),
        (lambda: version({"key": "[id,other]"}), lambda: version({"key": '[ id, "other" ]'})),
    ],
)
def test_a_harmless_change_needs_no_declaration(stack, old, new):
    assert stack.run(old()) == "committed"
    assert stack.run(new(), function="renamed") == stack.run(old()) == "duplicate"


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


def test_old_code_that_is_still_warm_leaves_a_new_type_to_the_new_code(stack):
    old = version()
    stack.run(old)
    assert stack.run(version({}, NEW_B), REFUND) == "committed"
    assert "has had a handler of its own" in stack.run(old, REFUND)
    assert stack.run(old, CREDIT | {"id": "3"}) == "committed"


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


def test_two_functions_share_a_name_only_on_purpose(stack):
    where = {"queue": "2", "function": "g"}
    stack.run(version())
    assert "share_receipts=True" in stack.run(version(), **where)
    assert stack.run(version(share_receipts=True), **where) == "duplicate"
    assert stack.run(version()) == "duplicate"


def api(function, consumer, body):
    context = SimpleNamespace(function_name=function, get_remaining_time_in_millis=lambda: 30_000)
    try:
        return consumer.process(body, context)
    except SetupError as error:
        return str(error)


def test_two_api_functions_with_one_name_and_a_type_each_both_run(stack):
    for outcome in "committed", "duplicate":
        assert api("create", version(A), CREDIT) == api("cancel", version(B), REFUND) == outcome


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


@pytest.mark.parametrize("order", [1, -1])
def test_an_api_function_and_a_queue_may_share_some_of_their_types(stack, order):
    steps = [
        lambda: stack.run(version(A, B)),
        lambda: api("api", version(A, {"type": "fee"}), CREDIT),
    ]
    assert [step() for step in steps[::order] * 2] == ["committed", *["duplicate"] * 3]


def test_serving_an_api_does_not_let_two_functions_share_a_name(stack):
    api("f", version(), CREDIT)
    stack.run(version())
    api("g", version(), CREDIT)
    assert "share_receipts=True" in stack.run(version(), queue="2", function="g")


def test_the_record_grows_no_faster_than_the_functions(stack):
    api("first", version(), CREDIT)
    for name in range(8):
        api(str(name), version({"key": "other", "previous_key": "id"}), CREDIT)
    assert stack.item("idempotency", "onceward:consumer#c")["entries"].count('"id"') == 9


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


def test_adding_or_removing_decode_must_be_declared(stack):
    assert stack.run(version(decode=str)) == "committed"
    assert "(as sent after decode=) to" in stack.run(version())
    assert stack.run(version({"previous_key": "id"})) == "duplicate"
    assert stack.run(version(name="d"), queue="2", function="g") == "committed"
    assert "after decode=), so" in stack.run(version(name="d", decode=str), queue="2", function="g")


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
