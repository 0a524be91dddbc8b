"""A changed consumer either finds its old receipts or runs nothing."""

from types import SimpleNamespace

import pytest
from pydantic import create_model

from onceward.errors import SetupError
from tests.scenarios.stores import store
from tests.support import delays, items, value

CREDIT = {"id": "1", "other": "x", "type": "credit", "kind": "credit"}
REFUND = {"id": "2", "type": "refund"}


def version(*handlers, name="c", id_type=str, **options):
    """A consumer with one handler for each dict of `handler` arguments."""
    consumer = store.consumer(name, **options)
    model = create_model("Message", __config__={"extra": "allow"}, id=id_type)

    def handle(message: model, tx):
        store.add(tx, "total", 1)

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


def test_old_code_that_is_still_warm_leaves_a_new_type_to_the_new_code(stack):
    old = version()
    stack.run(old)
    assert stack.run(version({}, NEW_B), REFUND) == "committed"
    assert "has had a handler of its own" in stack.run(old, REFUND)
    assert stack.run(old, CREDIT | {"id": "3"}) == "committed"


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


@pytest.mark.parametrize("order", [1, -1])
def test_an_api_function_and_a_queue_may_share_some_of_their_types(stack, order):
    steps = [
        lambda: stack.run(version(A, B)),
        lambda: api("api", version(A, {"type": "fee"}), CREDIT),
    ]
    assert [step() for step in steps[::order] * 2] == ["committed", *["duplicate"] * 3]


def test_the_record_grows_no_faster_than_the_functions(stack):
    api("first", version(), CREDIT)
    for name in range(8):
        api(str(name), version({"key": "other", "previous_key": "id"}), CREDIT)
    assert store.record(stack, "onceward:consumer#c")["entries"].count('"id"') == 9


def test_adding_or_removing_decode_must_be_declared(stack):
    assert stack.run(version(decode=str)) == "committed"
    assert "(as sent after decode=) to" in stack.run(version())
    assert stack.run(version({"previous_key": "id"})) == "duplicate"
    assert stack.run(version(name="d"), queue="2", function="g") == "committed"
    assert "after decode=), so" in stack.run(version(name="d", decode=str), queue="2", function="g")
