"""`onceward check`, mostly on a new project's template with one thing changed."""

import inspect
import json
from datetime import timedelta
from pathlib import Path

import pytest
import typer
from samtranslator.yaml_helper import yaml_parse

from onceward.cli.check.command import check
from onceward.cli.common.output import CliError
from onceward.cli.init import STARTER
from tests.projects import copy_starter

ROOT = Path(__file__).parents[3]
FUNCTION = "Resources.PointsFunction.Properties"
EVENT = f"{FUNCTION}.Events.Messages.Properties"
QUEUE = "Resources.PointsQueue.Properties"
DEAD = "Resources.PointsDeadLetters.Properties"
TABLE = "Resources.IdempotencyTable.Properties"
RELAY = "Resources.Relay.Properties.Events.Stream.Properties"
DAY = 86_400
IMPORTS = "import os\nfrom datetime import timedelta\nfrom onceward import Consumer, Topic\n"
HANDLER = "\n@consumer.handler(key='id')\ndef handle(message, tx): ..."
PUBLISHER = IMPORTS + "consumer = Consumer('p')\nnews = Topic('arn')"


def ref(name):
    return {"Ref": name}


def arn(name, attribute="Arn"):
    return {"Fn::GetAtt": [name, attribute]}


def with_relay():
    event = {
        "Stream": arn("IdempotencyTable", "StreamArn"),
        "StartingPosition": "TRIM_HORIZON",
        "FunctionResponseTypes": ["ReportBatchItemFailures"],
    }
    function = {
        "InlineCode": "import onceward\nrelay = onceward.Relay()",
        "Handler": "index.relay",
        "Runtime": "python3.13",
        "Policies": ["AdministratorAccess"],
        "Events": {"Stream": {"Type": "DynamoDB", "Properties": event}},
    }
    return {
        f"{TABLE}.StreamSpecification.StreamViewType": "NEW_IMAGE",
        "Resources.Relay": {"Type": "AWS::Serverless::Function", "Properties": function},
    }


def mapping(**properties):
    base = {"EventSourceArn": arn("PointsQueue"), "FunctionName": ref("PointsFunction")}
    return {"Type": "AWS::Lambda::EventSourceMapping", "Properties": base | properties}


@pytest.fixture
def run(capsys):
    def run(path, parameters=None, as_json=True):
        code = 0
        try:
            check(path, parameters, as_json)
        except typer.Exit as stop:
            code = stop.exit_code
        output = capsys.readouterr().out
        return code, json.loads(output) if as_json else output

    return run


@pytest.fixture
def checked(tmp_path, run):
    """Sets dotted paths in the template (None removes one), and gives the report."""

    def checked(changes, code=IMPORTS + "consumer = Consumer('p')" + HANDLER, parameters=None):
        template = yaml_parse((STARTER / "template.yaml").read_text())
        for name in ("Relay", "Points"):  # a test that wants a relay adds with_relay()
            del template["Resources"][name]
        for path, value in changes.items():
            *steps, last = path.split(".")
            node = template
            for step in steps:
                node = node.setdefault(step, {})
            if value is None:
                del node[last]
            else:
                node[last] = value
        (tmp_path / "template.json").write_text(json.dumps(template, indent="\t"))
        for name, text in ({"app.py": code} if isinstance(code, str) else code).items():
            file = tmp_path / "functions/points" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        exit_code, report = run(tmp_path, parameters)
        assert exit_code == bool(report["findings"])
        return report

    return checked


def found(report):
    return [finding["rule"] for finding in report["findings"]]


def skipped(report):
    return sorted(rule for entry in report["unchecked"] for rule in entry["rules"])


