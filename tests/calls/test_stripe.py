"""Calls through a real payment SDK, with its own errors, retries and objects."""

from functools import partial

import pytest
import stripe

from tests.calls.payments import LOST, UNSENT, Shop, serve
from tests.support import ids, value

CLIENTS = {"plain": {}, "threads": {"concurrency": 4}, "async": {"awaits": True, "concurrency": 4}}


@pytest.fixture
def server(monkeypatch):
    yield from serve(monkeypatch)


@pytest.fixture(params=CLIENTS)
def shop(request, onceward, server):
    return partial(Shop, onceward, server, **CLIENTS[request.param])


@pytest.mark.parametrize("retries", [0, 2])
def test_a_decline_that_is_returned_commits(shop, server, retries):
    app = shop(retries=retries)
    app.stock(2)
    app.stack.send({"id": "a", "card": "declined"}, {"id": "b"})
    app.stack.drain()
    assert (app.status(), app.status("b"), server.kept) == ("unpaid", "paid", [500])
    assert value(app.stack, "stock") == 1


@pytest.mark.parametrize("retries", [0, 2])
def test_a_lost_reply_is_asked_for_under_the_same_key(shop, server, retries):
    app, server.mishaps = shop(retries=retries), [LOST]
    app.stack.send(*ids("a"))
    assert len(app.stack.drain()) == (1 if retries else 2)
    assert (app.status(), server.kept, server.keys) == ("paid", [500], server.keys[:1] * 2)


# Each leaves the card charged, and the function raising. The number is of the SDK's own retries.
CHARGED = {
    "a lost reply": (0, [LOST]),
    "then 429": (2, [LOST, 429]),
    "then 409": (2, [LOST, 409, 409]),
    "then 503": (2, [LOST, 503, 503]),
    "then no connection": (2, [LOST, UNSENT, UNSENT]),
    "a reply that is misread": (0, []),
}


def sold_out_meanwhile(shop, server, case, **options):
    retries, mishaps = CHARGED[case]
    app, server.mishaps = shop(retries=retries, **options), list(mishaps)
    if not mishaps:
        app.result_of = lambda payment: payment.id.split("-")[1]
    app.stack.send(*ids("a"))
    assert app.stack.deliver().outcomes == ["failed"]
    assert (server.kept, server.mishaps) == ([500], [])
    app.result_of = lambda payment: payment.id
    app.stock(0)
    return app


@pytest.mark.parametrize("case", CHARGED)
def test_a_charge_in_doubt_is_reported(shop, server, case):
    app = sold_out_meanwhile(shop, server, case)
    app.stack.drain(dead_letters=1)
    [call] = app.stack.dead_letters()[0].calls
    assert (call.provider_key, call.has_result, app.status()) == (server.keys[0], False, None)


@pytest.mark.parametrize("case", CHARGED)
def test_or_refunded_by_an_undo_that_has_the_call(shop, server, case):
    app = sold_out_meanwhile(shop, server, case, undo="call")
    app.stack.drain()
    assert (app.status(), len(server.payments), server.kept) == ("sold out", 1, [])


def test_a_refund_whose_reply_is_lost_is_made_once(shop, server):
    app, server.mishaps = shop(), [None, LOST]
    server.on_payment = lambda: app.stock(0)
    app.stack.send(*ids("a"))
    app.stack.drain()
    assert (app.status(), server.kept, len(server.keys)) == ("sold out", [], 3)


def test_an_error_that_the_handler_catches_does_not_commit(shop, server):
    app, server.mishaps = shop(), [LOST]
    app.catches = stripe.StripeError
    app.stack.send(*ids("a"))
    assert app.stack.deliver().results[0].error_type == "CallInDoubt"
    app.stack.drain()
    assert (app.status(), server.kept) == ("paid", [500])


@pytest.mark.parametrize(("mishaps", "dead"), [([429], 0), ([LOST, 429], 1)])
def test_not_made_speaks_only_of_its_own_try(shop, server, mishaps, dead):
    app, server.mishaps = shop(not_made=stripe.RateLimitError), list(mishaps)
    app.stack.send(*ids("a"))
    while server.mishaps:
        assert app.stack.deliver().outcomes == ["failed"]
        app.stack.clock.advance(3600)
    app.stock(0)
    app.stack.drain(dead_letters=dead)
    assert (app.status(), server.kept) == ((None, [500]) if dead else ("sold out", []))


@pytest.mark.parametrize("retries", [0, 2])
def test_one_unit_two_orders_and_a_dropped_connection(shop, server, retries):
    app, server.mishaps = shop(retries=retries), [LOST]
    app.stack.send(*ids("a", "b"))
    app.stack.drain()
    assert {app.status("a"), app.status("b")} == {"paid", "sold out"}
    assert (len(server.payments), server.kept, value(app.stack, "stock")) == (1, [500], 0)


def test_an_sdks_object_is_asked_for_again_once_the_code_is_fixed(shop, server):
    app = shop()
    app.result_of = lambda payment: payment
    app.stack.send(*ids("a"))
    app.stack.drain(dead_letters=1)
    assert "repeats the call under the same key" in app.stack.dead_letters()[0].reason
    app.result_of = lambda payment: payment.id
    app.stack.redrive()
    app.stack.drain()
    assert (app.status(), server.kept, len(set(server.keys))) == ("paid", [500], 1)
