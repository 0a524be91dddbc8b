"""An operator who does what a reason says ends with a commit, and with the right money taken."""

import contextlib

import pytest
import stripe

from onceward import Consumer
from tests.calls.payments import DAY, LOST, UNSENT, Shop, serve
from tests.support import ids


@pytest.fixture
def server(monkeypatch):
    yield from serve(monkeypatch)


class Operator:
    def __init__(self, cli, stack):
        self.cli, self.stack = cli, stack

    def reads(self, *advice):
        """The only dead letter's only call, once its reason has been seen to say all this."""
        self.stack.drain(dead_letters=1)
        [letter] = self.cli("dlq list --json").json["dead_letters"]
        self.id = letter["id"]
        assert [words for words in advice if words not in letter["reason"]] == [], letter["reason"]
        [call] = self.cli("dlq show --json", self.id).json["calls"]
        return call

    def redrives(self, decision=None):
        ran = self.cli("dlq redrive --id", self.id, *([f"--calls={decision}"] if decision else []))
        assert ran.code == 0, ran.err
        self.stack.drain()
        assert self.cli("calls list --json").json == []


@pytest.fixture
def begin(onceward, server, cli):
    """An order has had its first receive, with these mishaps at the provider."""

    def first_receive(*mishaps, then=None, **options):
        app, server.mishaps = Shop(onceward, server, **options), list(mishaps)
        if then:
            server.on_payment = lambda: then(app)
        app.stack.send(*ids("a"))
        assert app.stack.deliver().outcomes == ["failed"]
        server.on_payment = lambda: None
        return app, Operator(cli, app.stack)

    return first_receive


def sell_out(app):
    app.stock(0)


def raise_price(app):
    app.stock(1, price=600)


@pytest.mark.parametrize(
    ("mishap", "change", "decision", "status", "kept"),
    [
        (None, sell_out, "kept", "sold out", [500]),
        (None, sell_out, "undone", "sold out", []),
        (None, raise_price, "kept", "paid", [500]),
        (None, raise_price, "undone", "paid", [600]),
        (LOST, sell_out, "kept", "sold out", [500]),
        (LOST, sell_out, "undone", "sold out", []),
        (LOST, raise_price, "undone", "paid", [600]),
    ],
)
def test_a_call_that_a_later_run_disagrees_with(
    begin, server, mishap, change, decision, status, kept
):
    app, operator = begin(mishap, then=change, undo=None)
    call = operator.reads(f"`{decision}`", "onceward calls --help")
    if decision == "undone":
        server.reverse(call["provider_key"])
    operator.redrives(decision)
    assert (app.status(), server.kept) == (status, kept)


def test_registering_an_undo(begin, server):
    app, operator = begin(then=sell_out, undo=None)
    operator.reads("Register an undo")
    app.consumer.undo("charge")(app.refund)
    operator.redrives()
    assert (app.status(), server.kept) == ("sold out", [])


def test_returning_the_providers_answer_as_a_value(onceward, server, cli):
    app = Shop(onceward, server)
    app.returns, app.catches = (), stripe.CardError
    app.stack.send({"id": "a", "card": "declined"})
    (operator := Operator(cli, app.stack)).reads("Catch the error inside the function")
    app.returns = stripe.CardError
    operator.redrives()
    assert (app.status(), server.kept) == ("unpaid", [])


@pytest.mark.parametrize(("left", "status", "kept"), [(1, "paid", [500]), (0, "sold out", [])])
@pytest.mark.parametrize(("mishap", "decision"), [(UNSENT, "repeat"), (LOST, "undone")])
def test_a_call_whose_key_the_provider_has_forgotten(
    begin, server, mishap, decision, left, status, kept
):
    app, operator = begin(mishap, undo="call")
    app.stock(left)
    app.stack.clock.advance(2 * DAY)
    call = operator.reads("over 23 hours", f"`{decision}`")
    assert (call["provider_key"] in server.replies) == (mishap == LOST)
    if mishap == LOST:
        server.reverse(call["provider_key"])
    operator.redrives(decision)
    assert (app.status(), server.kept) == (status, kept)


@pytest.mark.parametrize(("mishap", "decision"), [(UNSENT, "repeat"), (LOST, "undone")])
def test_an_undo_whose_key_the_provider_has_forgotten(begin, server, mishap, decision):
    app, operator = begin(None, mishap, then=sell_out)
    app.stack.clock.advance(2 * DAY)
    call = operator.reads("the undo of", "over 23 hours", f"`{decision}`")
    assert (call["undo_key"] in server.replies) == (mishap == LOST)
    operator.redrives(decision)
    assert (app.status(), server.kept) == ("sold out", [])


def test_an_undo_that_cannot_take_the_result(begin, server):
    app, operator = begin(then=sell_out, undo=None)

    @app.consumer.undo("charge")
    def refund(payment: int, *, idempotency_key):
        raise AssertionError

    call = operator.reads("cannot take its result", "`undone`")
    server.reverse(call["provider_key"])
    operator.redrives("undone")
    assert (app.status(), server.kept) == ("sold out", [])


def test_a_call_in_a_savepoint_that_is_rolled_back(onceward, cli):
    consumer, made = Consumer("shop"), []

    def book(*, idempotency_key):
        made.append(idempotency_key)

    @consumer.handler(key="id")
    def handler(message: dict, tx):
        with contextlib.suppress(KeyError), tx.savepoint():
            tx.call("book", book)
            raise KeyError

    stack = onceward(consumer, max_receives=2)
    stack.send(*ids("a"))
    (operator := Operator(cli, stack)).reads("rolled back", "`kept`")
    operator.redrives("kept")
    assert len(made) == 1
