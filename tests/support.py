import time

from onceward import ConditionFailed, Table
from onceward._dynamodb.failure_records import PREFIX, FailureRecord

items = Table("items", key="pk")


def count(message: dict, tx):
    tx.add(items[message.get("to", "total")], "n", message.get("n", 1), create=True)


def debit(message: dict, tx):
    try:
        tx.add(items["account"], "n", -message["n"], floor=0)
    except ConditionFailed as failure:
        tx.put(items[message["id"]], {"declined": True, "at": failure.item["n"]})


def append(message: dict, tx):
    """Leaves the order of commits in the item `log`."""
    log = tx.get(items["log"]) or {"ids": []}
    tx.put(items["log"], {"ids": [*log["ids"], message["id"]]})


def unrecorded(table, ids, change):
    """Stands in for `registry.update`: every deploy is the first, and no request is made."""
    return change([], [])


def ids(*names):
    return [{"id": name} for name in names]


def value(stack, pk="total", name="n"):
    return (stack.item(items, pk) or {}).get(name)


def operations(invocation):
    return [request.operation for request in invocation.requests]


def transactions(stack):
    found = (request for request in stack.requests if request.operation == "TransactWriteItems")
    return [request.params["TransactItems"] for request in found]


def receipts(stack):
    return [item for item in stack.items("idempotency") if item["id"].startswith("test#")]


def delays(invocation):
    return [
        entry["VisibilityTimeout"]
        for request in invocation.requests
        if request.operation == "ChangeMessageVisibilityBatch"
        for entry in request.params["Entries"]
    ]


def outside(stack, change):
    """Another writer, just before the next commit."""

    def hook(request, send):
        change()
        return send()

    return stack.inject(hook, "TransactWriteItems")


def record(stack, name, receives):
    return {
        "messageId": name,
        "receiptHandle": name,
        "eventSourceARN": stack.blueprint.find("Queue").arn,
        "body": f'{{"id": "{name}"}}',
        "attributes": {"ApproximateReceiveCount": str(receives)},
    }


def remember(stack, name, attempt, prefix=PREFIX, **facts):
    outcome = "poison" if facts.get("verdict") else "failed"
    stored = FailureRecord(name, "test", outcome, attempt, int(time.time()), **facts)
    stack.seed("idempotency", stored.to_item(prefix))
