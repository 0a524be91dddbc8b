"""Nothing commits on the strength of an item that was read long ago."""

import pytest

from tests.support import ids, inject, items, outside, record, value


def shop(message: dict, tx):
    """Two of these do not fit in one transaction."""
    cart = tx.get(items["cart"])
    for line in range(50):
        tx.put(items[f"{message['id']}{line}"], {})
    if message["id"] == "add":
        tx.add(items["cart"], "pear", 1)
    elif message["id"] == "replace":
        tx.put(items["cart"], {"plum": 1})
    elif message["id"] == "check out":
        tx.put(items["order"], {name: n for name, n in cart.items() if name != "pk"})


@pytest.fixture
def stack(consume):
    stack = consume(shop, fifo=True)
    stack.seed(items, {"pk": "cart", "apple": 1})
    return stack


@pytest.mark.parametrize("fault", ["reply lost", "server error after"])
@pytest.mark.parametrize(
    ("then", "name", "expected"),
    [("check out", "order", {"apple": 1, "pear": 1}), ("replace", "cart", {"plum": 1})],
)
def test_a_write_whose_reply_was_lost_is_seen(stack, fault, then, name, expected):
    stack.inject(fault, "TransactWriteItems")
    stack.send(*ids("add", then))
    stack.drain()
    assert stack.item(items, name) == {"pk": name, **expected}


def test_a_write_that_another_invocation_made_for_a_duplicate_is_seen(stack):
    twin = {"Records": [record(stack, "add", 1)]}
    outside(stack, lambda: stack.invoke("test", twin))
    stack.send(*ids("add", "check out"))
    assert stack.deliver().outcomes == ["duplicate", "committed"]
    assert value(stack, "order", "pear") == 1


def test_a_line_added_after_an_earlier_message_read_the_cart_is_seen(consume):
    def handler(message: dict, tx):
        shop(message, tx)
        if message["id"] == "look":
            stack.seed(items, {"pk": "cart", "apple": 1, "pear": 1})

    stack = consume(handler, fifo=True)
    stack.seed(items, {"pk": "cart", "apple": 1})
    stack.send(*ids("look", "check out"))
    stack.drain()
    assert value(stack, "order", "pear") == 1


def test_an_item_read_whole_does_not_commit_if_it_cannot_be_read_again(stack):
    inject(stack, "server error", "BatchGetItem", times=None)
    stack.send(*ids("check out"))
    assert (stack.deliver().outcomes, stack.item(items, "order")) == (["failed"], None)
