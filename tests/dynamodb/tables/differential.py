"""Random operations, done in batches through `tx` and one at a time through plain boto3.

It needs only an endpoint, so that either emulator can be the judge.
"""

import json
import random
from decimal import Decimal
from types import SimpleNamespace

import boto3
from boto3.dynamodb.conditions import Key

from onceward import ConditionFailed, Consumer, InvalidEffect, Table

NUMBERS = [["n"], ["m", "n"], ["m", "deep", "n"], ["a.b"]]
LISTS, SETS = [["l"], ["m", "l"]], [["s"], ["s"], ["m", "s"]]
ANYWHERE = [*NUMBERS, *LISTS, *SETS, ["m"], ["m", "deep"]]
VALUES = [1, "text", [1], {}, {"n": 2, "l": [0]}, {"deep": {"n": 1}}]
TESTS = [None, ["begins_with", "b"], ["gt", "a"], ["lte", "b"], ["between", "b", "c"], ["eq", "b"]]
CONTEXT = SimpleNamespace(get_remaining_time_in_millis=lambda: 120_000, function_name="tables")


def create(name, *keys):
    boto3.client("dynamodb").create_table(
        TableName=name,
        KeySchema=[
            {"AttributeName": key, "KeyType": role}
            for key, role in zip(keys, ("HASH", "RANGE"), strict=False)
        ],
        AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"} for key in keys],
        BillingMode="PAY_PER_REQUEST",
    )
    return boto3.resource("dynamodb").Table(name)


def deliver(consumer, messages, queue="tables.fifo"):
    """One batch. Returns the ids of the messages that failed."""
    group = {"MessageGroupId": "g"} if queue.endswith(".fifo") else {}
    records = [
        {
            "messageId": message["id"],
            "receiptHandle": message["id"],
            "eventSource": "aws:sqs",
            "eventSourceARN": f"arn:aws:sqs:us-east-1:000000000000:{queue}",
            "body": json.dumps(message),
            "attributes": {"ApproximateReceiveCount": "1", **group},
        }
        for message in messages
    ]
    failures = consumer({"Records": records}, CONTEXT)["batchItemFailures"]
    return [failure["itemIdentifier"] for failure in failures]


def operation(rng):
    def place(usual):
        return rng.choice(usual if rng.random() < 0.9 else ANYWHERE)

    members = rng.sample("xyz", rng.randint(1, 2))
    kind, *rest = rng.choice(
        [
            ["add", place(NUMBERS), rng.randint(-2, 3), rng.choice([None, 0])],
            ["add", place(NUMBERS), 1, None],
            ["append", place(LISTS), members],
            ["add_to_set", place(SETS), members],
            ["remove_from_set", place(SETS), members],
            ["set", place(ANYWHERE), rng.choice(VALUES)],
            ["remove", place(ANYWHERE)],
            rng.choice([["put", {"n": 1}], ["put", {"m": {"n": 1}}], ["delete"]]),
            ["get"],
            ["query", rng.choice(TESTS), rng.random() < 0.5, rng.choice([None, 1, 2])],
        ]
    )
    return [kind, rng.choice(["a", "a", "a", "b", "bb", "c"]), *rest]


def sort_test(test):
    return test and getattr(Key("sk"), test[0])(*test[1:])


def with_tx(tx, table, pk, kind, sk, *rest):
    item = table[pk, sk]
    match kind, *rest:
        case "add", path, delta, floor:
            return tx.add(item, tuple(path), delta, floor=floor, create=True)
        case "append" | "add_to_set", path, members:
            return getattr(tx, kind)(item, tuple(path), members, create=True)
        case "remove_from_set", path, members:
            return tx.remove_from_set(item, tuple(path), members)
        case "set", path, value:
            return tx.update(item, {tuple(path): value}, create=True)
        case "remove", path:
            return tx.update(item, remove=[tuple(path)])
        case "put", attributes:
            return tx.put(item, attributes)
        case ("delete",):
            return tx.delete(item)
        case ("get",):
            return (found := tx.get(item)) and dict(found)
        case "query", test, reverse, limit:
            return tx.query(table, pk, sort_test(test), reverse, limit)


