"""Messages as they really arrive."""

from tests.scenarios.test_arriving import sns
from tests.support import items


def test_a_binary_attribute_of_a_notification_arrives_as_bytes(consume):
    def handler(message: dict, tx):
        tx.put(items[message["id"]], tx.message.attributes)

    stack = consume(handler)
    stack.send(sns('{"id": "a"}', raw="YQ==").replace('"String"', '"Binary"'))
    stack.drain()
    assert stack.item(items, "a")["raw"] == b"a"
