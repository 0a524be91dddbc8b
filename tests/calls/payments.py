"""A shop that uses the real `stripe` package, and the server on loopback that it talks to."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import stripe

from onceward import ConditionFailed, Consumer
from tests.support import items, value

DAY = 86400
LOST = "lost"  # the work is done, and the connection closes with no reply
UNSENT = "unsent"  # the connection closes before any work


def _error(status, kind):
    return status, {"error": {"type": kind, "message": "from the test server"}}


class Server(ThreadingHTTPServer):
    """For a day it repeats its reply to a key, and refuses that key with other parameters.

    Each request takes the next of `mishaps`: LOST, UNSENT, a status that it gets instead of any
    work, or None.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock = threading.Lock()
        self.mishaps, self.keys, self.replies = [], [], {}
        self.payments, self.refunded = {}, []  # cents by id; ids
        self.on_payment = lambda: None

    @property
    def kept(self):
        assert len(set(self.refunded)) == len(self.refunded)
        return [cents for id, cents in self.payments.items() if id not in self.refunded]

    def answer(self, path, key, form):
        self.keys.append(key)
        mishap = self.mishaps.pop(0) if self.mishaps else None
        if mishap == UNSENT:
            return None
        if isinstance(mishap, int):
            return _error(mishap, "api_error")
        if key not in self.replies or self.replies[key][0] < time.time() - DAY:
            self.replies[key] = time.time(), form, self._work(path, form)
        _, first_form, reply = self.replies[key]
        if form != first_form:
            return _error(400, "idempotency_error")
        return None if mishap == LOST else reply

    def _work(self, path, form):
        if path == "/v1/refunds":
            self.refunded.append(form["payment_intent"])
            return 200, {"object": "refund", "id": f"re_{len(self.refunded)}"}
        if form["payment_method"] == "declined":
            return _error(402, "card_error")
        self.payments[id := f"pi_{len(self.payments)}"] = int(form["amount"])
        self.on_payment()
        return 200, {"object": "payment_intent", "id": id}

    def reverse(self, key):
        """What an operator does in the provider's dashboard."""
        self.refunded.append(self.replies[key][2][1]["id"])


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        with self.server.lock:
            reply = self.server.answer(self.path, self.headers["Idempotency-Key"], form)
        if reply:
            body = json.dumps(reply[1]).encode()
            self.send_response(reply[0])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def serve(monkeypatch):
    monkeypatch.setattr(stripe, "enable_telemetry", False)
    monkeypatch.setattr(stripe.HTTPClient, "INITIAL_DELAY", 0)
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


class Shop:
    """One unit in stock, at 500 cents. A test changes the attributes where a team would deploy.

    `undo` is None, "result", or "call" for an undo that has call=.
    """

    def __init__(self, onceward, server, *, awaits=False, retries=0, undo="result", **options):
        self.api = stripe.StripeClient(
            "sk_test_fake",
            base_addresses={"api": f"http://127.0.0.1:{server.server_port}"},
            max_network_retries=retries,
            http_client=stripe.HTTPXClient(verify_ssl_certs=False) if awaits else None,
        ).v1
        self.result_of = lambda payment: payment.id
        self.returns, self.catches = stripe.CardError, ()  # in the function; in the handler
        self.consumer = Consumer("shop", **options)
        self.consumer.handler(key="id")(self.sell_async if awaits else self.sell)
        charge, refund = (self.pay_async, self.refund_async) if awaits else (self.pay, self.refund)
        if undo:
            self.consumer.undo("charge", call=charge if undo == "call" else None)(refund)
        self.stack = onceward(self.consumer, items, max_receives=3)
        self.stock(1)

    def stock(self, left, price=500):
        self.stack.seed(items, {"pk": "stock", "n": left}, {"pk": "price", "n": price})

    def status(self, id="a"):
        return value(self.stack, id, "status")

    def pay(self, card, cents, *, idempotency_key):
        try:
            return self.result_of(
                self.api.payment_intents.create(*_payment(card, cents, idempotency_key))
            )
        except self.returns:
            return None

    async def pay_async(self, card, cents, *, idempotency_key):
        create = self.api.payment_intents.create_async
        try:
            return self.result_of(await create(*_payment(card, cents, idempotency_key)))
        except self.returns:
            return None

    def refund(self, payment, *, idempotency_key):
        if payment:
            self.api.refunds.create(*_refund(payment, idempotency_key))

    async def refund_async(self, payment, *, idempotency_key):
        if payment:
            await self.api.refunds.create_async(*_refund(payment, idempotency_key))

    def sell(self, order: dict, tx):
        if _reserve(order, tx):
            cents = int(tx.get(items["price"])["n"])
            try:
                payment = tx.call("charge", self.pay, order.get("card", "visa"), cents)
            except self.catches:
                payment = None
            _book(order, payment, tx)

    async def sell_async(self, order: dict, tx):
        if _reserve(order, tx):
            cents = int((await tx.get(items["price"]))["n"])
            try:
                payment = await tx.call("charge", self.pay_async, order.get("card", "visa"), cents)
            except self.catches:
                payment = None
            _book(order, payment, tx)


def _payment(card, cents, key):
    return {"payment_method": card, "amount": cents, "currency": "usd"}, {"idempotency_key": key}


def _refund(payment, key):
    return {"payment_intent": payment}, {"idempotency_key": key}


def _reserve(order, tx):
    try:
        tx.add(items["stock"], "n", -1, floor=0)
    except ConditionFailed:
        tx.put(items[order["id"]], {"status": "sold out"})
        return False
    return True


def _book(order, payment, tx):
    if not payment:
        tx.add(items["stock"], "n", 1)
    tx.put(items[order["id"]], {"status": "paid" if payment else "unpaid"})
