"""Rule 6: grouping is invisible."""

import pytest
from boto3.dynamodb.conditions import Attr

from onceward import ConditionFailed, Discard, Poison, Table
from onceward.local import Response, faults
from tests.support import (
    append,
    count,
    debit,
    ids,
    inject,
    items,
    operations,
    outside,
    requests,
    transactions,
    value,
)


def test_two_messages_change_one_item_in_order(consume):
    stack = consume(append)
    stack.send(*ids(*"abc"))
    (invocation,) = stack.drain()
    assert value(stack, "log", "ids") == list("abc")
    assert operations(invocation) == ["GetItem", "BatchGetItem", "TransactWriteItems"]


def test_a_message_that_waits_for_a_read_keeps_its_place(consume):
    def handler(message: dict, tx):
        if message["id"] == "reader":
            tx.get(items["other"])
        tx.put(items["last"], message)

    stack = consume(handler)
    stack.send(*ids("reader", "writer"))
    stack.drain()
    assert value(stack, "last", "id") == "writer"


def test_a_whole_read_sees_an_attribute_that_an_earlier_mate_adds(consume):
    def handler(message: dict, tx):
        if message["id"] == "add":
            tx.get(items["a"])
            tx.get(items["b"])  # two reads, so that its mate is planned first
            tx.update(items["a"], {"new": 1})
        else:
            tx.put(items["size"], {"n": len(tx.get(items["a"]))})

    stack = consume(handler)
    stack.seed(items, {"pk": "a"})
    stack.send(*ids("add", "measure"))
    stack.drain()
    assert value(stack, "size") == 2


def test_two_invocations_add_to_one_counter(consume):
    stack = consume(count)
    outside(stack, lambda: stack.seed(items, {"pk": "total", "n": 10}))
    stack.send(*ids("a"))
    stack.drain()
    assert (value(stack), len(transactions(stack))) == (11, 1)


def test_a_hot_item_gets_full_transactions(consume):
    stack = consume(count, batch_size=300)
    stack.send(*ids(*range(300)))
    stack.drain()
    assert value(stack) == 300
    assert [len(actions) for actions in transactions(stack)] == [59, 100, 100, 45]


def test_independent_messages_commit_in_several_packs(consume):
    stack = consume(count, batch_size=50)
    stack.send(*({"id": i, "to": str(i)} for i in range(50)))
    stack.drain()
    assert [item["n"] for item in stack.items(items)] == [1] * 50
    assert 3 <= len(transactions(stack)) <= 10


def test_large_messages_stay_under_the_transaction_limit(consume):
    def handler(message: dict, tx):
        count(message, tx)
        tx.put(items[message["id"]], {"blob": "x" * 390_000})

    stack = consume(handler, batch_size=12)
    stack.send(*ids(*"abcdefghijkl"))
    stack.drain()
    assert [len(actions) for actions in transactions(stack)] == [9, 17]


def test_merged_counters_keep_every_intermediate_bound(consume):
    stack = consume(debit)
    stack.seed(items, {"pk": "account", "n": 50})
    stack.send(*({"id": str(i), "n": n} for i, n in enumerate([80, -100, 120, 40, 30])))
    stack.drain()
    assert {item["pk"]: item.get("at", item.get("n")) for item in stack.items(items)} == {
        "0": 50,
        "3": 30,
        "account": 0,
    }
    assert len(transactions(stack)) == 2  # one cancellation tells all the declines


def test_a_decline_does_not_rest_on_a_mate_that_proves_a_duplicate(consume):
    stack = consume(debit)
    stack.seed(items, {"pk": "account", "n": 180})
    stack.send({"id": "first", "n": 80})
    stack.drain()

    def name_only_the_account(request, send):
        codes = [{"Code": "None"}] * len(request.params["TransactItems"])
        found = {"pk": {"S": "account"}, "n": {"N": "100"}}
        codes[0] = {"Code": "ConditionalCheckFailed", "Item": found}
        reply = {"__type": "TransactionCanceledException", "CancellationReasons": codes}
        return Response.of(reply, 400)

    stack.inject(name_only_the_account, "TransactWriteItems")
    stack.send({"id": "first", "n": 80}, {"id": "second", "n": 80})
    assert stack.drain()[0].outcomes == ["duplicate", "committed"]
    assert stack.items(items) == [{"pk": "account", "n": 20}]


