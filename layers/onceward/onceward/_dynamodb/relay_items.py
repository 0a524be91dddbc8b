"""What the relay reads from the idempotency table's stream, and writes to that table.

It does without `wire`, which would make the relay import Pydantic.
"""

import json
from typing import Any, NamedTuple

from onceward._aws import sdk
from onceward.errors import SetupError


class StreamRecord(NamedTuple):
    sequence: str
    receipt: str
    stored: str  # the receipt's outbox


def with_outbox(event: Any, attribute: str) -> list[StreamRecord]:
    """The records of receipts that hold an outbox, with one record for each outbox.

    An event of any other shape raises, because Lambda would take a return as success.
    """
    found: dict[tuple[str, str], StreamRecord] = {}
    try:
        if not isinstance(event["Records"], list):
            raise TypeError
        for record in event["Records"]:
            change = record["dynamodb"]
            if record["eventName"] == "REMOVE":
                continue
            if "NewImage" not in change:
                raise SetupError("the relay's stream needs the StreamViewType NEW_IMAGE")
            if (stored := change["NewImage"].get(attribute, {}).get("S")) is not None:
                receipt = change["NewImage"]["id"]["S"]
                first = StreamRecord(change["SequenceNumber"], receipt, stored)
                found.setdefault((receipt, stored), first)
    except (AttributeError, KeyError, TypeError):
        raise SetupError("the relay takes events from the idempotency table's stream") from None
    return list(found.values())


def put(table: str, item: dict[str, str | int]) -> None:
    typed = {name: {"S" if isinstance(v, str) else "N": str(v)} for name, v in item.items()}
    sdk.request("dynamodb", "put_item", TableName=table, Item=typed)


def release(table: str, item_id: str, outbox: str, expires: int) -> str:
    """The UpdateItem request, as JSON, that turns a delayed message's item into an outbox.

    Made a second time, or for an item that a replay has taken, it changes nothing.
    """
    update = "REMOVE #messages SET #outbox = #messages, committed_at = due_at, expiration = :end"
    return json.dumps(
        {
            "TableName": table,
            "Key": {"id": {"S": item_id}},
            "UpdateExpression": update,
            "ConditionExpression": "attribute_exists(#messages)",
            "ExpressionAttributeNames": {"#outbox": outbox, "#messages": "messages"},
            "ExpressionAttributeValues": {":end": {"N": str(expires)}},
        }
    )
