"""A payment provider on loopback. It takes its time, and charges once for each key."""

from __future__ import annotations

import json
import threading
import time
from collections import Counter

from benchmarks.loopback import Headers, Reply, Server
from benchmarks.model import Json


class Provider(Server):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds, self._lock = seconds, threading.Lock()
        self.charges: dict[str, Json] = {}  # and refunds, by the reference that each was given
        self.requests: Counter[str] = Counter()  # by payer

    def respond(self, headers: Headers, body: bytes) -> Reply | None:
        due = time.monotonic() + self._seconds
        reference, charge = "ch_" + headers[b"idempotency-key"].decode(), json.loads(body)
        with self._lock:
            self.requests[charge["payer"]] += 1
            first = self.charges.setdefault(reference, charge)
        time.sleep(max(due - time.monotonic(), 0))
        if first != charge:
            return 422, b'{"error": "the key was used for another charge"}'
        return 200, json.dumps({"reference": reference}).encode()
