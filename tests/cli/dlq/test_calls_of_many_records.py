"""A dead letter of many records lists the calls of them all."""

import json

import pytest
from pydantic import BaseModel

from onceward import Consumer
from onceward._core import loop
from onceward._core.pace import Pace
from onceward._core.stored import failure_records
from onceward.local import StackError


class Payroll:
    """Each bad record makes a call and then fails."""

    def __init__(self, onceward, total, bad, **settings):
        self.paid, self.broken, self.before = set(), True, lambda record, tx: None
        consumer = Consumer("payroll", decode=json.loads)
        consumer.handler(key="id")(self.handle)
        self.stack = onceward(consumer, max_receives=2, **settings)
        [self.letter] = self.stack.send([{"id": n, "bad": n >= total - bad} for n in range(total)])

    def pay(self, *, idempotency_key):
        self.paid.add(idempotency_key)

    def handle(self, record: dict, tx):
        self.before(record, tx)
        if record["bad"] and self.broken:
            tx.call("pay", self.pay)
            raise ValueError

    def listed(self):
        return {call.provider_key for call in self.stack.dead_letters()[0].calls}


@pytest.mark.slow
def test_all_are_listed_and_settled_without_a_scan(onceward, cli):
    app = Payroll(onceward, 300, 150)
    app.stack.drain(dead_letters=1)
    assert (len(app.paid), app.listed()) == (150, app.paid)
    shown = cli("dlq show", app.letter).out
    assert all(key in shown for key in app.paid)
    assert "calls list" not in shown
    assert len(cli("dlq redrive --json --calls kept --id", app.letter).json["calls"]) == 150
    assert "Scan" not in {request.operation for request in app.stack.requests}
    app.broken = False
    assert app.stack.drain()[-1].outcomes == ["committed"]


def test_so_are_those_that_only_an_earlier_receive_reached(onceward, monkeypatch):
    monkeypatch.setattr(loop, "WINDOW", 8)  # so that records are opened a few at a time
    app, ran = Payroll(onceward, 60, 60), []
    app.stack.deliver()
    app.before = lambda record, tx: ran.append(record)
    monkeypatch.setattr(Pace, "over", property(lambda _: len(ran) >= 3))  # time runs out
    app.stack.drain(dead_letters=1)
    assert (len(ran) < 8, app.stack.dead_letters()[0].record["attempt"]) == (True, 2)
    assert (len(app.paid), app.listed()) == (60, app.paid)


def test_and_those_of_a_record_that_a_deploy_has_stopped_parsing(onceward):
    consumer, refused = Consumer("payroll", decode=json.loads), []

    class Line(BaseModel):
        id: int

        def model_post_init(self, _):
            if self.id in refused:
                raise ValueError

    @consumer.handler(key="id")
    def handle(line: Line, tx):
        tx.call("pay", lambda idempotency_key: None)
        raise KeyError

    stack = onceward(consumer, max_receives=2)
    stack.send([{"id": 1}, {"id": 2}])
    stack.deliver()
    refused.append(1)
    stack.drain(dead_letters=1)
    assert len(stack.dead_letters()[0].calls) == 2


@pytest.mark.slow
def test_a_record_that_has_committed_since_makes_room(onceward):
    app = Payroll(onceward, 150, 150)
    app.stack.deliver()

    def handle(record, tx):
        app.broken = record["id"] == 0
        if not app.broken:
            tx.call("pay", app.pay)

    app.before = handle
    app.stack.drain(dead_letters=1)
    [letter] = app.stack.dead_letters()
    assert (len(letter.calls), len(letter.record["receipts"]) < 50) == (1, True)


@pytest.mark.slow
def test_past_what_an_item_holds_it_points_to_the_command_that_finds_them(
    onceward, cli, monkeypatch
):
    monkeypatch.setattr(failure_records, "RECEIPT_BYTES", 2000)
    app = Payroll(onceward, 40, 40)
    app.stack.drain(dead_letters=1)
    assert 20 < len(app.listed()) < 40
    assert app.stack.dead_letters()[0].record["receipts_cut"] is True  # as format version 3 has it
    assert "onceward calls list" in cli("dlq show", app.letter).out
    assert "onceward calls list" in cli("dlq list").out
    with pytest.raises(StackError, match="settle_calls"):
        app.stack.redrive(calls="kept")
    assert "onceward calls list" in cli("dlq redrive --calls kept --id", app.letter).err
    assert app.stack.waiting() == []
    assert 0 < len(rest := cli("calls list --json").json) < 20
    assert cli("calls settle --as kept", *(f"--receipt={row['receipt']}" for row in rest)).code == 0
    assert cli("dlq redrive").code == 0
    app.broken = False
    assert app.stack.drain()[-1].outcomes == ["committed"]


@pytest.mark.parametrize("prefix", ["a", "é" * 400])
def test_the_most_that_is_kept_fits_in_an_item(onceward, prefix):
    named = {f"{prefix}#{n:032}": "f" * 32 for n in range(10_000)}
    kept = failure_records.fitting(named)
    record = failure_records.FailureRecord(
        "m", "shop", "failed", 1, 0, reason="r" * 4000, receipts=kept, progress="p" * 23_000
    )
    stack = onceward(Consumer("shop"))
    stack.seed("idempotency", record.to_item())
    assert 300_000 < len(json.dumps(kept, ensure_ascii=False).encode()) < 380_000