@pytest.mark.parametrize(("folder", "sources"), [(ROOT, 4), (STARTER, 2)])
def test_our_templates_pass_with_nothing_left_unchecked(run, folder, sources):
    code, report = run(folder)
    assert (code, report["findings"], report["unchecked"]) == (0, [], [])
    assert len(report["checked"]) == sources


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({f"{EVENT}.FunctionResponseTypes": None}, "partial-responses"),
        ({f"{EVENT}.FunctionResponseTypes": [ref("AWS::NoValue")]}, "partial-responses"),
        ({f"{QUEUE}.VisibilityTimeout": 180}, "visibility"),
        ({f"{QUEUE}.VisibilityTimeout": "181"}, None),
        ({f"{QUEUE}.VisibilityTimeout": None}, "visibility"),
        ({f"{QUEUE}.VisibilityTimeout": None, "Globals.Function.Timeout": None}, None),
        ({f"{QUEUE}.RedrivePolicy": None}, "redrive-policy"),
        ({f"{QUEUE}.RedrivePolicy.maxReceiveCount": 4}, "receives"),
        ({f"{QUEUE}.RedrivePolicy.maxReceiveCount": 5}, None),
        ({f"{DEAD}.MessageRetentionPeriod": None}, "dead-letter-retention"),
        ({f"{QUEUE}.MessageRetentionPeriod": 14 * DAY}, "dead-letter-retention"),
        ({f"{QUEUE}.MessageRetentionPeriod": 11 * DAY}, None),
        ({f"{TABLE}.TimeToLiveSpecification": None}, "ttl"),
        ({f"{TABLE}.TimeToLiveSpecification.Enabled": "false"}, "ttl"),
        ({f"{TABLE}.TimeToLiveSpecification.AttributeName": "committed_at"}, "ttl"),
        ({"Resources.IdempotencyTable": {"Type": "AWS::Serverless::SimpleTable"}}, "ttl"),
        ({f"{FUNCTION}.ReservedConcurrentExecutions": 9}, "concurrency"),
        ({f"{FUNCTION}.ReservedConcurrentExecutions": 10}, None),
        (
            {f"{FUNCTION}.ReservedConcurrentExecutions": 500, f"{EVENT}.ScalingConfig": None},
            "concurrency",
        ),
        ({f"{DEAD}.FifoQueue": True}, "fifo"),
        ({f"{QUEUE}.QueueName": {"Fn::Sub": "${AWS::StackName}.fifo"}}, "fifo"),
        # It has a window.
        ({f"{QUEUE}.FifoQueue": True, f"{DEAD}.FifoQueue": True, f"{EVENT}.BatchSize": 10}, "fifo"),
        ({f"{EVENT}.FilterCriteria.Filters": [{"Pattern": "{}"}]}, "filter"),
        ({**with_relay(), f"{RELAY}.FunctionResponseTypes": None}, "partial-responses"),
        ({**with_relay(), f"{RELAY}.StartingPosition": "LATEST"}, "stream"),
        ({**with_relay(), f"{RELAY}.MaximumRetryAttempts": 2}, "stream"),
        ({**with_relay(), f"{TABLE}.StreamSpecification.StreamViewType": "KEYS_ONLY"}, "stream"),
    ],
)
def test_each_finding_and_its_boundary(checked, changes, rule):
    report = checked(changes)
    assert (found(report), skipped(report)) == ([rule] if rule else [], [])


def test_a_fifo_dead_letter_queue_starts_its_own_clock(checked):
    fifo = {f"{QUEUE}.FifoQueue": True, f"{DEAD}.FifoQueue": True}
    fifo |= {f"{EVENT}.MaximumBatchingWindowInSeconds": None, f"{EVENT}.BatchSize": 10}
    assert found(checked(fifo | {f"{QUEUE}.MessageRetentionPeriod": 14 * DAY})) == []
    assert found(checked(fifo | {f"{DEAD}.MessageRetentionPeriod": DAY})) == [
        "dead-letter-retention"
    ]


def test_a_publisher_needs_a_relay(checked):
    assert found(checked({}, PUBLISHER)) == ["relay"]
    assert found(checked(with_relay(), PUBLISHER)) == []


