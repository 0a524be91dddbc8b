"""The operators' commands read no PostgreSQL database, and must not answer as if they had."""

import json
import shutil

import pytest

import onceward.local.template.sam  # noqa: F401  (before the `cli` fixture replaces boto3.Session)
from onceward.cli.init import SQL_STARTER
from tests.projects import copy_starter

pytestmark = pytest.mark.postgres

REFUSAL = "keeps its records in PostgreSQL, which this command cannot read"
OPENING = {"type": "open", "account_id": "a"}
RECEIPT = "ledger#open#" + "0" * 32
COMMANDS = [
    "dlq list ledger",
    "dlq show ledger some-id",
    "dlq export ledger",
    "dlq redrive ledger --all",
    "dlq discard ledger --all --yes",
    "dlq list local-LedgerFunction --stack=",
    "receipt ledger a",
    "receipt ledger a --no-scan",
    "receipt local-LedgerFunction a --stack=",
    "calls list ledger",
    f"calls settle ledger --receipt {RECEIPT} --as undone",
    "outbox replay local-LedgerFunction",
]


@pytest.fixture
def alone(onceward):
    return onceward(SQL_STARTER)


@pytest.fixture
def mixed(onceward, tmp_path):
    """The ledger beside a consumer on DynamoDB, whose table it is given through Globals."""
    ledger = (SQL_STARTER / "template.yaml").read_text()
    ledger = ledger[ledger.index("  LedgerFunction:") : ledger.index("  OncewardLayer:")]
    template = copy_starter(tmp_path, ("  NewsTopic:", f"{ledger}  NewsTopic:"))
    shutil.copytree(SQL_STARTER / "functions/ledger", tmp_path / "functions/ledger")
    shutil.copy(SQL_STARTER / "schema.sql", tmp_path)
    return onceward(template)


@pytest.mark.parametrize("layout", ["alone", "mixed"])
def test_queues_are_served_and_records_are_refused(cli, request, layout):
    stack = request.getfixturevalue(layout)
    assert cli("send ledger", stdin=f"{json.dumps(OPENING)}\n{{}}").code == 0
    stack.drain(dead_letters=1)
    assert stack.item("accounts", "a")["balance"] == 0

    whole = ["dlq list", "calls list", "outbox replay"] if layout == "alone" else []
    for command in COMMANDS + whole:
        ran = cli(command)
        assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1), command
        assert REFUSAL in ran.err, command

    [row] = cli("status ledger --json").json
    assert (row["waiting"], row["dead_letters"], row["relay"]) == (0, 1, None)
    ran = cli("status ledger")
    assert (len(ran.out.splitlines()), ran.err) == (2, "")
    report = cli("check --json --stack local").json
    assert report["findings"] == [] and ["database"] in [e["rules"] for e in report["unchecked"]]


def test_a_consumer_on_dynamodb_is_still_served_beside_it(cli, mixed):
    mixed.send({"purchase_id": "p", "customer_id": "a", "cents": 100}, {}, to="points")
    mixed.send({}, to="ledger")
    mixed.drain(dead_letters=2)

    for command in ("receipt points p", "dlq list points"):
        ran = cli(command)
        assert (ran.code, REFUSAL in ran.err) == (0, False), command
    for command in ("dlq list", "calls list", "outbox replay"):
        ran = cli(command)
        assert (ran.code, f"Left out: LedgerFunction {REFUSAL}" in ran.err) == (0, True), command
    assert len(cli("dlq list --json").json["dead_letters"]) == 1
    assert [bool(row["relay"]) for row in cli("status --json").json] == [False, True]
    assert cli("check --json").json["findings"] == []
