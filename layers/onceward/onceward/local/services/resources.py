"""Creates a blueprint's resources in moto. Roles, alarms and the like have no local effect."""

from __future__ import annotations

import json
from copy import deepcopy
from importlib import import_module
from typing import Any

from moto.core.exceptions import ServiceException
from werkzeug.exceptions import HTTPException

from onceward.local.names import ACCOUNT, REGION, StackError
from onceward.local.services.moto_patches import dynamodb, sns
from onceward.local.template.blueprint import (
    BUS,
    QUEUE,
    STREAM_LABEL,
    TABLE,
    TOPIC,
    Blueprint,
    Resource,
    is_true,
)

_SUBSCRIPTION = "AWS::SNS::Subscription"
# In the order of creation.
_MODELS = {
    TABLE: "moto.dynamodb.models.table:Table",
    QUEUE: "moto.sqs.models:Queue",
    TOPIC: "moto.sns.models:Topic",
    BUS: "moto.events.models:EventBus",
    "AWS::Events::Rule": "moto.events.models:Rule",
    "AWS::S3::Bucket": "moto.s3.models:FakeBucket",
    "AWS::SSM::Parameter": "moto.ssm.models:Parameter",
}


def create(blueprint: Blueprint) -> None:
    for kind in (*_MODELS, _SUBSCRIPTION):
        # Dead-letter queues first.
        for each in sorted(blueprint.of_type(kind), key=lambda r: "RedrivePolicy" in r.properties):
            try:
                _create(blueprint, each)
            except (HTTPException, ServiceException, KeyError, ValueError) as error:
                reason = getattr(error, "message", None) or repr(error)
                raise StackError(f"cannot create {each.logical_id}: {reason}") from error


def _create(blueprint: Blueprint, resource: Resource) -> None:
    properties = deepcopy(resource.properties)
    if resource.type == _SUBSCRIPTION:
        _subscribe(blueprint, properties)
        return
    properties.pop("Tags", None)
    properties.pop("SSESpecification", None)  # moto would spend most of a test making an RSA key
    subscriptions = properties.pop("Subscription", ())
    if resource.type == BUS and resource.name == "default":
        return
    if resource.type == TOPIC:
        flags = ("FifoTopic", "ContentBasedDeduplication")
        properties = {flag: "true" for flag in flags if is_true(properties.get(flag))}
    if resource.type == "AWS::Events::Rule":
        queues = {queue.arn for queue in blueprint.of_type(QUEUE)}
        properties["Targets"] = [t for t in properties.get("Targets", ()) if t["Arn"] in queues]
        properties.setdefault("State", "ENABLED")
    module, _, model = _MODELS[resource.type].partition(":")
    made = getattr(import_module(module), model).create_from_cloudformation_json(
        resource.name, {"Properties": properties}, ACCOUNT, REGION
    )
    if resource.type == TABLE:
        ttl = properties.get("TimeToLiveSpecification", {})
        expires_by = ttl["AttributeName"] if is_true(ttl.get("Enabled")) else None
        dynamodb.finish_table(made, STREAM_LABEL, expires_by)
    if alias := resource.properties.get("Alias"):
        sns.add_alias(made, alias)
    for subscription in subscriptions:
        _subscribe(blueprint, {"TopicArn": resource.arn, **subscription})


def _subscribe(blueprint: Blueprint, properties: dict[str, Any]) -> None:
    """Subscribe only the stack's own queues, because moto would really call an HTTP endpoint."""
    known = {resource.arn for resource in blueprint.of_type(QUEUE, TOPIC)}
    if not known >= {properties["TopicArn"], properties.get("Endpoint")}:
        return
    arn = sns.backend().subscribe(properties["TopicArn"], properties["Endpoint"], "sqs").arn
    if is_true(properties.get("RawMessageDelivery")):
        sns.backend().set_subscription_attributes(arn, "RawMessageDelivery", "true")
    for name in ("FilterPolicyScope", "FilterPolicy"):
        if value := properties.get(name):
            setting = value if isinstance(value, str) else json.dumps(value)
            sns.backend().set_subscription_attributes(arn, name, setting)
