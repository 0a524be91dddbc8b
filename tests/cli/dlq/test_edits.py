"""Redriving a dead letter with a corrected body."""

import json
import os
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from onceward import Consumer, Poison
from onceward.cli.dlq.edits import difference
from tests.support import items, value


class Order(BaseModel):
    id: int
    cents: int = 1
    address: str = "ok"


class Aliased(Order):
    id: int = Field(alias="orderId")


@pytest.fixture
def shop(onceward):
    """Opens a stack with these dead letters. An address of "?" fails after the charge."""

    def open_shop(*bodies, before=(), model=Order, key="id", **settings):
        consumer, charges = Consumer("shop"), []

        def order(message, tx):
            if message.cents > 1:
                tx.call("charge", lambda n, idempotency_key: charges.append(n), message.cents)
            if message.address == "?":
                raise Poison("no such address")
            tx.add(items["total"], "n", message.cents, create=True)

        order.__annotations__["message"] = model
        consumer.handler(key=key)(order)
        stack = onceward(consumer, items, max_receives=1, **settings)
        stack.send(*before)
        stack.drain()
        stack.ids, stack.charges = stack.send(*bodies), charges
        stack.drain(dead_letters=len(bodies))
        return stack

    return open_shop


@pytest.fixture
def edit(cli):
    def run(stack, body, *words):
        text = body if isinstance(body, str) else json.dumps(body)
        return cli("dlq redrive --body - --id", stack.ids[0], *words, stdin=text)

    return run


def test_an_edit_is_shown_and_sent_as_typed_and_the_original_is_kept(shop, edit, tmp_path):
    stack = shop('{"id": 1, "cents": "one"}')
    fixed = '{"id": 1, "cents": 1, "tax": 0.50}'
    assert '-  "cents": "one"\n+  "cents": 1,' in edit(stack, fixed, "--dry-run").out
    assert (stack.waiting(), list(tmp_path.iterdir())) == ([], [])
    assert (edit(stack, f"\ufeff{fixed}\r\n").code, stack.waiting()) == (0, [fixed])
    [saved] = tmp_path.iterdir()
    assert json.loads(saved.read_text())["body"] == '{"id": 1, "cents": "one"}'
    stack.drain()
    assert value(stack) == 1


def test_an_export_can_be_corrected_and_handed_back(shop, cli):
    stack = shop({"id": 1, "address": "?"}, {"address": "?"}, "{'id': 3}", {"id": "stays"})
    lines = {one["id"]: one for one in map(json.loads, cli("dlq export").out.splitlines())}
    bodies = [{"id": 10}, '{"id": 2}', {"id": 3}]
    edits = [lines[key] | {"body": body} for key, body in zip(stack.ids, bodies, strict=False)]
    Path("edits.jsonl").write_text("\n".join(map(json.dumps, edits)))
    done = cli("dlq redrive --edits edits.jsonl --json").json["edits"]
    assert [done[key]["changes_key"] for key in stack.ids[:3]] == [True, False, False]
    stack.drain(dead_letters=1)
    assert value(stack) == 3


@pytest.mark.parametrize(
    "letter", [{"id": 1, "address": "reused"}, {"id": "1", "cents": "does not parse"}]
)
def test_a_letter_whose_key_has_a_receipt_is_not_given_another(shop, edit, letter):
    stack = shop(letter, before=[{"id": 1}])
    ran = edit(stack, {"id": 2})
    assert (ran.code, stack.waiting(), "has a receipt" in ran.err) == (1, [], True)


def test_a_letter_with_no_failure_record_is_not_edited(shop, edit):
    stack = shop(before=[{"id": 1}])
    stack.ids = stack.send({"id": 1}, to="DeadLetters")
    assert (edit(stack, {"id": 2}).code, stack.waiting()) == (1, [])


def test_a_letter_that_has_called_must_keep_its_key(shop, edit):
    stack = shop({"id": "1", "cents": 5, "address": "?"})
    for words in ([], ["--calls", "kept"]):
        assert "may change its key" in edit(stack, {"id": "2", "cents": 5}, *words).err
    assert [call.state for call in stack.dead_letters()[0].calls] == ["made"]
    assert edit(stack, {"id": "1", "cents": 5}).code == 0
    stack.drain()
    assert (stack.charges, value(stack)) == ([5], 5)


def test_a_call_that_release_1_made_counts_too(shop, edit):
    stack = shop({"id": 1, "address": "?"})
    [receipt] = stack.dead_letters()[0].record["receipts"]
    stack.seed("idempotency", {"id": f"{receipt}#call#{'0' * 32}", "status": "COMPLETED"})
    assert (edit(stack, {"id": 2}).code, edit(stack, {"id": 1}).code) == (1, 0)


def test_a_key_that_only_the_model_can_find_counts_as_changed(shop, edit):
    stack = shop({"id": 7, "orderId": 1, "cents": 5, "address": "?"}, model=Aliased)
    fixed = {"id": 7, "orderId": 2, "cents": 5}
    assert (edit(stack, fixed).code, edit(stack, fixed, "--calls", "undone").code) == (1, 0)


def test_only_the_records_that_did_not_commit_may_be_edited(shop, edit):
    def records(*fields):
        return {"Records": [{"eventSource": "aws:s3"} | each for each in fields]}

    stack = shop(records({"id": 1}, {"id": "two"}))
    assert edit(stack, records({"id": 3}, {"id": 2})).code == 1
    assert edit(stack, records({"id": 1}, {"id": 2})).code == 0
    stack.drain()
    assert value(stack) == 2


def test_nothing_is_sent_unless_it_is_json_and_the_original_is_on_disk(shop, edit, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    stack = shop({"id": "x"})
    assert edit(stack, '{"id": 1').code == 1
    monkeypatch.setattr(os, "fsync", full)
    assert (edit(stack, {"id": 1}).code, stack.waiting()) == (2, [])


@pytest.mark.parametrize(
    "line", ['{"id": "b"}', '{"id": "a", "body": 2}', '{"id": "b", "body": "\\ud800"}', "{"]
)
def test_a_bad_line_is_named_before_anything_is_read(cli, line):
    ran = cli("dlq redrive --edits -", stdin='{"id": "a", "body": 1}\n' + line)
    assert (ran.code, "line 2" in ran.err) == (2, True)


def test_a_long_body_shows_only_the_part_that_changed():
    old, new = [0] * 5000, [0] * 2500 + [1] + [0] * 2499
    assert difference(json.dumps(old), json.dumps(new))[1:] == ["-  0,", "+  1,"]
