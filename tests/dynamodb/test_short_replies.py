"""DynamoDB cuts its reply to a batch read short when the items are large."""

import json

from onceward import Table
from onceward.local import Response

pages = Table("pages", key="book", sort_key="page")


def three_at_a_time(request, send):
    reply, asked = json.loads(send().body), request.params["RequestItems"]["pages"]
    if left := asked["Keys"][3:]:
        unread = [key["page"] for key in left]
        rows = [row for row in reply["Responses"]["pages"] if row["page"] not in unread]
        reply["Responses"]["pages"] = rows
        reply["UnprocessedKeys"] = {"pages": asked | {"Keys": left}}
    return Response.of(reply)


def test_large_items_of_one_partition_are_all_read(consume):
    names = list(map(str, range(36)))

    def handler(message: dict, tx):
        for name in names:
            tx.add(pages["b", name], "reads", 1)
        tx.call("print", lambda idempotency_key: None)  # all its items are read before a call

    stack = consume(handler, pages)
    stack.seed(pages, *({"book": "b", "page": name, "reads": 0} for name in names))
    stack.inject(
        three_at_a_time,
        "BatchGetItem",
        times=None,
        when=lambda request: "pages" in request.params["RequestItems"],
    )
    stack.send({"id": "a"})
    assert stack.deliver().outcomes == ["committed"]
    assert [page["reads"] for page in stack.items(pages)] == [1] * len(names)
