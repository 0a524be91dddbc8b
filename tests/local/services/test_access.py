"""A function's requests against its role."""

import pytest

CODE = """
    import os, boto3
    def handler(event, context):
        table, key = os.environ["TABLE"], {"id": {"S": "a"}}
        if event == "s3":
            boto3.client("s3").put_object(Bucket="local-files", Key="in/a", Body=b"")
        elif event == "schedule":
            role = "arn:aws:iam::1:role/local-WorkFunctionRole"
            boto3.client("scheduler").create_schedule(
                Name="a",
                ScheduleExpression="rate(1 day)",
                FlexibleTimeWindow={"Mode": "OFF"},
                Target={"Arn": role, "RoleArn": role},
            )
        else:
            put = {"Put": {"TableName": table, "Item": key}}
            boto3.client("dynamodb").transact_write_items(TransactItems=[put])
"""
OTHER = "- SQSPollerPolicy: {QueueName: other}"


def allow(action="dynamodb:PutItem", on="!GetAtt Things.Arn", effect="Allow", key="Action"):
    return f"{{Statement: [{{Effect: {effect}, {key}: '{action}', Resource: {on}}}]}}"


def table(pattern):
    return f"- {allow(on=repr(f'arn:aws:dynamodb:eu-west-1:1:table/{pattern}'))}"


def attached(kind, target):
    return f"  P: {{Type: 'AWS::{kind}', Properties: {{{target}, PolicyDocument: {allow()}}}}}"


def connector(permission):
    ends = "Source: {Id: WorkFunction}, Destination: {Id: Things}"
    return (
        "  C: {Type: 'AWS::Serverless::Connector', "
        f"Properties: {{{ends}, Permissions: [{permission}]}}}}"
    )


@pytest.fixture
def stack_with(onceward, project):
    def stack_with(policies, more=""):
        path = project(more, work=CODE)
        lines = "".join(f"        {line}\n" for line in policies.splitlines())
        path.write_text(
            path.read_text().replace("      Events:", f"      Policies:\n{lines}      Events:")
        )
        return onceward(path)

    return stack_with


@pytest.mark.parametrize(
    ("policies", "more"),
    [
        (f"- {allow()}", ""),
        (f"- {allow('DynamoDB:put*', repr('*'))}", ""),
        (f"- {allow('s3:*', key='NotAction')}", ""),
        (table("shop-Things-*"), ""),
        ("- DynamoDBWritePolicy: {TableName: !Ref Things}", ""),
        ("- AmazonDynamoDBFullAccess", ""),
        (f"{OTHER}\n- arn:aws:iam::1:policy/unseen", ""),
        (OTHER, attached("IAM::Policy", "Roles: [!Ref WorkFunctionRole]")),
        (f"{OTHER}\n- !Ref P", attached("IAM::ManagedPolicy", "Path: /")),
        (OTHER, connector("Write")),
    ],
)
def test_an_allowed_request_passes(stack_with, policies, more):
    stack = stack_with(policies, more)
    assert stack.invoke("work", "put").error is None
    assert stack.denied() == []


@pytest.mark.parametrize(
    ("policies", "more"),
    [
        (f"- {allow('dynamodb:TransactWriteItems')}", ""),
        (f"- {allow('dynamodb:*')}\n- {allow(effect='Deny')}", ""),
        (table("local-Orders*"), ""),
        (table("Things"), ""),
        ("- DynamoDBReadPolicy: {TableName: !Ref Things}", ""),
        (OTHER, attached("IAM::Policy", "Roles: [another]")),
        (f"- {allow('s3:*')}\n- AmazonS3FullAccess", connector("Read")),
    ],
)
def test_a_request_that_aws_would_refuse_fails_the_test(stack_with, policies, more):
    with pytest.raises(
        AssertionError, match="WorkFunction is not allowed dynamodb:PutItem on Things"
    ):
        stack_with(policies, more).invoke("work", "put")


def test_an_object_is_judged_by_its_key(stack_with):
    on = "!Sub '${Files.Arn}/in/*'"
    stack = stack_with(f"- {allow('s3:PutObject', on)}", "  Files: {Type: 'AWS::S3::Bucket'}")
    assert stack.invoke("work", "s3").error is None


def test_an_object_outside_the_allowed_prefix_is_refused(stack_with):
    on = "!Sub '${Files.Arn}/out/*'"
    stack = stack_with(f"- {allow('s3:PutObject', on)}", "  Files: {Type: 'AWS::S3::Bucket'}")
    with pytest.raises(AssertionError, match="s3:PutObject on Files"):
        stack.invoke("work", "s3")


def test_a_schedule_needs_leave_to_pass_its_role(stack_with):
    stack = stack_with(
        f"- {allow('scheduler:*', repr('arn:aws:scheduler:*:*:schedule/default/*'))}"
    )
    with pytest.raises(AssertionError):
        stack.invoke("work", "schedule")
    assert [each.action for each in stack.denied()] == ["iam:PassRole"]


def test_a_function_with_no_policy_at_all_runs_with_a_warning(onceward, project):
    stack = onceward(project(work=CODE))
    stack.send("a")
    with pytest.warns(UserWarning, match="PutItem on Things: the template gives it no policy"):
        stack.drain()
    assert stack.items("things") == [{"id": "a"}]
