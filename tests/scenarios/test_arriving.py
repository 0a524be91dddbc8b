"""Messages as they really arrive."""

import json
from datetime import timedelta
from decimal import Decimal

import pytest

from onceward import Retry
from tests.scenarios.stores import store
from tests.support import count, items, receipts, value

BODY = '{"id": "a", "n": 0.10000000000000000001}'
TEST_EVENT = {"Service": "Amazon S3", "Event": "s3:TestEvent", "Bucket": "b"}


def sns(text, **attributes):
    typed = {name: {"Type": "String", "Value": value} for name, value in attributes.items()}
    notification = {"Type": "Notification", "MessageId": "sns-1", "TopicArn": "arn:aws:sns:r:1:t"}
    return json.dumps(notification | {"Message": text, "MessageAttributes": typed})


def eventbridge(text, kind="Paid"):
    return f'{{"id": "event-1", "source": "shop", "detail-type": "{kind}", "detail": {text}}}'


def s3(*keys):
    records = [{"eventSource": "aws:s3", "s3": {"object": {"key": key}}} for key in keys]
    return json.dumps({"Records": records})


def test_an_envelope_changes_neither_key_nor_fingerprint_nor_decimals(consume):
    stack = consume(count)
    stack.send(sns(eventbridge(BODY)), BODY, sns(BODY), eventbridge(BODY))
    assert stack.drain()[0].outcomes == ["committed"] + ["duplicate"] * 3
    assert value(stack) == Decimal("0.10000000000000000001")


def test_attributes_are_the_same_with_and_without_raw_delivery(consume):
    def handler(message: dict, tx):
        store.put(tx, message["id"], tx.message.attributes)

    stack = consume(handler, key="[attribute('tenant'), id]")
    stack.send(sns('{"id": "a"}', tenant="t"))
    stack.send({"id": "b"}, attributes={"tenant": "t"})
    stack.drain()
    assert [item["tenant"] for item in store.items(stack)] == ["t", "t"]


def test_the_envelope_can_give_the_type_and_the_key(onceward):
    consumer = store.consumer("test", type_field="detail_type()")
    consumer.handler(type="Paid", key="event_id()")(count)
    stack = onceward(consumer, items)
    stack.send(eventbridge("{}"), sns(eventbridge("{}")), eventbridge("{}", "Other"))
    assert stack.deliver().outcomes == ["committed", "duplicate", "poison"]


def test_plain_text(consume):
    def handler(text: str, tx):
        store.put(tx, text, {})

    stack = consume(handler, key="@")
    stack.send("héllo {", sns("héllo {"), " 1.50", sns("[" * 2000))
    stack.drain()
    assert {item["pk"] for item in store.items(stack)} == {"héllo {", " 1.50", "[" * 2000}


@pytest.mark.parametrize("key", ["s3.object.key", "message_id()"])
@pytest.mark.parametrize("wrap", [str, sns])
def test_each_s3_record_has_a_receipt_and_the_message_waits_for_all(consume, wrap, key):
    def handler(record: dict, tx):
        name = record["s3"]["object"]["key"]
        if name == "b" and tx.message.receive_count == 1:
            raise Retry
        count({"to": name}, tx)

    stack = consume(handler, key=key)
    stack.send(wrap(s3("a", "b", "c")))
    assert [each.outcomes for each in stack.drain()] == [["failed"], ["committed"]]
    assert [item["n"] for item in store.items(stack)] == [1, 1, 1]
    assert len(receipts(stack)) == 3


def test_the_s3_test_event_reaches_no_handler_however_old(consume):
    stack = consume(count, options={"max_age": timedelta(seconds=1)})
    stack.send(TEST_EVENT, sns(json.dumps(TEST_EVENT)))
    stack.clock.advance(60)
    (invocation,) = stack.drain()
    assert (invocation.outcomes, store.items(stack)) == (["ignored"] * 2, [])
    assert [receipt["discarded"] for receipt in receipts(stack)] == [True, True]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('{"Records": []}', "lacks its key"),
        ("[1]", "should be an object"),
        ('{"id": 1, "n": NaN}', "not finite"),
        ('{"id": 1, "n": 1e999999999}', "400 digits"),
        ('{"id": 1, "n": ' + "9" * 5000 + "}", "400 digits"),
        ('{"id": 1, "n": ' + "[" * 64 + "]" * 64 + "}", "deeper than 64"),
        ("[" * 100_000, "deeper than 64"),
        (s3(*range(1001)), "more than 1000 records"),
        (sns("{}").replace('"MessageAttributes": {}', '"MessageAttributes": [1]'), "malformed"),
    ],
    ids=range(9),
)
def test_what_is_past_a_limit_fails_alone(consume, body, reason):
    stack = consume(count)
    stack.send(body, {"id": "good"})
    invocation = stack.deliver()
    assert invocation.outcomes == ["poison", "committed"]
    assert reason in invocation.results[0].reason


def test_events_from_two_sources_are_not_duplicates(consume):
    stack = consume(count)
    stack.send(*({"id": "e", "source": s, "detail-type": "T", "detail": {"id": 1}} for s in "aab"))
    assert stack.deliver().outcomes == ["committed", "duplicate", "poison"]
