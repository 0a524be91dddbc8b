"""What format version 3 stores for an outbox that the relay puts back on the stream."""

import hashlib

from onceward._stores.dynamodb.api import layout, relay_items


def test_this_release_writes_it_as_pinned(onceward):
    stack = onceward(lambda *_: None)
    record = relay_items.StreamRecord("7", "shop#1", "the outbox", 1798000000)
    relay_items.put_back(layout.RecordTable("idempotency"), record)
    id = "onceward:again#" + hashlib.sha256(b"7 shop#1").hexdigest()[:32]
    assert stack.item("idempotency", id) == {
        "id": id,
        "outbox": "the outbox",
        "committed_at": 1798000000,
        "expiration": 1798172800,
    }
