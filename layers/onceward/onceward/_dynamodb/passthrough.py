"""Lets DynamoDB's large requests and replies skip botocore's walk over every value.

They are already in the shape of the JSON on the wire, and that walk was a quarter of our CPU.
Signing, endpoints and errors stay botocore's.
"""

from __future__ import annotations

import base64
import json
from typing import Any

_WHOLE = "onceward_whole"
_ENCODER = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, default=lambda b: base64.b64encode(b).decode()
)


def install(client: Any) -> None:
    events = client.meta.events
    for operation in ("TransactWriteItems", "BatchGetItem", "BatchWriteItem", "PutItem", "Query"):
        events.register(f"provide-client-params.dynamodb.{operation}", _outline)
        events.register(f"before-call.dynamodb.{operation}", _fill_in)
    for operation in ("BatchGetItem", "Query"):
        events.register(f"before-parse.dynamodb.{operation}", _read_reply)


def _outline(params: dict[str, Any], context: dict[str, Any], **_: Any) -> dict[str, Any]:
    """Show botocore only what it chooses the endpoint by: the first table's name or ARN."""
    context[_WHOLE] = params
    if "TransactItems" in params:
        ((kind, action),) = params["TransactItems"][0].items()
        return {"TransactItems": [{kind: {"TableName": action["TableName"]}}]}
    if "RequestItems" in params:
        return {"RequestItems": {table: {} for table in params["RequestItems"]}}
    return {"TableName": params["TableName"]}


def _fill_in(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    """The outline's body may hold a request token that botocore made."""
    params["body"] = _ENCODER.encode(json.loads(params["body"]) | context[_WHOLE]).encode()


def _read_reply(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any
) -> None:
    if response_dict["status_code"] == 200:
        customized_response_dict |= json.loads(response_dict["body"], object_hook=_with_bytes)
        response_dict["body"] = b"{}"


def _with_bytes(value: dict[str, Any]) -> dict[str, Any]:
    if isinstance(value.get("B"), str):
        return {"B": base64.b64decode(value["B"])}
    if isinstance(value.get("BS"), list):
        return {"BS": [base64.b64decode(member) for member in value["BS"]]}
    return value