@pytest.mark.parametrize(
    ("code", "findings", "unchecked"),
    [
        ("consumer = Consumer('p', keep_receipts=timedelta(days=20))", 1, 0),
        ("consumer = Consumer('p', keep_receipts=timedelta(days=21))", 0, 0),
        ("N = 2\nKEEP = timedelta(7) * N\nconsumer = Consumer('p', keep_receipts=KEEP)", 1, 0),
        ("import onceward as o\nconsumer = o.Consumer('p', keep_receipts=timedelta(1))", 1, 0),
        ("b = Consumer('b', keep_receipts=timedelta(1))\nconsumer = Consumer('p')", 0, 0),
        ("consumer = Consumer('p', keep_receipts=timedelta(int(os.environ['D'])))", 0, 1),
        ("K = timedelta(90)\nK /= 90\nconsumer = Consumer('p', keep_receipts=K)", 0, 1),
        ("consumer = Consumer('p', **options)", 0, 1),
        ("from elsewhere import consumer", 0, 1),
    ],
)
def test_how_long_receipts_last_is_read_from_the_code(checked, code, findings, unchecked):
    report = checked({}, IMPORTS + code + HANDLER)
    assert found(report) == ["receipt-expiry"] * findings
    assert skipped(report) == ["receipt-expiry"] * unchecked


def test_the_code_is_followed_through_its_imports_and_never_run(checked):
    made = IMPORTS + "consumer = Consumer('p', keep_receipts=timedelta(hours=1))\nraise SystemExit"
    code = {
        "app.py": "from shop import consumer",
        "shop/__init__.py": "from .wiring import consumer",
        "shop/wiring.py": made,
    }
    assert found(checked({}, code)) == ["receipt-expiry"]


def test_default_receipts_outlast_any_queues_as_the_check_assumes():
    from onceward import Consumer

    assert inspect.signature(Consumer).parameters["keep_receipts"].default >= timedelta(3 * 14)


def test_globals_apply_unless_the_function_overrides_them(checked):
    slow = {"Globals.Function.Timeout": 60}
    assert found(checked(slow | {f"{FUNCTION}.Timeout": 30})) == []
    assert found(checked(slow)) == ["visibility"]


def test_globals_reach_a_function_made_by_a_loop(checked):
    event = {"Type": "SQS", "Properties": {"Queue": arn("PointsQueue")}}
    function = {"Type": "AWS::Serverless::Function", "Properties": {"Events": {"E": event}}}
    changes = {
        "Transform": ["AWS::LanguageExtensions", "AWS::Serverless-2016-10-31"],
        "Globals.Function.Timeout": 60,
        f"{FUNCTION}.Timeout": 30,
        "Resources.Fn::ForEach::Workers": ["Name", ["A"], {"Worker${Name}": function}],
    }
    assert sorted(found(checked(changes))) == ["partial-responses", "visibility"]


def test_parameters_conditions_and_maps_are_worked_out(checked):
    timeout = {"Fn::FindInMap": ["Sizes", ref("Stage"), "Timeout"]}
    changes = {
        "Parameters.Stage": {"Type": "String", "Default": "dev"},
        "Mappings.Sizes": {"dev": {"Timeout": 10}, "prod": {"Timeout": 60}},
        "Conditions.IsDev": {"Fn::Equals": [ref("Stage"), "dev"]},
        "Conditions.IsProd": {"Fn::And": [{"Fn::Not": [{"Condition": "IsDev"}]}, True]},
        f"{FUNCTION}.Timeout": timeout,
        f"{QUEUE}.RedrivePolicy.maxReceiveCount": {"Fn::If": ["IsProd", 2, 10]},
    }
    assert found(checked(changes)) == []
    assert found(checked(changes, parameters=["Stage=prod"])) == ["receives", "visibility"]
    with pytest.raises(CliError, match="no parameter 'Stag'"):
        checked(changes, parameters=["Stag=prod"])


def test_what_the_template_does_not_tell_is_said_and_never_guessed(checked):
    report = checked({"Parameters.T.Type": "Number", f"{FUNCTION}.Timeout": ref("T")})
    assert (found(report), skipped(report)) == ([], ["visibility"])
    imported = {f"{EVENT}.Queue": {"Fn::ImportValue": "q"}, f"{EVENT}.FunctionResponseTypes": None}
    report = checked(imported)
    assert found(report) == ["partial-responses"]
    assert {"visibility", "redrive-policy", "receives", "fifo"} <= set(skipped(report))


