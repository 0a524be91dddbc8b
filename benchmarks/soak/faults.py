"""The gateway, with conflicts that have no rival and replies that never arrive."""

from __future__ import annotations

import json
import math
import random
from collections import Counter
from pathlib import Path

from benchmarks import model
from benchmarks.gateway import SQS, Gateway
from benchmarks.loopback import Reply
from benchmarks.model import Json

CONFLICTS, LOST_REPLIES = 0.05, 0.02
# Onceward's back-off runs from 15 seconds to over 15 minutes, which no soak can wait for.
HURRY, LONGEST_WAIT = 15, 5


class FaultyGateway(Gateway):
    def __init__(self, ministack_python: Path, seed: int) -> None:
        super().__init__(ministack_python)
        self.injected: Counter[str] = Counter()
        self._rng = random.Random(seed)

    def answer(self, target: str, body: bytes) -> Reply | None:
        reply = super().answer(target, body)
        # Receiving is Lambda's work, and losing that reply would only use up receives.
        if target == SQS + "ReceiveMessage" or self._rng.random() >= LOST_REPLIES:
            return reply
        self.injected["lost replies"] += 1
        if reply and reply[0] == 200 and target.endswith(model.TRANSACTION):
            self.injected["lost replies to a commit"] += 1
        return None

    def contend(self, operation: str, demand: model.Demand, now: float, due: float) -> list[bool]:
        held = super().contend(operation, demand, now, due)
        if operation == model.TRANSACTION and self._rng.random() < CONFLICTS:
            self.injected["injected conflicts"] += 1
            held[self._rng.randrange(len(held))] = True
        return held

    def change_visibility(self, request: Json) -> Reply:
        for entry in request["Entries"]:
            hurried = math.ceil(entry["VisibilityTimeout"] / HURRY)
            entry["VisibilityTimeout"] = min(hurried, LONGEST_WAIT)
        return self.emulate(SQS + "ChangeMessageVisibilityBatch", json.dumps(request).encode())
