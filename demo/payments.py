"""A stand-in for a payment provider, on loopback, that honours idempotency keys.

Run it alone with `python -m demo.payments [PORT]`.
"""

from __future__ import annotations

import argparse
import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from pydantic import BaseModel, PositiveInt, ValidationError

DECLINED_CARD = "tok_declined"

Reply = tuple[HTTPStatus, dict[str, Any]]


class Charge(BaseModel):
    card_token: str
    cents: PositiveInt


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # the default of 5 makes concurrent callers wait a second to connect


class PaymentServer:
    """POST a charge to `url`, or nothing to `url`/ID/refund. GET lists the charges made.

    It serves inside a `with` block.
    """

    def __init__(self, port: int = 0) -> None:
        self.charges: dict[str, Charge] = {}  # by charge id: the money that was really taken
        self.refunds: dict[str, str] = {}  # each refunded charge's id, with the refund's key
        self.requests: list[str] = []  # the idempotency key of every request
        self.down = False  # answer 503
        self.limited = 0  # answer this many requests with 429
        self.retry_after = "1"
        self.before_reply: Callable[[], None] = lambda: None  # where a test kills the caller
        self._answered: dict[str, tuple[Charge, Reply]] = {}
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", port), _handler_for(self))
        self.url = f"http://127.0.0.1:{self._http.server_port}/charges"

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._http.shutdown()
        self._http.server_close()

    def post(self, path: str, key: str, body: bytes) -> Reply:
        with self._lock:
            self.requests.append(key)
            if self.down:
                return HTTPStatus.SERVICE_UNAVAILABLE, {"error": "try again later"}
            if self.limited:
                self.limited -= 1
                return HTTPStatus.TOO_MANY_REQUESTS, {"error": "slow down"}
            if not key:
                return HTTPStatus.BAD_REQUEST, {"error": "the Idempotency-Key header is missing"}
            if refund := re.fullmatch(r"/charges/([^/]+)/refund", path):
                return self._refund(key, refund[1])
            if path == "/charges":
                return self._charge(key, body)
            return HTTPStatus.NOT_FOUND, {"error": "post to /charges or /charges/ID/refund"}

    def _charge(self, key: str, body: bytes) -> Reply:
        try:
            charge = Charge.model_validate_json(body)
        except ValidationError:
            return HTTPStatus.BAD_REQUEST, {"error": "send JSON with card_token and cents"}
        if key not in self._answered:
            self._answered[key] = charge, self._take(charge)
        first, reply = self._answered[key]
        if charge != first:
            return HTTPStatus.CONFLICT, {"error": "this key was used for another charge"}
        return reply

    def _refund(self, key: str, charge_id: str) -> Reply:
        if charge_id not in self.charges:
            return HTTPStatus.NOT_FOUND, {"error": "there is no such charge"}
        if key in self._answered:
            return HTTPStatus.CONFLICT, {"error": "this key was used for a charge"}
        if self.refunds.setdefault(charge_id, key) != key:
            return HTTPStatus.CONFLICT, {"error": "this charge was refunded under another key"}
        return HTTPStatus.CREATED, {"refunded": charge_id}

    def _take(self, charge: Charge) -> Reply:
        if charge.card_token == DECLINED_CARD:
            return HTTPStatus.PAYMENT_REQUIRED, {"error": "card declined"}
        charge_id = f"ch_{len(self.charges) + 1}"
        self.charges[charge_id] = charge
        return HTTPStatus.CREATED, {"charge_id": charge_id}


def _handler_for(server: PaymentServer) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = server.post(self.path, self.headers.get("Idempotency-Key", ""), body)
            server.before_reply()
            self.reply(*reply)

        def do_GET(self) -> None:
            charges = server.charges.copy()
            listed = {
                name: charge.model_dump() | {"refunded": name in server.refunds}
                for name, charge in charges.items()
            }
            self.reply(HTTPStatus.OK, listed)

        def reply(self, status: HTTPStatus, body: dict[str, Any]) -> None:
            with suppress(ConnectionError):  # the caller may have died meanwhile
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                if status is HTTPStatus.TOO_MANY_REQUESTS:
                    self.send_header("Retry-After", server.retry_after)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_: Any) -> None:
            pass

    return Handler


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A payment API for local runs.")
    parser.add_argument("port", type=int, nargs="?", default=8402)
    port = parser.parse_args().port
    try:
        payments = PaymentServer(port)
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on port {port}: {error}")
    with payments, suppress(KeyboardInterrupt):
        print(f"Use --parameter PaymentApiUrl={payments.url}", flush=True)
        print(f"The card {DECLINED_CARD} is declined. Ctrl-C stops the server.", flush=True)
        threading.Event().wait()
