"""Rule 8: a message that ends the process goes alone."""

import pytest

from onceward import Retry
from tests.scenarios.test_process_killers import drain_together
from tests.support import append, ids, operations, stored


@pytest.mark.slow
@pytest.mark.parametrize("way", ["exit", "segfault", "memory", "block"])
def test_one_of_ten_really_ends_the_process(onceward, way):
    parameters = {"Timeout": 2 if way == "block" else 30}
    stack = onceward("tests/core/deadly/template.yaml", parameters=parameters, processes=True)
    stack.send(*ids(*"abcd"), {"id": "killer", "dies": way}, *ids(*"efghi"))
    invocations = drain_together(stack, 1)
    (letter,) = stack.dead_letters()
    assert (letter.json["id"], letter.record["error_type"]) == ("killer", "ProcessDied")
    assert sorted(stack.item("Items", "log")["ids"]) == list("abcdefghi")
    assert [each.killed for each in invocations] == [True] * 4 + [False]


def test_an_ordinary_retry_pays_for_no_mark(consume):
    def handler(message: dict, tx):
        if tx.message.receive_count == 1:
            raise Retry

    stack = consume(handler)
    stack.send(*ids("a"))
    assert "BatchWriteItem" not in operations(drain_together(stack, 0)[-1])


def test_marks_are_taken_back(consume):
    stack = consume(append)
    stack.inject("killed before", "TransactWriteItems")
    stack.send(*ids(*"abc"))
    assert operations(drain_together(stack, 0)[-1]).count("BatchWriteItem") == 4
    assert all(item["id"].startswith("test#") for item in stored(stack))
