import time

from onceward import ConditionFailed, Table
from onceward._core.stored.failure_records import PREFIX, FailureRecord
from onceward.local.services.tables import named_items

items = Table("items", key="pk")

# A process reads these records, and may write them, before it handles its first message.
DEPLOY_RECORDS = ("onceward:consumer#", "onceward:queue#", "onceward:table#")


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


def ids(*names):
    return [{"id": name} for name in names]


def value(stack, pk="total", name="n"):
    return (stack.item(items, pk) or {}).get(name)


def is_of_a_cold_start(request):
    """Whether the request names deploy records and no other item."""
    if request.service != "dynamodb":
        return False
    if request.operation == "BatchGetItem":
        named = [key for table in request.params["RequestItems"].values() for key in table["Keys"]]
    else:
        named = [item for _, item in named_items(request)]
    return bool(named) and all(
        any(part.get("S", "").startswith(DEPLOY_RECORDS) for part in item.values())
        for item in named
    )


def requests(source):
    """The requests of a stack or an invocation, without those of a cold start."""
    return [request for request in source.requests if not is_of_a_cold_start(request)]


def inject(stack, fault, operation=None, *, when=lambda _: True, **options):
    """Like `stack.inject`, but a cold start's requests neither meet the fault nor count for it."""

    def matches(request):
        return not is_of_a_cold_start(request) and when(request)

    return stack.inject(fault, operation, when=matches, **options)


def stored(stack):
    """The items in the idempotency table, without the deploy records."""
    found = stack.items("idempotency")
    return [item for item in found if not item["id"].startswith(DEPLOY_RECORDS)]


def operations(invocation):
    return [request.operation for request in requests(invocation)]


def transactions(stack):
    found = (request for request in requests(stack) if request.operation == "TransactWriteItems")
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
    failure = FailureRecord(name, "test", outcome, attempt, int(time.time()), **facts)
    stack.seed("idempotency", failure.to_item(prefix))