@pytest.mark.parametrize("verdict", [Discard("taken"), Poison("taken")])
def test_nor_does_any_other_outcome(consume, verdict):
    def handler(message: dict, tx):
        if tx.get(items["seat"]):
            raise verdict
        tx.put(items["seat"], message)

    stack = consume(handler)
    stack.send(*ids("first"))
    stack.drain()
    stack.client("dynamodb").delete_item(TableName="items", Key={"pk": {"S": "seat"}})
    stack.send(*ids("first", "second"))
    assert stack.drain()[0].outcomes == ["duplicate", "committed"]
    assert value(stack, "seat", "id") == "second"


def test_a_condition_never_tests_the_item_as_it_was_before_a_mate(consume):
    def handler(message: dict, tx):
        try:
            tx.update(items["door"], {"by": message["id"]}, condition=Attr("by").not_exists())
        except ConditionFailed as failure:
            tx.put(items[message["id"]], {"lost_to": failure.item["by"]})

    stack = consume(handler)
    stack.seed(items, {"pk": "door"})
    stack.send(*ids("x", "y"))
    stack.drain()
    assert stack.items(items) == [{"pk": "door", "by": "x"}, {"pk": "y", "lost_to": "x"}]


def test_two_names_for_one_table_are_one_item(consume):
    def handler(message: dict, tx):
        tx.add(Table("items", key="pk")["total"], "n", 1, create=True)

    stack = consume(handler)
    stack.send(*ids("a", "b"))
    stack.drain()
    assert value(stack) == 2


def test_many_attributes_of_one_item_do_not_overflow_an_expression(consume):
    def handler(message: dict, tx):
        tx.update(items["wide"], {f"{message['id']}{i}": i for i in range(100)}, create=True)

    stack = consume(handler)
    stack.inject(Response.of({}), "TransactWriteItems", times=None)  # too long for moto's parser
    stack.send(*ids(*"abcdef"))
    stack.drain()
    updates = [a["Update"] for actions in transactions(stack) for a in actions if "Update" in a]
    assert sum(len(update["ExpressionAttributeNames"]) for update in updates) == 600
    assert max(len(update["UpdateExpression"]) for update in updates) <= 4096


@pytest.mark.parametrize(
    ("code", "text", "outcome"),
    [
        ("ValidationException", "Item size has exceeded the maximum", "failed"),
        ("ValidationException", "KMS key disabled error", "failed"),
        ("AccessDeniedException", "No", "failed"),
    ],
)
def test_a_member_is_isolated_when_dynamodb_names_none(consume, code, text, outcome):
    def handler(message: dict, tx):
        count(message, tx)
        tx.put(items[message["id"]], {})

    def refuse(request, send):
        return faults.error(request, code, message=f"{text} 'secret'")

    stack = consume(handler)
    stack.inject(refuse, "TransactWriteItems", times=None, when=lambda r: "'bad'" in str(r.params))
    stack.send(*ids(*"abcd", "bad", *"efgh"))
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed"] * 4 + [outcome] + ["committed"] * 4
    assert value(stack) == 8
    assert "secret" not in invocation.output


def test_a_member_that_names_a_missing_table_fails_alone(consume):
    def handler(message: dict, tx):
        table = Table("missing", key="pk") if message["id"] == "bad" else items
        tx.put(table[message["id"]], {"seen": bool(tx.get(table["other"]))})

    stack = consume(handler)
    stack.send(*ids("a", "bad", "b"))
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed", "failed", "committed"]
    assert "ResourceNotFoundException" in invocation.results[1].reason


def test_a_key_of_the_wrong_type_fails_alone(consume):
    """It is not poison, as the table may be the one that is wrong."""

    def handler(message: dict, tx):
        tx.put(items[message["id"]], {}, if_absent=True)

    def refuse(request, send):
        return faults.error(request, "ValidationException", message="Type mismatch for key pk")

    stack = consume(handler)
    stack.inject(refuse, times=None, when=lambda r: "'pk': {'N'" in str(r.params))
    stack.send(*ids("a", 7, "b"))
    invocation = stack.deliver()
    assert invocation.outcomes == ["committed", "failed", "committed"]
    assert "Type mismatch for key pk" in invocation.results[1].reason


@pytest.mark.parametrize(
    "codes",
    [
        ["None", "ThrottlingError"],
        ["ProvisionedThroughputExceeded", "None"],
        ["TransactionConflict", "None"],
        ["None", "None"],
        [],
    ],
)
def test_contention_is_retried_and_never_read_as_a_duplicate_or_decline(consume, codes):
    stack = consume(debit)
    stack.seed(items, {"pk": "account", "n": 100})
    stack.inject(faults.cancelled(codes), "TransactWriteItems", times=6)
    stack.send({"id": "d", "n": 80})
    (invocation,) = stack.drain()
    assert invocation.outcomes == ["committed"]
    assert stack.items(items) == [{"pk": "account", "n": 20}]
    assert invocation.metrics["Conflicts"] + invocation.metrics["Throttles"] == 6


