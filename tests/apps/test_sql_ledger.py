"""The ledger on PostgreSQL, beyond its own tests, which tests/cli/test_init.py runs."""

import json
from datetime import timedelta

import boto3
import psycopg
import pytest
from aws_lambda_powertools.utilities import parameters
from botocore.stub import Stubber

from onceward.cli.init import SQL_STARTER
from onceward.local import LocalStack
from onceward.testing import load
from tests.apps.test_transfers_app import opening, transfer

pytestmark = pytest.mark.postgres


def balances(stack):
    return {row["account_id"]: row["balance"] for row in stack.items("accounts")}


@pytest.fixture
def stack(onceward):
    stack = onceward(SQL_STARTER)
    stack.send(opening("a", 100), opening("b", 0))
    stack.drain()
    return stack


def test_the_samples(stack):
    stack.send(*(SQL_STARTER / "messages/ledger.jsonl").read_text().splitlines())
    stack.drain()
    assert balances(stack) == {"a": 100, "b": 0, "alice": 7900, "bob": 2600}
    reasons = [row["reason"] for row in stack.items("transfers")]
    assert reasons == [None, None, "insufficient funds", "unknown account"]


def test_a_decline_stays_a_decline_once_the_money_is_there(stack):
    early = transfer("early", "b", "a", 100)
    for message in early, transfer(cents=100), early:
        stack.send(message)
        stack.drain()
    assert balances(stack) == {"a": 0, "b": 100}
    assert stack.item("transfers", "early")["status"] == "declined"


def test_a_repeat_that_outlives_its_receipt_is_poison(stack):
    stack.send(transfer())
    stack.drain()
    stack.clock.advance(timedelta(days=61))
    stack.send(transfer(), opening("a", 100))
    stack.drain(dead_letters=2)
    assert [letter.record["outcome"] for letter in stack.dead_letters()] == ["poison"] * 2
    assert balances(stack) == {"a": 70, "b": 30}


def test_an_id_is_only_text_and_what_cannot_be_stored_is_poison(stack):
    odd = "é'); DROP TABLE accounts; -- %s $1 \\"
    bad = [transfer(source="a\0"), transfer("t" * 201), transfer("big", cents=10**40)]
    stack.send(opening(odd, 0), *bad)
    stack.drain(dead_letters=3)
    stack.send(transfer(odd, target=odd))
    stack.drain(dead_letters=3)
    assert {letter.record["outcome"] for letter in stack.dead_letters()} == {"poison"}
    assert balances(stack) == {"a": 70, "b": 0, odd: 30}


def test_once_deployed_it_connects_to_what_its_secret_names(database_url, monkeypatch):
    blueprint = LocalStack.from_template(SQL_STARTER).blueprint
    name = blueprint.functions["LedgerFunction"].environment["DATABASE_SECRET"]
    assert f":secret:{name}-??????" in json.dumps(blueprint.resources["LedgerRole"].properties)
    client = boto3.client("secretsmanager")
    provider = parameters.SecretsProvider(boto3_client=client)
    monkeypatch.setitem(parameters.base.DEFAULT_PROVIDERS, "secrets", provider)
    monkeypatch.setenv("DATABASE_SECRET", name)

    with Stubber(client) as secrets, psycopg.connect(database_url, autocommit=True) as database:
        secrets.add_response("get_secret_value", {"SecretString": database_url}, {"SecretId": name})
        database.execute((SQL_STARTER / "schema.sql").read_text())
        load(SQL_STARTER / "functions/ledger/app.py").consumer.process(opening("a", 5))
        assert database.execute("SELECT * FROM accounts").fetchall() == [("a", 5)]


def test_it_has_every_alarm_but_the_relays():
    made = LocalStack.from_template(SQL_STARTER).blueprint.of_type("AWS::CloudWatch::Alarm")
    kinds = ("DeadLetters", "Failing", "NotInvoked", "OldestMessage", "Errors", "UnsettledCalls")
    assert {each.logical_id for each in made} == {f"Ledger{kind}Alarm" for kind in kinds}
