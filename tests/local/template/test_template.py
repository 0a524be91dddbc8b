import json
import os
import subprocess
import sys

import pytest
from botocore.exceptions import ClientError

from onceward.local import LocalStack, StackError

SECOND = """
  OtherFunction:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: other/
      Handler: app.handler
      Runtime: python3.13
      AutoPublishAlias: live
      Environment:
        Variables:
          NAME: !Sub ["${AWS::StackName}-${a}-${Things.Arn}-${!x}", {a: !Select [1, [p, q]]}]
          GREETING: !If [Loud, !Join ["", [!Ref Greeting, "!"]], !Ref AWS::NoValue]
      Events:
        Web: {Type: Api, Properties: {Path: /, Method: get}}
        Work: {Type: SQS, Properties: {Queue: !GetAtt Ordered.Arn}}
  Ordered: {Type: "AWS::SQS::Queue", Properties: {FifoQueue: true}}
  Extra: {Type: "AWS::SQS::Queue", Condition: Loud}
Conditions:
  Loud: !Not [!Equals [!Ref Greeting, hello]]
Outputs:
  Url: {Value: !Ref WorkQueue}
"""
ECHO = """
    import os
    def handler(event, context):
        return [{name!r}, os.environ.get("GREETING"), os.environ.get("NAME")]
"""


def test_each_function_has_its_own_module_and_variables(onceward, project):
    path = project(SECOND, work=ECHO.format(name="work"), other=ECHO.format(name="other"))
    name = "local-q-arn:aws:dynamodb:us-east-1:123456789012:table/local-Things-${x}"
    stack = onceward(path)
    stack.send("a", to="other")
    assert stack.deliver().response == ["other", None, name]
    assert stack.invoke("work", {}).response == ["work", "hello", None]
    assert "Extra" not in stack.blueprint.resources
    assert "app" not in sys.modules
    assert "GREETING" not in os.environ

    stack = onceward(path, {"Greeting": "hi"})
    assert stack.invoke("other", {}).response == ["other", "hi!", name]
    assert stack.waiting("Extra") == []


def test_logs_and_metrics_go_to_their_own_invocation(onceward, project):
    code = """
        from aws_lambda_powertools import Logger, Metrics
        logger, metrics = Logger("captured"), Metrics(namespace="Test")
        @metrics.log_metrics
        def handler(event, context):
            logger.info(event)
            metrics.add_metric("Seen", "Count", 1)
            metrics.add_metric("Seen", "Count", 2)
    """
    stack = onceward(project(work=code))
    for word in ("first", "second"):
        invocation = stack.invoke("work", word)
        assert [line["message"] for line in invocation.logs] == [word]
        assert invocation.metrics == {"Seen": 3}


def test_topics_and_buses_feed_their_queues(onceward, project):
    more = """
  News:
    Type: AWS::SNS::Topic
    Properties:
      Subscription: [{Protocol: sqs, Endpoint: !GetAtt DeadLetters.Arn}]
  Raw:
    Type: AWS::SNS::Subscription
    Properties:
      TopicArn: !Ref News
      Protocol: sqs
      Endpoint: !GetAtt WorkQueue.Arn
      RawMessageDelivery: true
      FilterPolicy: {kind: [wanted]}
  Rule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern: {source: [shop]}
      Targets: [{Id: work, Arn: !GetAtt WorkQueue.Arn}]
"""
    stack = onceward(project(more))
    stack.send("a", to="News", attributes={"kind": "wanted"})
    stack.send("b", to="News", attributes={"kind": "other"})
    stack.client("events").put_events(
        Entries=[{"Source": "shop", "DetailType": "Sold", "Detail": '{"n": 1}'}]
    )
    raw, event = stack.waiting("work")
    assert (raw, json.loads(event)["detail"]) == ("a", {"n": 1})
    assert [json.loads(body)["Message"] for body in stack.waiting("DeadLetters")] == ["a", "b"]


