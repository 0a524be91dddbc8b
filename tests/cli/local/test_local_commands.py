"""`invoke` and `run`. Each function that runs costs a process, so few tests get that far."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import onceward.local.template.sam  # noqa: F401  (before the `cli` fixture replaces boto3.Session)
from onceward.cli.init import init
from onceward.cli.local.report import count_outcomes
from onceward.local import Invocation
from onceward.outcomes import Outcome, Result
from tests.projects import copy_examples

ROOT = Path(__file__).parents[3]
CLEAN = str(ROOT / "events/transfers-clean.json")

TEMPLATE = """
Transform: AWS::Serverless-2016-10-31
Parameters:
  Polling: {Type: String, Default: "true"}
Resources:
  Things: {Type: AWS::Serverless::SimpleTable}
  Dead: {Type: AWS::SQS::Queue, Properties: {FifoQueue: true}}
  Work:
    Type: AWS::SQS::Queue
    Properties:
      FifoQueue: true
      RedrivePolicy: {deadLetterTargetArn: !GetAtt Dead.Arn, maxReceiveCount: 2}
  WorkerFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: .
      Handler: app.handle
      Runtime: python3.13
      Events:
        Work: {Type: SQS, Properties: {Queue: !GetAtt Work.Arn, Enabled: !Ref Polling}}
"""
KILLER = """
import os

def handle(event, context):
    print("last words \\x1b[2J", [r["attributes"]["MessageGroupId"] for r in event["Records"]])
    os._exit(7)
