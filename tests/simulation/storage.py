"""The items that handlers use, as seen and changed from outside Onceward."""

from onceward import Table
from onceward._stores.dynamodb.algebra import queries
from onceward._stores.dynamodb.api import wire
from onceward.local.services import tables
from tests.simulation import language

RECEIPTS = "idempotency"


def items_of(scenario):
    version = language.VERSION if scenario.versioned else None
    things = Table("things", key="pk", version=version)
    parts = Table("parts", key="pk", sort_key="sk", version=version, queried=scenario.queried)
    rows = language.ROWS if scenario.queried else "C"
    return {"A": things["a"], "B": things["b"]} | {row: parts[language.ROWS[row]] for row in rows}


def items_in(request, items):
    """Our name for each item that a request reads or writes, or None for any other item."""
    if request.service != "dynamodb":
        return []
    if request.operation == "BatchGetItem":
        keys = [key for each in request.params["RequestItems"].values() for key in each["Keys"]]
    else:
        keys = [item for _, item in tables.named_items(request)]
    parts = ({name: key[name] for name in ("pk", "sk") if name in key} for key in keys)
    known = {name: wire.key_of(item) for name, item in items.items()}
    return [next((name for name in known if known[name] == part), None) for part in parts]


def state(items):
    """The attributes of each item that exists, without its key."""
    stored = {name: _attributes(item) for name, item in items.items()}
    return {name: attributes for name, attributes in stored.items() if attributes is not None}


def _attributes(item):
    found = tables.get(item.table.name, tuple(item.key.values()))
    return found and {name: value for name, value in found.items() if name not in item.key}


def write(item, attributes):
    """Keeps to what the manual asks of every writer to a versioned or a queried table."""
    if item.table.queried:
        counter = queries.counter_of(Table(RECEIPTS, key="id"), item.table, item.key["pk"])
        old = tables.get(RECEIPTS, (counter.key["id"],)) or counter.key
        tables.put(RECEIPTS, old | {"changes": old.get("changes", 0) + 1})
    if attributes is None:
        tables.backend().delete_item(item.table.name, wire.key_of(item))
        return
    if version := item.table.version:
        attributes = attributes | {version: (_attributes(item) or {}).get(version, 0) + 1}
    tables.put(item.table.name, item.key | attributes)