def test_tools_find_the_parts_by_the_stacks_name(onceward, project):
    stack = onceward(project(SECOND), name="shop")
    formation, functions = stack.client("cloudformation"), stack.client("lambda")
    found = formation.list_stack_resources(StackName="shop")["StackResourceSummaries"]
    ids = {each["LogicalResourceId"]: each["PhysicalResourceId"] for each in found}
    (described,) = formation.describe_stacks(StackName="shop")["Stacks"]
    assert described["Outputs"] == [{"OutputKey": "Url", "OutputValue": ids["WorkQueue"]}]
    listed = functions.list_event_source_mappings(FunctionName=ids["WorkFunction"])
    (mapping,) = listed["EventSourceMappings"]
    assert mapping["FunctionResponseTypes"] == ["ReportBatchItemFailures"]
    assert (mapping["State"], mapping["BatchSize"]) == ("Enabled", 10)
    settings = functions.get_function_configuration(FunctionName=mapping["FunctionArn"])
    table = settings["Environment"]["Variables"]["TABLE"]
    expiry = stack.client("dynamodb").describe_time_to_live(TableName=table)
    assert expiry["TimeToLiveDescription"]["AttributeName"] == "expires"
    with pytest.raises(ClientError, match="Stack with id other does not exist"):
        formation.describe_stacks(StackName="other")


def test_another_process_reaches_a_served_stack(onceward, project):
    stack = onceward(project())
    script = (
        "import boto3, sys;"
        "boto3.client('sqs').send_message(QueueUrl=sys.argv[1], MessageBody='from outside')"
    )
    command = [sys.executable, "-c", script, stack.physical_id("WorkQueue")]
    subprocess.run(command, env=os.environ | stack.client_environment(), check=True)
    assert stack.waiting() == ["from outside"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_may_be_saved_on_windows(project, encoding):
    path = project()
    clean = LocalStack.from_template(path).blueprint
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert LocalStack.from_template(path).blueprint == clean


@pytest.mark.parametrize(
    ("more", "parameters", "problem"),
    [
        ("", {"Greting": "hi"}, "no parameter Greting; there are: Greeting"),
        ("  Bad: [", {}, r"line \d+"),
        ("  Bad: {Type: 'AWS::SQS::Queue', Properties: {QueueName: !Ref No}}", {}, "No is neither"),
        ("  Bad: {Type: 'AWS::SQS::Queue', Properties: {QueueName: !Ref Bad}}", {}, "circle"),
        ("  Bad: {Type: 'AWS::SQS::Queue', Properties: {QueueName: a b}}", {}, "cannot create Bad"),
        ("  Bad: {Type: 'AWS::Serverless::Function', Properties: {Color: red}}", {}, "Color"),
        ("  Bad: 3", {}, "malformed"),
    ],
)
def test_a_bad_template_says_what_is_wrong(onceward, project, more, parameters, problem):
    with pytest.raises(StackError, match=problem):
        onceward(project(more), parameters)


def test_a_wrong_name_lists_the_right_ones(onceward, project):
    with pytest.raises(StackError, match="no table is called 'thing'; there are: Things"):
        onceward(project()).items("thing")


def test_a_fifo_batch_of_over_ten_needs_provisioned_mode(onceward, project):
    more = """
  Fifo: {Type: AWS::SQS::Queue, Properties: {FifoQueue: true}}
  Feed:
    Type: AWS::Lambda::EventSourceMapping
    Properties:
      EventSourceArn: !GetAtt Fifo.Arn
      FunctionName: !Ref WorkFunction
      BatchSize: 11
"""
    with pytest.raises(StackError, match="Feed: AWS refuses BatchSize 11 for a FIFO queue"):
        onceward(project(more))
    stack = onceward(project(more + "      ProvisionedPollerConfig: {MaximumPollers: 2}"))
    assert 11 in [mapping.batch_size for mapping in stack.blueprint.mappings]
