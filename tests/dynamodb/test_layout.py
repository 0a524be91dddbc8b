"""The setting itself: what it accepts, and that it translates both ways."""

import pytest

from onceward._stores.dynamodb.api import layout
from onceward.errors import SetupError

OWN = "own_table=true, key_attr=pk, sort_key_attr=sk, expiry_attr=ttl"
RECEIPT = "orders#" + "a" * 32


def parse(text):
    return layout.of({layout.VARIABLE: text})


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff key_attr = pk,\r\n\r\n sort_key_attr='sk',expiry_attr=\"ttl\" own_table=True,\n",
        OWN + ", status_attr=onceward_status",
    ],
)
def test_spelling_does_not_matter(text):
    assert parse(text).text == OWN


@pytest.mark.parametrize("text", ["", " \n", "key_attr=id, own_table=false"])
def test_the_default_changes_nothing(text):
    record = {"id": RECEIPT, "status": "COMPLETED", "committed_at": 1}
    assert parse(text).stored(record) == record


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("pk", "expected name=value"),
        ("key_attr= sort_key_attr=sk", "expected name=value"),
        ("sort_key=sk", "try sort_key_attr"),
        ("key_attr=a, key_attr=b", "one value"),
        ("sort_key_attr=sk, static_pk_value=None", "one value"),
        ("sort_key_attr=sk", "own_table=true"),
        ("static_pk_value=x", "goes with sort_key_attr"),
        ("sort_key_attr=sk, static_pk_value=onceward:x", "cannot begin"),
        ("sort_key_attr=id, own_table=true", "another use"),
        ("data_attr=status", "another use"),
        ("data_attr=onceward_calls", "another use"),
        ("expiry_attr=outbox", "another use"),
        ("own_table=yes", "true or false"),
        ("a" * 5000, "over 4096"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_setting_is_refused(text, words):
    with pytest.raises(SetupError, match=f"IDEMPOTENCY_LAYOUT: .*{words}"):
        parse(text)


@pytest.mark.parametrize("record_id", [RECEIPT, "onceward:failure#1"])
@pytest.mark.parametrize(
    "text",
    [
        OWN,
        "own_table=true",
        "key_attr=name, status_attr=data, data_attr=status",
        "sort_key_attr=time, static_pk_value='a b', expiry_attr=committed_at",
    ],
)
def test_a_record_comes_back_whole(text, record_id):
    one = parse(text)
    names = ("status", "data", "expiration", "name", "time", "committed_at", "outbox")
    record = {"id": record_id} | {name: f"the {name}" for name in names}
    stored = one.stored(record)
    assert one.record(one.id_of(stored), stored) == record
    assert parse(one.text) == one
