"""Requests to DynamoDB and its answers. Its wire format never leaves this package."""

from onceward._aws import sdk
from onceward._stores.dynamodb.api import passthrough

sdk.set_up["dynamodb"] = passthrough.install
