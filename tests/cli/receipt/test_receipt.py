from uuid import UUID

import pytest
from pydantic import BaseModel

from onceward import Consumer, Discard

ID = "6f9619ff-8b86-d011-b42d-00c04fc964ff"


class Tagged(BaseModel):
    id: UUID


@pytest.fixture
def shop(onceward):
    consumer = Consumer("shop")

    def accept(message: dict, tx): ...

    def tagged(message: Tagged, tx): ...

    def junk(message: dict, tx):
        raise Discard("junk")

    consumer.handler(type="placed", key="id")(accept)
    consumer.handler(type="paid", key="id")(accept)
    consumer.handler(type="listed", key="[tenant, id]")(accept)
    consumer.handler(type="named", key="{tenant: tenant, id: id}")(accept)
    consumer.handler(type="tagged", key="id")(tagged)
    consumer.handler(type="junk", key="id")(junk)
    stack = onceward(consumer)
    stack.send(
        {"type": "placed", "id": 1},
        {"type": "paid", "id": "1"},
        {"type": "listed", "tenant": "7", "id": 2},
        {"type": "named", "tenant": "t", "id": 3},
        {"type": "tagged", "id": ID},
        {"type": "junk", "id": "j"},
    )
    stack.drain()
    return stack


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("shop 1", {"placed": 1, "paid": "1"}),
        ("ShopFunction 1 --type paid", {"paid": "1"}),
        ("shop 1 --type placed --no-scan", {"placed": 1}),
        ("shop 7 2", {"listed": ["7", 2]}),
        ('shop ["7",2]', {"listed": ["7", 2]}),
        ("shop id=3 tenant=t", {"named": {"tenant": "t", "id": 3}}),
        (f"shop {ID.upper()}", {"tagged": ID}),
    ],
)
def test_a_key_is_found_as_people_type_it(shop, cli, words, found):
    ran = cli(f"receipt {words} --json")
    assert (ran.code, {row["type"]: row["key"] for row in ran.json}) == (0, found)
    assert all(row["state"] == "committed" and row["committed_at"] for row in ran.json)


def test_no_a_discard_and_a_wrong_name_are_different_answers(shop, cli):
    assert cli("receipt shop 2").code == 1
    assert "discarded" in cli("receipt shop j").out
    wrong = cli("receipt shpo 1")
    assert (wrong.code, "there are: shop" in wrong.err) == (2, True)


def test_a_consumer_with_one_handler_needs_no_scan(onceward, cli):
    consumer = Consumer("shop")

    @consumer.handler(key="id")
    def accept(message: dict, tx): ...

    stack = onceward(consumer)
    [message_id] = stack.send({"id": 5})
    stack.drain()
    assert message_id in cli("receipt shop 5").out
    assert "Scan" not in {request.operation for request in stack.requests}