def test_an_item_that_stays_contended_costs_only_its_own_message(consume, quick, longest_pauses):
    def conflict(request, send):
        actions = request.params["TransactItems"]
        return faults.cancelled(
            ["TransactionConflict" if "'hot'" in str(a) else "None" for a in actions]
        )

    stack = consume(count, timeout=3)
    stack.inject(
        conflict, "TransactWriteItems", times=None, when=lambda r: "'hot'" in str(r.params)
    )
    stack.send({"id": 1, "to": "cold"}, {"id": 2, "to": "hot"})
    invocation = stack.deliver()
    assert (invocation.error, invocation.outcomes) == (None, ["committed", "failed"])


def test_a_condition_that_dynamodb_alone_fails_does_not_loop(consume):
    def handler(message: dict, tx):
        tx.check(items["a"], Attr("n").not_exists())

    stack = consume(handler)
    stack.inject(
        faults.cancelled(["ConditionalCheckFailed", "None"]), "TransactWriteItems", times=None
    )
    stack.send(*ids("m"))
    assert (stack.deliver().outcomes, len(transactions(stack))) == (["failed"], 1)


def test_unprocessed_keys_are_not_taken_for_absent_items(consume):
    def leave_all(request, send):
        return Response.of({"Responses": {}, "UnprocessedKeys": request.params["RequestItems"]})

    stack = consume(append)
    stack.seed(items, {"pk": "log", "ids": ["old"]})
    inject(stack, leave_all, "BatchGetItem", times=8)
    stack.send(*ids("a", "b"))
    stack.drain()
    assert sorted(value(stack, "log", "ids")) == ["a", "b", "old"]


def test_a_cancellation_does_not_rerun_mates_whose_plans_still_hold(consume):
    runs = []

    def handler(message: dict, tx):
        runs.append(message["id"])
        count(message, tx)

    stack = consume(handler)
    for batch in (ids("a"), ids("a", "b", "c")):
        stack.send(*batch)
        stack.drain()
    assert (runs, value(stack)) == (list("aabc"), 3)


def test_after_a_decline_guarded_items_are_read_ahead_for_a_while(consume, quick):
    def handler(message: dict, tx):
        debit(message, tx)
        count({}, tx)

    stack = consume(handler)
    stack.seed(items, {"pk": "account", "n": 10})
    seen = []
    for name, amount in zip("abcdef", [1, 80, 80, 1, 1, 1], strict=True):
        stack.send({"id": name, "n": amount})
        seen.append(requests(stack.deliver()))
    stack.send({"id": "g", "n": 1})
    assert operations(stack.deliver()) == ["TransactWriteItems"]
    assert [len(made) for made in seen] == [1, 2, 2, 2, 2, 2]
    assert seen[2][0].params["RequestItems"] == {
        "items": {"Keys": [{"pk": {"S": "account"}}], "ConsistentRead": True}
    }


def test_after_a_duplicate_only_receipts_are(consume):
    stack = consume(debit)
    stack.seed(items, {"pk": "account", "n": 10})
    for name in "aab":
        stack.send({"id": name, "n": 1})
        invocation = stack.deliver()
    assert list(invocation.requests[0].params["RequestItems"]) == ["idempotency"]


@pytest.mark.parametrize(("fifo", "shared"), [(False, 3), (True, 0)])
def test_only_the_first_reads_are_shared_and_only_with_other_groups(consume, quick, fifo, shared):
    def handler(message: dict, tx):
        for index in range(5):
            tx.get(items[f"{message['id']}{index}"])

    stack = consume(handler, fifo=fifo)
    stack.send(*ids("first", "a", "b"))  # the first run shows that the handler is quick
    assert operations(stack.deliver()).count("BatchGetItem") == shared


def test_a_missing_table_does_not_spoil_its_mates_shared_read(consume, quick):
    def handler(message: dict, tx):
        if message["id"] != "first":
            tx.get(Table(message["id"], key="pk")["x"])

    stack = consume(handler)
    stack.send(*ids("first", "items", "missing"))
    reads = [
        request.params for request in stack.deliver().requests if request.operation == "GetItem"
    ]
    assert {read["TableName"] for read in reads} == {"missing"}
