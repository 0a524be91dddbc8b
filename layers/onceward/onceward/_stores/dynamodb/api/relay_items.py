"""What the relay reads from the idempotency table's stream, and writes to that table.

It does without `wire`, which would make the relay import Pydantic.
"""

import hashlib
import json
from typing import Any, NamedTuple

from onceward._aws import sdk
from onceward._outbox.outgoing import ATTRIBUTE
from onceward._stores.dynamodb.api.layout import (
    DEFAULT,
    NAME_PREFIX,
    VARIABLE,
    Layout,
    RecordTable,
    looks_like_id,
)
from onceward.errors import SetupError

AGAIN_PREFIX = "onceward:again#"
_AGAIN_SECONDS = 2 * 86400  # longer than the stream keeps the record that it copies


class StreamRecord(NamedTuple):
    sequence: str
    receipt: str
    stored: str  # the receipt's outbox
    written: float  # in seconds


def with_outbox(event: Any, layout: Layout) -> list[StreamRecord]:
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
            stored = change["NewImage"].get(ATTRIBUTE, {}).get("S")
            if stored is not None and (receipt := _id_of(change["NewImage"], layout)) is not None:
                written = change.get("ApproximateCreationDateTime", 0)
                first = StreamRecord(change["SequenceNumber"], receipt, stored, written)
                found.setdefault((receipt, stored), first)
    except (AttributeError, KeyError, TypeError):
        raise SetupError("the relay takes events from the idempotency table's stream") from None
    return list(found.values())


def _id_of(image: dict[str, Any], layout: Layout) -> str | None:
    """The id of an item that has an outbox, or None if it is a business item."""
    item = {name: typed.get("S") for name, typed in image.items()}
    laid_out = NAME_PREFIX + "committed_at" in item
    if not laid_out and layout != DEFAULT:
        # A consumer that lacks the setting stores plain receipts. Ignoring one would lose messages.
        plain = layout.key_names == DEFAULT.key_names and "committed_at" in item
        return item["id"] if plain and looks_like_id(item.get("id") or "") else None
    record_id = layout.id_of(item)
    if record_id is None or (laid_out and layout == DEFAULT):
        raise SetupError(f"give the relay the {VARIABLE} of the consumers that use its table")
    return record_id


def _typed(item: dict[str, Any]) -> dict[str, Any]:
    return {name: {"S" if isinstance(v, str) else "N": str(v)} for name, v in item.items()}


def put(table: RecordTable, item: dict[str, str | int]) -> None:
    stored = _typed(table.layout.stored(item))
    sdk.request("dynamodb", "put_item", TableName=table.name, Item=stored)


def put_back(table: RecordTable, record: StreamRecord) -> None:
    """Copy an outbox to an item of its own, so that it comes again at the end of the stream.

    The item depends only on the record. Writing it twice changes nothing, so it comes only once.
    """
    digest = hashlib.sha256(f"{record.sequence} {record.receipt}".encode()).hexdigest()[:32]
    written = int(record.written)
    times = {"committed_at": written, "expiration": written + _AGAIN_SECONDS}
    put(table, {"id": AGAIN_PREFIX + digest, ATTRIBUTE: record.stored, **times})


def release(table: RecordTable, item_id: str, expires: int) -> str:
    """The UpdateItem request, as JSON, that turns a delayed message's item into an outbox.

    Made a second time, or for an item that a replay has taken, it changes nothing.
    """
    layout = table.layout
    names = {"#outbox": ATTRIBUTE, "#messages": layout.name("messages")}
    expiry = layout.expiry_attr
    if expiry != DEFAULT.expiry_attr:  # a name that the user chose may be a reserved word
        names["#expiry"], expiry = expiry, "#expiry"
    times = f"{layout.name('committed_at')} = {layout.name('due_at')}, {expiry} = :end"
    update = f"REMOVE #messages SET #outbox = #messages, {times}"
    return json.dumps(
        {
            "TableName": table.name,
            "Key": _typed(layout.key(item_id)),
            "UpdateExpression": update,
            "ConditionExpression": "attribute_exists(#messages)",
            "ExpressionAttributeNames": names,
            "ExpressionAttributeValues": {":end": {"N": str(expires)}},
        }
    )
