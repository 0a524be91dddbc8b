"""Message content stays out of logs and failure records."""

import warnings

import pytest
from boto3.dynamodb.conditions import Attr, Key
from pydantic import BaseModel

from onceward import Bus, Poison, Queue, Table, Topic
from onceward._core import reasons
from onceward._json import exact_json
from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.api import faults
from tests.support import items

# A name that this file had in quotes would count as one that the program spells.
SECRET = "secret".upper()
URL = "https://sqs.us-east-1.amazonaws.com/123456789012/"


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda tx, text: Queue(text), "Queue takes"),
        (lambda tx, text: Topic(text), "Topic takes"),
        (lambda tx, text: Bus(text + " "), "Bus takes"),
        (lambda tx, text: Bus("bus", "aws." + text), "A source"),
        (lambda tx, text: Table(text + "`, not '", key="pk"), "Table takes"),
        (lambda tx, text: Table(text, key=""), "key="),
        (lambda tx, text: Table(text, key="pk")[""], "must be a number"),
        (lambda tx, text: Table(text, key="pk")["a", "b"], "is named by"),
        (lambda tx, text: tx.put(Table(text, key="pk", read_only=True)["a"], {}), "read_only"),
        (lambda tx, text: tx.put(Table(text, key="pk")["a"], {}), "ResourceNotFound"),
        (lambda tx, text: tx.query(Table(text, key="pk", sort_key="sk"), "a"), "queried"),
        (lambda tx, text: tx.candidates(items, text, Key("a").eq(1)), "DynamoDB"),
        (
            lambda tx, text: [tx.delete(Table(text, key="pk", version=v)["a"]) for v in "vw"],
            "version= differs",
        ),
        (lambda tx, text: tx.add(items["a"], text, -1, floor=0, create=True), "* would fall"),
        (lambda tx, text: tx.check(items["a"], Attr(text).eq(1)), "the condition on * fails"),
        (lambda tx, text: tx.add(items["a"], text, 0.5), "* must be an int"),
        (lambda tx, text: tx.update(items["a"], {text: 1}, remove=[text]), "set and removed"),
        (lambda tx, text: tx.call(text, len), "tx.call(*, len)"),
        (lambda tx, text: {}[text], "withheld"),
        (lambda tx, text: tx.publish(Queue(URL + text), ""), "is empty"),
        (lambda tx, text: tx.put(items["a"], {text: object()}), "not data"),
        (lambda tx, text: tx.put(items["a"], {"a": {text: {1: 1, "1": 1}}}), "two keys"),
    ],
)
def test_a_name_from_the_message_is_not_logged(consume, steps, reason):
    def handler(message: dict, tx):
        steps(tx, message["text"])

    stack = consume(handler)
    stack.send({"id": "a", "text": SECRET})
    invocation = stack.deliver()
    assert reason in invocation.results[0].reason
    assert SECRET not in invocation.output + str(stack.items("idempotency"))


@pytest.mark.parametrize(
    "steps",
    [
        lambda tx, text: tx.add(items["a"], f"map.{text}", 1),
        lambda tx, text: tx.update(items["a"], remove=("map", text)),
    ],
)
def test_an_ambiguous_name_from_the_message_is_not_logged(consume, steps):
    def handler(message: dict, tx):
        steps(tx, message["text"])

    stack = consume(handler)
    stack.seed(items, {"pk": "a", "map": {SECRET: 1}})
    stack.send({"id": "a", "text": SECRET})
    invocation = stack.deliver()
    assert "is ambiguous" in invocation.results[0].reason
    assert SECRET not in invocation.output + str(stack.items("idempotency"))


def test_a_table_that_the_code_spells_is_named(consume):
    def handler(message: dict, tx):
        tx.put(Table("prices", key="pk", read_only=True)["a"], {})

    stack = consume(handler)
    stack.send({"id": "a"})
    assert stack.deliver().results[0].reason == "table prices is declared with read_only=True"


def test_a_handler_without_source_shows_only_what_the_environment_holds(consume, monkeypatch):
    monkeypatch.setenv("TABLE", items.name)
    names = {"items": items}
    exec("def handler(m: dict, tx): tx.add(items['a'], 'n', -1, floor=0, create=True)", names)
    stack = consume(names["handler"])
    stack.send({"id": "a"})
    result = stack.deliver().results[0]
    assert result.reason == "* would fall below its floor in table items"
    assert str(result.error) == "n would fall below its floor in table items"


def test_pydantic_does_not_warn_with_a_value():
    class Order(BaseModel):
        cents: int = 0

    order = Order()
    order.cents = SECRET
    with warnings.catch_warnings(action="error"):
        assert values.fields(order) == exact_json.canonical(order) == {"cents": SECRET}
        assert exact_json.encode([order]) == f'[{{"cents":"{SECRET}"}}]'


@pytest.mark.parametrize(
    "text",
    [
        "The parameter cannot be converted to a numeric value: SECRET",
        "Input collection [a, SECRET] contains duplicates",
        "It can't be used: {S: it's SECRET}",
        "Value 'SECRET, cut short",
        "The table does not have the specified index: SECRET",
        "Requested resource not found: Table: SECRET not found",
    ],
)
def test_dynamodbs_text_loses_its_values(text):
    assert SECRET not in faults.without_values(text)
    assert faults.without_values(text).startswith(text[:5])


@pytest.mark.parametrize("with_content", [False, True])
def test_no_error_breaks_its_own_report(with_content):
    class Broken(Poison):
        def __str__(self):
            raise SystemExit

        @property
        def __traceback__(self):
            raise KeyboardInterrupt

    for error in (Broken(""), BaseExceptionGroup("\ud800", [Broken(""), SystemExit()])):
        assert reasons.of_error(error, None, set(), with_content).encode()
        assert reasons.where(error, lambda: None) is None
