import pytest
from botocore.exceptions import ClientError

WATCHER = """
  WatchFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: watch
      Handler: app.handler
      Runtime: python3.13
      Events:
        Changes:
          Type: DynamoDB
          Properties:
            Stream: !GetAtt Things.StreamArn
            StartingPosition: TRIM_HORIZON
            FunctionResponseTypes: [ReportBatchItemFailures]
"""
IDLE = "def handler(event, context): pass"
TABLE = "local-Things"


def seen(invocations):
    return [
        [record["dynamodb"]["Keys"]["id"]["S"] for record in each.event["Records"]]
        for each in invocations
    ]


def add(key, **more):
    update = {
        "TableName": TABLE,
        "Key": {"id": {"S": key}},
        "UpdateExpression": "ADD n :one",
        "ExpressionAttributeValues": {":one": {"N": "1"}},
    }
    return {"Update": update | more}


def test_a_stream_shows_each_committed_change_once_and_no_cancelled_one(onceward, project):
    stack = onceward(project(WATCHER, watch=IDLE))
    write = stack.client("dynamodb").transact_write_items
    write(TransactItems=[add("a")])
    with pytest.raises(ClientError, match="TransactionCanceled"):
        write(TransactItems=[add("a"), add("b"), add("c", ConditionExpression="n > :one")])
    assert stack.items("things") == [{"id": "a", "n": 1}]
    write(TransactItems=[add("a")])

    (invocation,) = stack.drain()
    changes = [
        (r["eventName"], r["dynamodb"]["NewImage"]["n"]) for r in invocation.event["Records"]
    ]
    assert changes == [("INSERT", {"N": "1"}), ("MODIFY", {"N": "2"})]


def test_a_transaction_over_four_megabytes_is_refused_whole(onceward, project):
    stack = onceward(project())
    items = [{"id": {"S": str(n)}, "text": {"S": "x" * 390_000}} for n in range(11)]
    with pytest.raises(ClientError, match="4 MB"):
        stack.client("dynamodb").transact_write_items(
            TransactItems=[{"Put": {"TableName": TABLE, "Item": item}} for item in items]
        )
    assert stack.items("things") == []


def test_a_retry_starts_at_the_lowest_reported_record(onceward, project):
    code = """
        calls = []
        def handler(event, context):
            calls.append(1)
            failed = event["Records"][:0:-1] if len(calls) == 1 else []
            numbers = [record["dynamodb"]["SequenceNumber"] for record in failed]
            return {"batchItemFailures": [{"itemIdentifier": each} for each in numbers]}
    """
    stack = onceward(project(WATCHER, watch=code))
    stack.seed("things", {"id": "a"}, {"id": "b"}, {"id": "c"})
    assert seen(stack.drain()) == [["a", "b", "c"], ["b", "c"]]


def test_bisecting_finds_the_bad_record_and_retries_run_out(onceward, project):
    code = "def handler(event, context): assert '-bad-' not in str(event)"
    more = "            BisectBatchOnFunctionError: true\n            MaximumRetryAttempts: 1\n"
    stack = onceward(project(WATCHER + more, watch=code))
    stack.seed("things", {"id": "x"}, {"id": "-bad-"}, {"id": "z"})
    invocations = stack.drain()
    assert seen(each for each in invocations if not each.error) == [["x"], ["z"]]
    assert seen(invocations).count(["-bad-"]) == 2


def test_records_are_filtered_and_last_a_day(onceward, project):
    pattern = '{"dynamodb": {"NewImage": {"n": {"N": [{"exists": true}]}}}}'
    more = f"            FilterCriteria: {{Filters: [{{Pattern: '{pattern}'}}]}}"
    stack = onceward(project(WATCHER + more, watch=IDLE))
    stack.pause("watch")
    stack.seed("things", {"id": "old", "n": 1})
    assert stack.drain() == []
    stack.clock.advance(86401)
    stack.seed("things", {"id": "new", "n": 1}, {"id": "other"})
    stack.resume("watch")
    assert seen(stack.drain()) == [["new"]]


def test_changes_are_found_against_a_snapshot(onceward, project):
    stack = onceward(project())
    rich = {"id": "kept", "raw": b"\xff", "map": {"list": [1, b"\x00", None]}, "set": {"a"}}
    stack.seed("things", rich, {"id": "changed", "flag": 1})
    before = stack.snapshot()
    stack.seed("things", {"id": "changed", "flag": True}, {"id": "new"})
    assert stack.item("things", "kept") == rich
    assert [(change.key, change.before) for change in stack.changes(before)] == [
        (("changed",), {"id": "changed", "flag": 1}),
        (("new",), None),
    ]


def test_a_long_update_works_and_adds_to_38_digits(onceward, project):
    stack = onceward(project())
    stack.seed("things", {"id": "a", "n": 10**37})
    clauses = ", ".join(f"a{n} = :one" for n in range(250))
    stack.client("dynamodb").transact_write_items(
        TransactItems=[add("a", UpdateExpression=f"SET {clauses} ADD n :one")]
    )
    item = stack.item("things", "a")
    assert (item["n"], item["a249"]) == (10**37 + 1, 1)
