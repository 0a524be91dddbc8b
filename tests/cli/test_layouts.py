"""Receipts in a table with a layout: the consumer, the relay, the kit and the commands."""

import json
import time
from datetime import timedelta

import pytest
from aws_lambda_powertools.utilities.idempotency import (
    DynamoDBPersistenceLayer,
    IdempotencyConfig,
    idempotent_function,
)

from onceward import Consumer, Poison, Queue, Table
from onceward._stores.dynamodb.api import layout
from onceward.errors import InvalidEffect, SetupError
from onceward.local import faults
from onceward.relay import Relay
from onceward.testing import rivals

OWN = "own_table=true, key_attr=pk, sort_key_attr=sk, expiry_attr=ttl"
NAMES = {
    "key_attr": "pk",
    "expiry_attr": "ttl",
    "in_progress_expiry_attr": "until",
    "status_attr": "state",
    "data_attr": "result",
    "validation_key_attr": "hash",
}
SORTED = NAMES | {"sort_key_attr": "sk", "static_pk_value": "idempotency#old"}
out = Queue("https://sqs.us-east-1.amazonaws.com/123456789012/out")


def text(arguments):
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


LAYOUTS = pytest.mark.parametrize("setting", [OWN, "own_table=true", text(NAMES), text(SORTED)])


class Shop:
    """One table for receipts and business items, and a handler that stores every kind of record."""

    def __init__(self, onceward, monkeypatch, setting, keys=None):
        self.patch, self.charges = monkeypatch, []
        monkeypatch.setenv("IDEMPOTENCY_TABLE", "shop")
        self.keys = keys or layout.of({layout.VARIABLE: setting}).key_names
        sort_key = self.keys[1] if self.keys[1:] else None
        self.table = Table("shop", key=self.keys[0], sort_key=sort_key, queried=bool(sort_key))
        self.stack = onceward(self.consumer(setting), self.table, out, max_receives=2)

    def consumer(self, setting):
        self.patch.setenv(layout.VARIABLE, setting)
        consumer = Consumer("orders")
        consumer.handler(key="id", fingerprint="id")(self.place)
        self.patch.delenv(layout.VARIABLE)
        return consumer

    def key(self, name):
        return (name,) * len(self.keys)

    def charge(self, *, idempotency_key):
        self.charges.append(idempotency_key)
        return "paid"

    def place(self, order: dict, tx):
        if self.table.queried:
            tx.query(self.table, "total")
        tx.add(self.table[self.key(order.get("to", "total"))], "n", 1, create=True)
        if order.get("pay"):
            tx.call("charge", self.charge)
        if order.get("bad"):
            raise Poison("bad")
        tx.publish(out, {"id": order["id"]}, after=timedelta(hours=order.get("hours", 0)))

    def run(self, *orders, **expected):
        self.stack.send(*orders)
        return [r.outcome for each in self.stack.drain(**expected) for r in each.results]

    @property
    def total(self):
        return (self.stack.item("shop", *self.key("total")) or {}).get("n")

    def lookalikes(self):
        """Business items with our attributes' names, and an outbox that would be sent."""
        (outbox,) = (item["outbox"] for item in self.stack.items("shop") if "outbox" in item)
        facts = {"id": "x", "status": "COMPLETED", "state": "COMPLETED", "messages": outbox}
        facts |= {"committed_at": int(time.time()), "expiration": int(time.time()) + 9}
        return [
            facts | {"outbox": value} | dict.fromkeys(self.keys, f"ORDER#{n}")
            for n, value in enumerate([outbox, "text", {"a": 1}])
        ]


@pytest.fixture
def shop(onceward, monkeypatch):
    return lambda setting, keys=None: Shop(onceward, monkeypatch, setting, keys)


@LAYOUTS
def test_every_kind_of_record_works_beside_business_items(shop, cli, setting):
    app = shop(setting)
    stack = app.stack
    assert app.run({"id": 1, "pay": True}) == ["committed"]
    business = app.lookalikes()
    stack.seed("shop", *business)
    assert app.run({"id": 1, "pay": True}) == ["duplicate"]
    assert (app.total, len(app.charges), len(stack.published(repeats=True))) == (1, 1, 1)
    assert len(stack.snapshot(receipts=False)["shop"]) == len(business) + 1
    assert cli("receipt orders 1 --json").json[0]["state"] == "committed"
    assert cli("receipt orders 2").code == 1
    assert cli("outbox replay --since 1h").code == 0
    assert len(stack.waiting(out)) == 2

    app.run({"id": 2, "hours": 2})
    assert len(stack.scheduled()) == 1
    stack.clock.advance(3 * 3600)
    stack.drain()
    assert (len(stack.published()), stack.scheduled()) == (2, [])

    app.run({"id": 3, "pay": True, "bad": True}, dead_letters=1)
    (letter,) = stack.dead_letters()
    assert [call.state for call in letter.calls] == ["made"]
    assert "bad" in cli("dlq list --json").out
    assert cli("dlq redrive --calls undone --id", letter.id).code == 0
    stack.drain(dead_letters=1)
    assert len(set(app.charges)) == 3
    stack.redrive(calls="undone")
    stack.drain(dead_letters=1)
    assert len(set(app.charges)) == 4
    assert all(item in stack.items("shop") for item in business)

    ours = [item for item in stack.items("shop") if item not in business and "n" not in item]
    names = {name for item in ours for name in item if not name.startswith("onceward")}
    assert names <= {"outbox", "changes", *app.keys, *NAMES.values()}
    if "own_table" in setting:
        assert not names & {"state", "result"}
        for key in app.keys:
            assert len({item[key] for item in ours if item[key].startswith("onceward:")}) == len(
                ours
            )


