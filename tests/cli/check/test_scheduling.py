"""The rules for delays and buckets, on a new project with one thing changed."""

import pytest

from onceward.cli.check.judging import apply_rules
from onceward.cli.check.template import Template
from tests.projects import copy_starter

CODE = """
import os
from datetime import timedelta
from onceward import Consumer, Queue, Topic
BUCKET = os.environ["FILES"]
SOON = timedelta(minutes=15)
news = Topic(os.environ["NEWS"])
jobs = Queue(os.environ["JOBS"])
large = Topic(os.environ["NEWS"], payload_bucket=BUCKET)
consumer = Consumer("points", {options})

@consumer.handler(key="id")
def handle(message, tx):
    tx.publish({arguments})
"""
VARIABLE = "          CUSTOMERS_TABLE:"
VARIABLES = "".join(
    f"          {name}: !Ref {resource}\n"
    for name, resource in {"NEWS": "NewsTopic", "JOBS": "PointsQueue", "FILES": "Files"}.items()
)
BUCKET = ("  PointsFunction:\n", "  Files: {Type: AWS::S3::Bucket}\n  PointsFunction:\n")
NO_ROLE = ("ONCEWARD_SCHEDULER_ROLE_ARN", "OTHER")


@pytest.fixture
def check(tmp_path):
    def check(rule, arguments, change=("", ""), options=""):
        path = copy_starter(tmp_path, (VARIABLE, VARIABLES + VARIABLE), BUCKET, change)
        code = CODE.format(arguments=arguments, options=options)
        (tmp_path / "functions/points/app.py").write_text(code)
        report = apply_rules(Template(path, {}))
        found = [each.problem for each in report.findings if each.rule == rule]
        return " ".join(found + [why for why, rules in report.unchecked.items() if rule in rules])

    return check


@pytest.mark.parametrize(
    ("arguments", "change", "expected"),
    [
        ("news, {}, after=SOON", ("", ""), ""),
        ("jobs, {}, after=SOON", NO_ROLE, ""),
        ("jobs, {}, after=2 * SOON", NO_ROLE, "no role for schedules"),
        ("news, {}, at=tx.time", NO_ROLE, "no role for schedules"),
        ("jobs, {}, at=tx.time", NO_ROLE, "works out a delay when it runs"),
        ("news, {}, after=SOON", ("scheduler:Create", "scheduler:Get"), "scheduler:CreateSchedule"),
        ("news, {}, after=SOON", ("iam:PassRole", "iam:GetRole"), "iam:PassRole"),
        ("news, {}, after=SOON", ("{Service: scheduler.", "{Service: lambda."), "cannot assume"),
        ("news, {}, after=SOON", ("Action: dynamodb:UpdateItem", "Action: a:b"), "cannot update"),
        (
            "news, {}, after=SOON",
            ("ARN: !GetAtt SchedulerRole.Arn", "ARN: !Ref SchedulerRole"),
            "name",
        ),
    ],
)
def test_delays(check, arguments, change, expected):
    found = check("delays", arguments, change)
    assert expected in found if expected else found == ""


S3 = "Action: [logs:CreateLogStream"


def allowing(action):
    statement = f"Action: {action}\n                Resource: !Sub ${{Files.Arn}}/onceward/*\n"
    return S3, f"{statement}              - Effect: Allow\n                {S3}"


@pytest.mark.parametrize(
    ("arguments", "options", "allowed", "expected"),
    [
        ("news, {}", "", "s3:None", ""),
        ("large, {}", "", "s3:GetObject", "s3:PutObject on Files"),
        ("large, {}", "", "s3:PutObject", ""),
        ("news, {}", "payload_buckets=[BUCKET]", "s3:PutObject", "s3:GetObject on Files"),
    ],
)
def test_payloads(check, arguments, options, allowed, expected):
    found = check("permissions", arguments, allowing(allowed), options)
    assert expected in found if expected else found == ""
