"""Query requests, page after page. Call these from a job."""

from __future__ import annotations

from typing import Any

from onceward._aws import sdk
from onceward._naming import naming
from onceward._stores.dynamodb.algebra.conditions import Condition
from onceward._stores.dynamodb.algebra.items import Item, Table
from onceward._stores.dynamodb.algebra.queries import KeyTest, Query, key_tests
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward._stores.dynamodb.api import wire
from onceward.errors import InvalidEffect

MAX_PAGES = 32  # of 1 MB each

Pages = tuple[dict[Item, Attributes], Item | None]  # and the last row, if there may be more


def rows(query: Query) -> Pages:
    table = query.table
    tests = [("=", table.key, [query.partition])]
    if query.condition is not None:
        ((operator, _, operands),) = key_tests(query.condition.tree)
        tests.append((operator, table.key_names[-1], operands))
    return _pages(table, tests, query.reverse, query.at_least, ConsistentRead=True)


def in_index(
    table: Table, index: str, condition: Condition, reverse: bool, limit: int | None
) -> dict[Item, Attributes]:
    return _pages(table, key_tests(condition.tree), reverse, limit, IndexName=index)[0]


def _key_condition(tests: list[KeyTest]) -> dict[str, Any]:
    """boto3's own builder would take a dot in a key's name for a path."""
    terms, names, values = [], {}, dict[str, Any]()
    for index, (operator, name, operands) in enumerate(tests):
        marks = {f":{index}_{n}": wire.to_wire(value) for n, value in enumerate(operands)}
        names[f"#{index}"] = name
        values |= marks
        form = "{1}({0}, {2})" if operator == "begins_with" else "{0} {1} {2}"
        terms.append(form.format(f"#{index}", operator, " AND ".join(marks)))
    return {
        "KeyConditionExpression": " AND ".join(terms),
        "ExpressionAttributeNames": names,
        "ExpressionAttributeValues": values,
    }


def _pages(
    table: Table, tests: list[KeyTest], reverse: bool, limit: int | None, **request: Any
) -> Pages:
    request |= {"TableName": table.name, "ScanIndexForward": not reverse} | _key_condition(tests)
    found: dict[Item, Attributes] = {}
    for _ in range(MAX_PAGES):
        if limit is not None:
            request["Limit"] = min(limit - len(found), 2**31 - 1)
        page = sdk.request("dynamodb", "query", **request)
        for row in map(wire.from_wire, page["Items"]):
            found[Item(table, {name: row[name] for name in table.key_names})] = row
        if not page.get("LastEvaluatedKey"):
            return found, None
        if len(found) == limit:
            return found, next(reversed(found))
        request["ExclusiveStartKey"] = page["LastEvaluatedKey"]
    raise InvalidEffect(
        naming(
            "a query of table {} finds over {most} MB: give it a condition or a limit",
            table.name,
            most=MAX_PAGES,
        )
    )