@pytest.mark.parametrize(
    ("timeout", "findings", "unchecked"),
    [
        ({"Fn::Select": [1, {"Fn::Split": [",", "1,60"]}]}, 1, 0),
        ({"Fn::Join": ["", [6, 0]]}, 1, 0),
        ({"Fn::Join": ["", [6, ref("AWS::AccountId")]]}, 0, 1),
        ({"Fn::Select": [0, ref("Times")]}, 0, 1),
        ({"Fn::If": ["InIreland", 1, 60]}, 0, 1),
        ({"Fn::If": ["InIrelandOrTrue", 60, 1]}, 1, 0),
    ],
)
def test_a_function_has_a_value_only_if_the_template_decides_it(
    checked, timeout, findings, unchecked
):
    changes = {
        "Parameters.Times": {"Type": "CommaDelimitedList", "Default": "60,1"},
        "Conditions.InIreland": {"Fn::Equals": [ref("AWS::Region"), "eu-west-1"]},
        "Conditions.InIrelandOrTrue": {"Fn::Or": [{"Condition": "InIreland"}, True]},
        f"{FUNCTION}.Timeout": timeout,
    }
    report = checked(changes)
    assert found(report) == ["visibility"] * findings
    assert skipped(report) == ["visibility"] * unchecked


@pytest.mark.parametrize(
    "target", [ref("PointsFunction.Alias"), arn("PointsFunction"), ref("Live")]
)
def test_a_plain_mapping_is_checked_like_an_event(checked, target):
    alias = {"Type": "AWS::Lambda::Alias", "Properties": {"FunctionName": ref("PointsFunction")}}
    alias["Properties"] |= {"Name": "live", "FunctionVersion": "1"}
    changes = {
        f"{FUNCTION}.Events": None,
        f"{FUNCTION}.Timeout": 60,
        f"{FUNCTION}.AutoPublishAlias": "published",
        "Resources.Live": alias,
        "Resources.Feed": mapping(FunctionName=target),
    }
    report = checked(changes)
    assert (sorted(found(report)), skipped(report)) == (["partial-responses", "visibility"], [])


def test_a_queue_is_found_by_an_arn_that_is_spelt_out(checked):
    spelt = {"Fn::Sub": "arn:aws:sqs:${AWS::Region}:${AWS::AccountId}:${AWS::StackName}-points"}
    changes = {
        f"{QUEUE}.QueueName": {"Fn::Sub": "${AWS::StackName}-points"},
        f"{QUEUE}.RedrivePolicy": None,
        f"{EVENT}.Queue": spelt,
    }
    assert found(checked(changes)) == ["redrive-policy"]


def test_reserved_concurrency_is_shared_by_a_functions_mappings(checked):
    second = mapping(
        FunctionResponseTypes=["ReportBatchItemFailures"], ScalingConfig={"MaximumConcurrency": 2}
    )
    changes = {f"{FUNCTION}.ReservedConcurrentExecutions": 11, "Resources.Second": second}
    assert found(checked(changes)) == ["concurrency"]


def test_the_queue_that_sam_makes_for_a_topic_is_unsafe(checked):
    event = {"Type": "SNS", "Properties": {"Topic": "arn", "SqsSubscription": True}}
    report = checked({f"{FUNCTION}.Events.Messages": event})
    assert sorted(found(report)) == [
        "partial-responses",
        "permissions",
        "redrive-policy",
        "visibility",
    ]


def test_a_finding_can_be_accepted_in_the_resources_metadata(checked):
    changes = {f"{QUEUE}.RedrivePolicy": None, f"{QUEUE}.VisibilityTimeout": 1}
    changes["Resources.PointsFunction.Metadata.OncewardIgnore"] = ["visibility"]
    assert found(checked(changes)) == ["redrive-policy"]


def test_a_mapping_without_partial_responses_fails_with_its_line_and_fix(run, tmp_path):
    path = copy_starter(tmp_path)
    lines = path.read_text().splitlines()
    text = "\r\n".join(line for line in lines if "ReportBatchItemFailures" not in line)
    path.write_bytes(text.encode("utf-8-sig"))
    code, output = run(path, as_json=False)
    assert code == 1
    line = lines.index("        Messages:") + 1
    assert f"{path}:{line}: PointsFunction.Events.Messages [partial-responses]" in output
    assert "Fix: Add FunctionResponseTypes: [ReportBatchItemFailures]." in output


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no Resources"),
        ("[1]", "no Resources"),
        ("Resources:\n  A: {Type: aws::serverless::function}\n", "nothing was checked"),
        ("Resources:\n  A: [1\n", "line 3"),
        ("Resources:\n  A: {Type: x}\n  A: {Type: y}\n", "Duplicate"),
        ("Resources:\n  A: 5\n", "not a valid template"),
        pytest.param("Resources: " + "[" * 200_000, "nesting depth", id="deep"),
    ],
)
def test_a_broken_template_is_an_error_and_not_a_pass(tmp_path, text, cause):
    (tmp_path / "template.yaml").write_text(text)
    with pytest.raises(CliError, match=cause):
        check(tmp_path)


