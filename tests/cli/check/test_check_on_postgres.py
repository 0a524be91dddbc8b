"""`onceward check` on a consumer whose receipts are in PostgreSQL. It needs no server."""

import pytest

from tests.projects import copy_sql_starter

DECLARATION = "ONCEWARD_STORE: postgres"
UNDECLARED = (DECLARATION, "IDEMPOTENCY_TABLE: from-globals")
STORE = 'store = Postgres(connection_string, isolation="read committed")'
BRIEF = (STORE, f"from datetime import timedelta\n{STORE}")


@pytest.fixture
def check(cli, tmp_path):
    return lambda *changes: cli("check --json", str(copy_sql_starter(tmp_path, *changes)))


@pytest.mark.parametrize(
    "changes",
    [
        [],
        [(DECLARATION, f"{DECLARATION}\n          IDEMPOTENCY_TABLE: from-globals")],
        [(STORE, "store = made_elsewhere()")],
    ],
)
def test_it_needs_no_table_or_relay_and_the_database_is_said_to_be_unchecked(check, changes):
    ran = check(*changes)
    assert (ran.code, len(ran.json["checked"]), ran.json["findings"]) == (0, 1, [])
    assert [entry["rules"] for entry in ran.json["unchecked"]] == [["database"]]


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ([("[ReportBatchItemFailures]", "[]")], "partial-responses"),
        ([("VisibilityTimeout: 190", "VisibilityTimeout: 30")], "visibility"),
        ([("maxReceiveCount: 10", "maxReceiveCount: 2")], "receives"),
        ([("1209600", "604800")], "dead-letter-retention"),
        ([(" sqs:ChangeMessageVisibility,", "")], "permissions"),
        ([BRIEF, ("store=store", "store=store, keep_receipts=timedelta(1)")], "receipt-expiry"),
        ([UNDECLARED], "store"),
        ([UNDECLARED, ("store=store", "store=Postgres('', isolation='serializable')")], "store"),
    ],
)
def test_a_faulty_setting_is_found(check, changes, rule):
    ran = check(*changes)
    assert (ran.code, [each["rule"] for each in ran.json["findings"]]) == (1, [rule])


def test_a_consumer_on_dynamodb_is_not_taken_for_its_neighbour_in_the_module(check):
    other = (STORE, f"{STORE}\nother = Consumer('other', store=store)")
    ran = check(UNDECLARED, ("store=store, ", ""), other)
    unchecked = {rule for entry in ran.json["unchecked"] for rule in entry["rules"]}
    assert ran.json["findings"] == [] and "ttl" in unchecked and "database" not in unchecked
