"""A CDK app for the functions that `onceward init` writes. See stacks.md."""

from aws_cdk import App, Duration, Stack
from aws_cdk import aws_dynamodb as dynamodb
from aws_cdk import aws_lambda as lambda_
from aws_cdk import aws_lambda_event_sources as sources
from aws_cdk import aws_sns as sns
from aws_cdk import aws_sqs as sqs

app = App()
stack = Stack(app, "Shop")


def table(name, key, **settings):
    key = dynamodb.Attribute(name=key, type=dynamodb.AttributeType.STRING)
    return dynamodb.TableV2(stack, name, partition_key=key, **settings)


receipts = table(
    "Receipts",
    "id",
    time_to_live_attribute="expiration",
    dynamo_stream=dynamodb.StreamViewType.NEW_IMAGE,
)
customers = table("Customers", "customer_id")
news = sns.Topic(stack, "News")
dead = sqs.Queue(stack, "DeadLetters", retention_period=Duration.days(14))
queue = sqs.Queue(
    stack,
    "PointsQueue",
    visibility_timeout=Duration.seconds(180),
    dead_letter_queue=sqs.DeadLetterQueue(queue=dead, max_receive_count=10),
)
layer = lambda_.LayerVersion(stack, "Onceward", code=lambda_.Code.from_asset("build/layer"))


def function(name, handler, **variables):
    return lambda_.Function(
        stack,
        name,
        code=lambda_.Code.from_asset(f"functions/{name.lower()}"),
        handler=handler,
        runtime=lambda_.Runtime.PYTHON_3_13,
        architecture=lambda_.Architecture.ARM_64,
        memory_size=512,
        timeout=Duration.seconds(30),
        layers=[layer],
        environment={
            "IDEMPOTENCY_TABLE": receipts.table_name,
            "ONCEWARD_PARTIAL_RESPONSES": "true",  # each mapping below reports batch item failures
            **variables,
        },
    )


points = function(
    "Points", "app.consumer", CUSTOMERS_TABLE=customers.table_name, NEWS_TOPIC_ARN=news.topic_arn
)
points.add_event_source(sources.SqsEventSource(queue, report_batch_item_failures=True))
receipts.grant_read_write_data(points)
customers.grant_read_write_data(points)

relay = function("Relay", "app.relay")
relay.add_event_source(
    sources.DynamoEventSource(
        receipts,
        starting_position=lambda_.StartingPosition.TRIM_HORIZON,
        bisect_batch_on_error=True,
        report_batch_item_failures=True,
    )
)
receipts.grant_read_write_data(relay)
news.grant_publish(relay)

app.synth()