LAYOUT = "Environment.Variables.IDEMPOTENCY_LAYOUT"
OWN = "own_table=true, key_attr=pk, sort_key_attr=sk, expiry_attr=ttl"
POWERTOOLS = "key_attr=pk, sort_key_attr=sk, static_pk_value=p, expiry_attr=ttl"


def single_table(setting, index=("gsi1",), kind="S"):
    def schema(names):
        roles = zip(names, ("HASH", "RANGE"), strict=False)
        return [{"AttributeName": name, "KeyType": role} for name, role in roles]

    types = dict.fromkeys(index, kind) | {"pk": "S", "sk": "S"}
    return {
        f"Globals.Function.{LAYOUT}": setting,
        f"{TABLE}.KeySchema": schema(["pk", "sk"]),
        f"{TABLE}.AttributeDefinitions": [
            {"AttributeName": name, "AttributeType": each} for name, each in types.items()
        ],
        f"{TABLE}.TimeToLiveSpecification.AttributeName": "ttl",
        f"{TABLE}.GlobalSecondaryIndexes": [{"IndexName": "i", "KeySchema": schema(index)}],
    }


@pytest.mark.parametrize(
    ("changes", "rules"),
    [
        (single_table(OWN, ["status", "data"]) | with_relay(), []),
        (single_table(OWN, ["sk", "pk"]), []),
        (single_table(POWERTOOLS, ["status", "created"]), []),
        (single_table("key_attr=pk, expiry_attr=ttl"), ["receipts-key"]),
        (single_table("own_table=true, key_attr=pk, sort_key_attr=sk"), ["ttl"]),
        (single_table("key_attr=pk, sort_key_attr=sk"), ["layout"]),
        (single_table(POWERTOOLS, ["status", "sk"]), ["receipts-index"]),
        (single_table(POWERTOOLS, ["created", "data"], "N"), ["receipts-index"]),
        (single_table(OWN, ["outbox"]), ["receipts-index"]),
        (single_table("") | with_relay() | {f"{FUNCTION}.{LAYOUT}": OWN}, ["layout"]),
    ],
)
def test_a_table_with_a_layout(checked, changes, rules):
    assert found(checked(changes)) == rules


def test_the_nested_relay_is_checked_against_the_consumers(run, tmp_path):
    layout = "        IDEMPOTENCY_LAYOUT: data_attr=result\n"
    path = copy_starter(
        tmp_path,
        ("Topics: !Ref NewsTopic", "Queues: !GetAtt PointsQueue.Arn"),
        ("        POWERTOOLS_SERVICE_NAME: !Ref AWS", f"{layout}        OTHER: !Ref AWS"),
    )
    _, report = run(path)
    assert found(report) == ["layout", "permissions"]
    places = {(each["file"], each["resource"]) for each in report["findings"]}
    assert places == {(str(tmp_path / "stacks/relay.yaml"), "RelayFunction")}

    passed = "Topics: !Ref NewsTopic\n        Layout: data_attr=result"
    path.write_text(path.read_text().replace("Queues: !GetAtt PointsQueue.Arn", passed))
    assert run(path)[0] == 0


def test_a_fifo_batch_of_over_ten_needs_provisioned_mode(checked):
    fifo = {f"{QUEUE}.FifoQueue": True, f"{DEAD}.FifoQueue": True}
    fifo |= {f"{EVENT}.MaximumBatchingWindowInSeconds": None}
    [finding] = checked(fifo)["findings"]
    assert (finding["rule"], finding["fix"]) == ("fifo", "Set BatchSize to 10 or less.")
    assert found(checked(fifo | {f"{EVENT}.ProvisionedPollerConfig.MaximumPollers": 2})) == []
