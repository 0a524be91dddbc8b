"""A type is matched exactly, so one that was meant as a pattern must not pass unnoticed."""

import pytest

from onceward import Consumer
from onceward.errors import SetupError

PATTERNS = r"""
    * invoice.* *.paid s3:ObjectCreated:* invoice.pai? invoice.# # invoice.> invoice/+/paid
    invoice.% %paid ^invoice paid$ invoice\..+ invoice.+ paid|voided invoice.{paid,voided}
    invoice.{action} invoice.[pv] invoice. invoice:
""".split()  # noqa: SIM905
NAMES = [
    "invoice.paid",
    "Object Created",
    "s3:ObjectCreated:Put",
    "com.shop#Order",
    "application/cloudevents+json",
    "Shop.Order+Placed, Shop",
    "com.shop.Order$Placed",
    "Event[Order]",
]


def handle(message: dict, tx): ...


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setenv("IDEMPOTENCY_TABLE", "idempotency")

    def register(*types):
        consumer = Consumer("webhooks")
        for kind in types:
            consumer.handler(key="id", type=kind)(handle)
        return consumer

    return register


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_beside_a_handler_that_takes_the_rest_is_refused(register, pattern):
    for types in [(pattern, None), (None, pattern), (None, ["refund", pattern])]:
        with pytest.raises(SetupError, match="matched exactly"):
            register(*types)


def test_with_no_such_handler_only_a_star_is_refused(register):
    assert register("paid?").receipt_ids('{"id": 1, "type": "paid?"}')
    with pytest.raises(SetupError, match="matched exactly"):
        register("invoice.*")


@pytest.mark.parametrize("name", NAMES)
def test_a_name_with_punctuation_gets_its_messages(register, name):
    (receipt,) = register(None, name).receipt_ids(f'{{"id": 1, "type": "{name}"}}')
    assert receipt.startswith(f"webhooks#{name}#")