"""


@pytest.fixture
def examples(tmp_path):
    copy_examples(tmp_path)


@pytest.fixture
def killer(tmp_path):
    (tmp_path / "template.yaml").write_text(TEMPLATE)
    (tmp_path / "app.py").write_text(KILLER)


def test_invoke_shows_the_response_the_outcomes_and_the_changes(cli, examples):
    ran = cli("invoke Transfers --event", str(ROOT / "events/transfers-mixed.json"))

    assert (ran.code, ran.err) == (1, "")
    assert ran.out.count("itemIdentifier") == ran.out.count(" poison ") == 3
    assert "cents: Input should be greater than 0" in ran.out
    assert '{"account_id": "alice", "balance": 7500}' in ran.out
    assert ran.out.count("local-LedgerTopic  stored") == 4


def test_invoke_starts_from_a_seed_and_prints_json(cli, examples, tmp_path):
    accounts = '[{"account_id": "alice", "balance": 2500.10}, {"account_id": "bob"}]'
    (tmp_path / "seed.json").write_text(f'{{"accounts": {accounts}}}')
    event = {"Records": json.loads(Path(CLEAN).read_text())["Records"][2:]}

    ran = cli("invoke transfers -e - --seed seed.json --json --logs", stdin=json.dumps(event))

    assert ran.code == 0
    assert ran.json["response"] == {"batchItemFailures": []}
    assert [message["outcome"] for message in ran.json["messages"]] == ["committed"]
    alice = ran.json["changes"][0]
    assert (alice["before"]["balance"], alice["after"]["balance"]) == (2500.1, 0.1)
    assert "Batch done" in ran.err


@pytest.mark.slow
def test_run_sends_the_messages_folder_through_every_hop(cli, examples):
    ran = cli("run --json")

    assert ran.code == 0
    assert ran.json["outcomes"] == {
        "OrdersFunction": {"committed": 9, "duplicate": 1},  # two are the orders' timers
        "TransfersFunction": {"committed": 6, "duplicate": 1},
        "StatementsFunction": {"committed": 6},
    }
    changes = [change["after"] for change in ran.json["changes"]]
    assert [item["balance"] for item in changes if "balance" in item] == [7900, 2600] * 2
    assert ran.json["published"] == {"local-LedgerTopic": 6, "local-orders.fifo": 2}


def test_run_outlives_a_function_that_dies_and_reports_its_dead_letters(cli, killer):
    ran = cli("run - --group-key who", stdin='{"who": "a"}\n{"who": "b"}\n')

    assert ran.code == 1
    assert "WorkerFunction failed 2 times: Runtime.ExitError: exit status 7" in ran.out
    assert 'Dead letter from Work: {"who": "b"}' in ran.out
    assert ran.err == "last words \\x1b[2J ['a', 'b']\n"


def test_invoke_outlives_a_function_that_dies(cli, killer):
    ran = cli("invoke worker --json -e -", stdin='{"Records": []}')

    assert (ran.code, ran.json["error"]) == (1, "Runtime.ExitError: exit status 7")


def test_run_does_not_call_undelivered_messages_a_success(cli, killer):
    ran = cli("run - --parameter Polling=false", stdin="{}")

    assert ran.code == 1
    assert "1 message stayed in Work" in ran.out


@pytest.mark.parametrize(
    ("line", "stdin", "error"),
    [
        ("invoke ledger -e -", "{}", "there are: TransfersFunction"),
        ("invoke transfers -e nowhere.json", "", "cannot read nowhere.json"),
        ("invoke transfers -e messages/transfers.jsonl", "", "must hold one JSON object"),
        ("invoke transfers -e - -t functions", "{}", "no template.yaml in"),
        ("invoke transfers -e - -t messages/orders.jsonl", "{}", "messages/orders.jsonl: "),
        ("run -", "{}", "give --to"),
        ("run - --to ledger", "{}", "no queue is called 'ledger'"),
        ("run - --to orders", "{}\n{", "line 2"),
        ("run - --to orders", '{}\n"\uffff"', "line 2"),
        ("run functions", "", "no .jsonl or .json file in functions/"),
        ("run -p PaymentApiUrl", "", "NAME=VALUE"),
        ("run -p Colour=red", "", "Colour"),
        ("run --seed -", '{"accounts": {}}', "must be a list of items"),
        ("run --seed -", '{"accounts": [{"balance": 1}]}', "account_id"),
        ("run --seed -", '{"acounts": []}', "no table is called 'acounts'"),
    ],
)
def test_a_mistake_is_one_line_and_exit_code_2(cli, examples, line, stdin, error):
    ran = cli(line, stdin=stdin)

    assert (ran.code, ran.out) == (2, "")
    assert error in ran.err
    assert ran.err.count("\n") == 1


def test_every_message_is_counted_when_its_process_died():
    def invocation(*ids, results=()):
        return Invocation("F", {"Records": [{"messageId": id} for id in ids]}, results=results)

    invocations = [
        invocation("mate", "killer", "late"),
        invocation("late", results=[Result("late", Outcome.DUPLICATE)]),
    ]

    counts = count_outcomes(invocations, [SimpleNamespace(id="killer", data=None)])

    assert counts == {"F": {"acknowledged": 1, "failed": 1, "duplicate": 1}}


def test_run_shows_the_text_and_place_of_a_handlers_exception(cli, examples, tmp_path):
    app = tmp_path / "functions/transfers/app.py"
    app.write_text(app.read_text().replace("opening.cents}", "{}['colour']}"))

    ran = cli("run - --to transfers", stdin='{"type": "open", "account_id": "a"}')

    assert ran.code == 1
    assert "  KeyError: the key 'colour' is missing (app.py:" in ran.out


def test_a_publish_with_no_relay_fails_a_run_and_a_test(cli, onceward, tmp_path):
    init(tmp_path)
    template = tmp_path / "template.yaml"
    relay = tmp_path / "stacks/relay.yaml"
    relay.write_text(relay.read_text().replace("Type: DynamoDB", "Type: MSK"))

    ran = cli("run")

    assert ran.code == 1
    assert "3 published messages will never be sent" in ran.out
    stack = onceward(template)
    stack.send({"purchase_id": "p", "customer_id": "a", "cents": 5})
    with pytest.raises(AssertionError, match="NewsTopic is stored and will never be sent"):
        stack.drain()


def test_run_reports_a_filtered_message_and_a_missing_permission(cli, tmp_path):
    pattern = '{"body": {"kind": ["sale"]}}'
    settings = """
      Environment: {Variables: {THINGS: !Ref Things}}
      Policies: [DynamoDBReadPolicy: {TableName: !Ref Things}]
"""
    event = f"FilterCriteria: {{Filters: [{{Pattern: '{pattern}'}}]}}"
    template = TEMPLATE.replace("Enabled: !Ref Polling", event).rstrip() + settings
    (tmp_path / "template.yaml").write_text(template)
    (tmp_path / "app.py").write_text(
        "import os, boto3\n"
        "def handle(event, context):\n"
        "    boto3.resource('dynamodb').Table(os.environ['THINGS']).put_item(Item={'id': 'a'})"
    )
    ran = cli("run -", stdin='{"kind": "sale"}\n{"kind": "gift"}')

    assert ran.code == 1
    assert 'removed 1 message from Work, unhandled:\n  {"kind": "gift"}' in ran.out
    assert "WorkerFunction is not allowed dynamodb:PutItem on Things" in ran.out