@pytest.mark.parametrize("setting", [OWN, text(SORTED)])
def test_parked_messages_are_counted_and_replayed(shop, cli, setting):
    app = shop(setting)
    app.stack.inject(lambda request, _: faults.error(request, "AccessDenied"), "SendMessageBatch")
    app.run({"id": 1}, parked=1)
    assert cli("status --json").json[0]["relay"]["parked"] == 1
    assert cli("outbox replay").code == 0
    assert (len(app.stack.waiting(out)), app.stack.parked()) == (1, [])


def recipe(app, arguments, work=lambda: None):
    layer = DynamoDBPersistenceLayer("shop", boto3_client=app.stack.client("dynamodb"), **arguments)
    config = IdempotencyConfig(event_key_jmespath="id", payload_validation_jmespath="id")

    @idempotent_function(
        data_keyword_argument="order", persistence_store=layer, config=config, key_prefix="orders"
    )
    def old(order):
        return work()

    return old


@pytest.mark.filterwarnings("ignore:Couldn't determine the remaining time")
@pytest.mark.parametrize("arguments", [NAMES, SORTED])
def test_powertools_and_onceward_respect_each_others_records(shop, cli, arguments):
    app, ran = shop(text(arguments)), []
    old = recipe(app, arguments, lambda: ran.append(1))
    old(order={"id": 1})
    assert cli("receipt orders 1").code == 0
    assert sorted(app.run({"id": 1}, {"id": 2})) == ["committed", "duplicate"]
    old(order={"id": 2})
    assert (app.total, ran) == (1, [1])

    def meanwhile():
        app.stack.send({"id": 3})
        app.stack.deliver()

    recipe(app, arguments, meanwhile)(order={"id": 3})
    assert "in progress" in app.stack.invocations[-1].results[0].reason
    assert app.total == 1


@pytest.mark.filterwarnings("ignore:Couldn't determine the remaining time")
def test_a_record_with_undeclared_names_is_not_taken_for_a_receipt(shop):
    app = shop("")
    recipe(app, {"status_attr": "state"})(order={"id": 1})
    app.run({"id": 1}, dead_letters=1)
    assert "IDEMPOTENCY_LAYOUT" in app.stack.dead_letters()[0].reason


@pytest.mark.parametrize(
    ("setting", "keys"), [("", ("id", "sk")), ("", ("pk",)), (OWN, ("pk", "other"))]
)
def test_an_undeclared_key_names_the_setting(shop, setting, keys):
    app = shop(setting, keys)
    app.stack.send({"id": 1})
    app.stack.deliver()
    assert "IDEMPOTENCY_LAYOUT" in app.stack.invocations[-1].results[0].reason


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "own_table=true"),
        ("own_table=true", ""),
        ("", "status_attr=state"),
        (OWN, text(SORTED)),
        (text(SORTED), text(SORTED | {"static_pk_value": "other"})),
    ],
)
def test_a_changed_setting_is_refused(shop, before, after):
    app = shop(before)
    assert app.consumer(before).process({"id": 1}) == "committed"
    with pytest.raises(SetupError, match="IDEMPOTENCY_LAYOUT was"):
        app.consumer(after).process({"id": 1})
    assert app.consumer(before).process({"id": 1}) == "duplicate"


def test_a_business_item_may_have_a_receipts_id_but_not_its_key(shop):
    app = shop("own_table=true")
    consumer = app.consumer("own_table=true")
    (receipt_id,) = consumer.receipt_ids('{"id": 1}')
    assert consumer.process({"id": 1, "to": receipt_id}) == "committed"
    assert app.stack.item("shop", receipt_id) == {"id": receipt_id, "n": 1}
    with pytest.raises(InvalidEffect, match="onceward:"):
        consumer.process({"id": 2, "to": "onceward:receipt#" + receipt_id})


@pytest.mark.parametrize("setting", [OWN, "own_table=true"])
def test_a_relay_without_the_setting_fails_and_drops_nothing(shop, setting):
    app = shop(setting)
    app.run({"id": 1})
    context = type("Context", (), {"get_remaining_time_in_millis": lambda self: 9000})()
    with pytest.raises(SetupError, match="IDEMPOTENCY_LAYOUT"):
        Relay()(app.stack.invocations[-1].event, context)


def test_a_relay_with_the_setting_still_sends_for_a_consumer_without(shop, monkeypatch):
    app = shop("own_table=true")
    app.consumer("").process({"id": 1})
    app.stack.drain()
    assert [json.loads(each.body) for each in app.stack.published()] == [{"id": 1}]


def test_the_kit_tells_business_items_from_records(shop):
    app = shop(OWN)
    before = app.stack.snapshot(receipts=False)
    app.run({"id": 1, "pay": True})
    assert [change.key for change in app.stack.changes(before)] == [app.key("total")]
    tried = {rival.key["pk"]["S"] for rival, _ in rivals.for_each_call(app.stack)}
    assert tried == {"total"}