def with_boto3(table, pk, kind, sk, *rest):
    key = {"pk": pk, "sk": sk}
    before = table.get_item(Key=key).get("Item")
    match kind, *rest:
        case ("get",):
            return before
        case "query", test, reverse, limit:
            condition = Key("pk").eq(pk) & sort_test(test) if test else Key("pk").eq(pk)
            found = table.query(KeyConditionExpression=condition, ScanIndexForward=not reverse)
            return found["Items"][:limit]
        case "put", attributes:
            table.put_item(Item=key | attributes)
        case ("delete",):
            table.delete_item(Key=key)
        case _, path, *arguments:
            if (problem := _update(table, key, before, kind, path, *arguments)) and before:
                table.put_item(Item=before)
            elif problem:
                table.delete_item(Key=key)
            return problem
    return None


def _update(table, key, before, kind, path, value=None, floor=None):
    def send(expression, steps, **values):
        names = {f"#{n}": step for n, step in enumerate(steps)}
        values = {f":{name}": each for name, each in values.items()}
        table.update_item(
            Key=key,
            UpdateExpression=expression.format(".".join(names)),
            ExpressionAttributeNames=names,
            **({"ExpressionAttributeValues": values} if values else {}),
        )

    removes = kind in ("remove", "remove_from_set")
    if removes and before is None:
        return "declined"
    # The emulators are lax about kinds, so DynamoDB's documented refusals are applied here.
    old = before or {}
    for step in path:
        if not isinstance(old, dict | None):
            return "invalid"
        old = (old or {}).get(step)
    wanted = {"add": Decimal, "append": list, "add_to_set": set, "remove_from_set": set}
    if not isinstance(old, wanted.get(kind, object) | None):
        return "invalid"
    if removes and old is None:
        return None
    for length in range(1, len(path)):
        send("SET {0} = if_not_exists({0}, :m)", path[:length], m={})
    if kind == "add":
        send("SET {0} = if_not_exists({0}, :z) + :v", path, z=0, v=value)
        return "declined" if floor is not None and (old or 0) + value < floor else None
    if kind == "append":
        send("SET {0} = list_append(if_not_exists({0}, :e), :v)", path, e=[], v=value)
    elif kind == "set":
        send("SET {0} = :v", path, v=value)
    elif kind == "remove":
        send("REMOVE {0}", path)
    else:
        send("DELETE {0} :v" if removes else "ADD {0} :v", path, v=set(value))
    return None


def compare(seeds, version=None):
    """The idempotency table must exist. Returns how many operations were compared."""
    name = f"ours-{version}"
    ours, theirs = create(name, "pk", "sk"), create(f"theirs-{version}", "pk", "sk")
    table = Table(name, key="pk", sort_key="sk", queried=True, version=version)
    consumer, seen, total = Consumer(name), {}, 0

    def attempt(tx, pk, step):
        try:
            with tx.savepoint():
                return with_tx(tx, table, pk, *step)
        except ConditionFailed:
            return "declined"
        except InvalidEffect:
            return "invalid"

    @consumer.handler(key="id")
    def handle(message: dict, tx):
        # The last run of a message is the one that commits.
        seen[message["id"]] = [attempt(tx, message["pk"], step) for step in message["steps"]]

    def unversioned(value):
        if isinstance(value, list):
            return list(map(unversioned, value))
        return (
            {n: v for n, v in value.items() if n != version} if isinstance(value, dict) else value
        )

    for seed in seeds:
        rng, pk = random.Random(seed), str(seed)
        for batch in range(3):
            messages = [
                {
                    "id": f"{seed}-{batch}-{n}",
                    "pk": pk,
                    "steps": [operation(rng) for _ in range(rng.randint(1, 3))],
                }
                for n in range(5)
            ]
            assert deliver(consumer, messages) == [], messages
            for message in messages:
                expected = [with_boto3(theirs, pk, *step) for step in message["steps"]]
                assert unversioned(seen[message["id"]]) == expected, message
                total += len(expected)
            stored = [
                with_boto3(each, pk, "query", "a", None, False, None) for each in (ours, theirs)
            ]
            assert unversioned(stored[0]) == stored[1], messages
    return total
