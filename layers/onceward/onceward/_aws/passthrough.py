"""Lets DynamoDB's large requests and replies skip botocore's walk over every value.

They are already in the shape of the JSON on the wire, and that walk was a quarter of our CPU.
Signing, endpoints and errors stay botocore's.
"""

from __future__ import annotations

import base64
import json
from typing import Any

_WHOLE = "onceward_whole"


def install(client: Any) -> None:
    events = client.meta.events
    events.register("provide-client-params.dynamodb.TransactWriteItems", _outline_transaction)
    events.register("provide-client-params.dynamodb.BatchGetItem", _outline_reads)
    events.register("before-call.dynamodb.TransactWriteItems", _fill_in)
    events.register("before-call.dynamodb.BatchGetItem", _fill_in)
    events.register("before-parse.dynamodb.BatchGetItem", _read_reply)


# An outline keeps what botocore chooses the endpoint by: the first table's name.
def _outline_transaction(params: dict[str, Any], context: dict[str, Any], **_: Any) -> Any:
    context[_WHOLE] = params
    ((kind, action),) = params["TransactItems"][0].items()
    return {**params, "TransactItems": [{kind: {"TableName": action["TableName"]}}]}


def _outline_reads(params: dict[str, Any], context: dict[str, Any], **_: Any) -> Any:
    context[_WHOLE] = params
    return {**params, "RequestItems": {name: {} for name in params["RequestItems"]}}


def _fill_in(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    whole = json.loads(params["body"]) | context[_WHOLE]
    text = json.dumps(whole, separators=(",", ":"), default=lambda b: base64.b64encode(b).decode())
    params["body"] = text.encode()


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
