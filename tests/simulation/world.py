"""Plays a scenario with the real consumer on the local stack, and writes down what happens.

Requests are served one at a time and time moves only when it is told to, so a run repeats exactly.
Another invocation or writer gets its turn just before one of the requests.
"""

import json
import logging
import random
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from unittest.mock import patch

import time_machine
from botocore.exceptions import ClientError, ReadTimeoutError

from onceward import Consumer, Table
from onceward._aws import sdk, threads
from onceward._dynamodb import packing, registry, wire
from onceward._engine import loop
from onceward.local import LocalStack, Response, faults
from onceward.local.services import tables
from tests.simulation import model, programs
from tests.simulation.scenarios import MAX_RECEIVES, RIVALS
from tests.support import unrecorded

THINGS, PARTS = Table("things", key="pk"), Table("parts", key="pk", sort_key="sk")
ITEMS = {"A": THINGS["a"], "B": THINGS["b"], "C": PARTS["a", "c"]}
RECEIPTS = "idempotency"
START, TIMEOUT = 1_800_000_000, 30
MAX_REQUESTS = 400  # of one invocation: beyond this it is going round in circles


@dataclass(eq=False)
class Receive:
    """One invocation. `start` and `end` are positions in the list of steps."""

    counts: dict  # each message's number, and how often it has been received
    start: int
    invocation: object
    end: int | None = None
    acknowledged: dict = field(default_factory=dict)  # each number, and the position at the time
    calls: list = field(default_factory=list)  # (key, name, idempotency key)
    upsets: list = field(default_factory=list)
    burst: tuple = (None, None, 0)  # a fault, its operation, and how many more times it strikes

    @property
    def mishaps(self):
        return [kind for kind in self.upsets if kind not in RIVALS]


@dataclass
class Receipt:
    number: int
    discarded: bool
    published: list


@dataclass
class Step:
    """An atomic write. `by` is None for a writer outside Onceward."""

    by: Receive | None
    state: dict  # afterwards
    receipts: list = field(default_factory=list)
    late: bool = False


class _Inline:
    def submit(self, function, *args):
        future = Future()
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)
        return future


class World:
    def __init__(self, scenario):
        self.scenario = scenario
        self.steps, self.receives = [], []
        self.dead, self.published = [], []
        self._numbers, self._running, self._late = {}, [], []
        self._counts, self._monotonic, self._direct = Counter(), 0.0, False

    def play(self):
        with self._opened() as self.stack:
            for name, attributes in self.scenario.items.items():
                self._store(name, attributes)
            self.steps.append(Step(None, self._state()))
            for number, message in enumerate(self.scenario.messages):
                body = {"key": message.key, "code": message.code}
                self._numbers[self.stack.send(body, group=message.group)[0]] = number
            self.stack.inject(
                self._meet, function="sim", times=None, when=lambda _: not self._direct
            )
            self.stack.drain()
            self._land(float("inf"))
            self.stack.drain()
            self.dead = [self._numbers[letter.id] for letter in self.stack.dead_letters()]
            self.published = [message.body for message in self.stack.published()]
        return self

    @contextmanager
    def _opened(self):
        with ExitStack() as undo:
            undo.enter_context(patch.dict("os.environ", IDEMPOTENCY_TABLE=RECEIPTS))
            undo.enter_context(patch.object(sdk, "_pool", _Inline()))
            # Upsets aim at requests by number, so the cold start's check must make none.
            undo.enter_context(patch.object(registry, "update", unrecorded))
            undo.enter_context(patch.object(threads, "start", lambda job: job()))
            if self.scenario.cramped:
                undo.enter_context(patch.object(packing, "MAX_ACTIONS", 4))
                undo.enter_context(patch.object(loop, "WINDOW", 6))
            undo.enter_context(patch.object(random, "random", random.Random(0).random))
            undo.enter_context(patch.object(time, "monotonic", self._tick))
            logging.disable()  # pytest would print every run's logs under a failure
            undo.callback(logging.disable, logging.NOTSET)
            wall = undo.enter_context(time_machine.travel(START, tick=False))
            stack = LocalStack.around(
                self._function(),
                *(THINGS, PARTS, programs.OUT),
                fifo=self.scenario.fifo,
                batch_size=self.scenario.batch_size,
                max_receives=MAX_RECEIVES,
                timeout=TIMEOUT,
            )
            # In exact binary fractions: rounding can make a message due and not due, for ever.
            stack.clock.advance = lambda seconds: wall.shift((int(max(seconds, 0) * 8) + 1) / 8)
            yield undo.enter_context(stack)

    def _tick(self):
        self._monotonic += 1e-5  # so that even a loop that makes no request meets its deadline
        return self._monotonic

    def _function(self):
        consumer = Consumer("sim")

        def remote(key: str, name: str, idempotency_key: str) -> str:
            self._running[-1].calls.append((key, name, idempotency_key))
            return model.answer(key, name)

        def die():
            self._running[-1].upsets.append("killer")
            raise faults.Killed

        @consumer.handler(key="key")
        def handle(message: dict, tx):
            programs.run(message["key"], message["code"], tx, ITEMS | {"die": die}, remote)

        def function(event, context):
            counts = {
                self._numbers[each["messageId"]]: int(each["attributes"]["ApproximateReceiveCount"])
                for each in event["Records"]
            }
            receive = Receive(counts, len(self.steps), self.stack.invocations[-1])
            self.receives.append(receive)
            self._running.append(receive)
            try:
                response = consumer(event, context)
                failed = {failure["itemIdentifier"] for failure in response["batchItemFailures"]}
                self._acknowledge(receive, lambda record: record["messageId"] not in failed)
                return response
            finally:
                self._running.pop().end = len(self.steps)
                self.stack.clock.advance(0)

        function.name = "sim"
        return function

    def _acknowledge(self, receive, chosen):
        for record in filter(chosen, receive.invocation.event["Records"]):
            receive.acknowledged.setdefault(self._numbers[record["messageId"]], len(self.steps))

    def _meet(self, request, send):
        """Every request of the consumer comes through here."""
        receive = self._running[-1]
        if len(receive.invocation.requests) > MAX_REQUESTS:
            raise faults.Killed
        self._monotonic += 0.01
        self._counts["request"] += 1
        now = {("request", self._counts["request"])}
        if request.operation == "TransactWriteItems":
            self._counts["commit"] += 1
            now.add(("commit", self._counts["commit"]))
        self._land(self._counts["request"])

        def serve():
            response = send()
            if request.operation == "DeleteMessageBatch":
                handles = {entry["ReceiptHandle"] for entry in request.params["Entries"]}
                self._acknowledge(receive, lambda record: record["receiptHandle"] in handles)
            elif request.service == "dynamodb" and request.writes:
                self._note(receive, request.params if response.status == 200 else {})
            return response

        reply = None
        for upset in self.scenario.upsets:
            if (upset.at, upset.nth) in now and faults.can_meet(request, upset.kind):
                # Time passes for every invocation that is under way.
                for each in self._running if upset.kind in ("stall", "successor") else [receive]:
                    each.upsets.append(upset.kind)
                if upset.kind in faults.FAULTS:
                    receive.burst = faults.FAULTS[upset.kind], request.operation, upset.detail
                else:
                    reply = getattr(self, upset.kind)(request, upset.detail) or reply
        fault, operation, times = receive.burst
        if times and operation == request.operation:
            receive.burst, reply = (fault, operation, times - 1), fault
        return reply(request, serve) if reply else serve()

    def outside_write(self, request, detail):
        name, change, values = detail
        old = self._state().get(name, {})
        removed = {key: value for key, value in old.items() if key not in values}
        self._store(name, {"set": old | values, "remove": removed, "replace": values}.get(change))
        self.steps.append(Step(None, self._state()))

    def rival(self, request=None, detail=None):
        """Another invocation takes the next batch."""
        self.stack.clock.advance(0)
        self.stack.deliver("sim")

    def successor(self, request, detail):
        """The batch is delivered again, and this invocation goes on afterwards as a zombie."""
        self.stack.clock.advance(6 * TIMEOUT + 1)
        self.rival()

    def stall(self, request, seconds):
        self._monotonic += seconds
        self.stack.clock.advance(seconds)

    def late_request(self, request, overtaken_by):
        """The caller gives up on a commit that is still on its way."""

        def time_out(request, serve):
            if request.operation == "TransactWriteItems":
                due = self._counts["request"] + overtaken_by
                self._late.append((due, self._running[-1], request.params))
            raise ReadTimeoutError(endpoint_url=request.url)

        return time_out

    def vague_cancellation(self, request, detail):
        """DynamoDB need not name every action that fails."""

        def name_only_the_last(request, serve):
            response = serve()
            content = json.loads(response.body or "{}")
            named = [r for r in content.get("CancellationReasons", ()) if r["Code"] != "None"]
            for reason in named[:-1]:
                reason.clear()
                reason["Code"] = "None"
            return Response.of(content, 400) if named else response

        return name_only_the_last if request.operation == "TransactWriteItems" else None

    def _land(self, now):
        for entry in [entry for entry in self._late if entry[0] <= now]:
            self._late.remove(entry)
            _, receive, params = entry
            self._direct = True
            with suppress(ClientError):
                self.stack.client("dynamodb").transact_write_items(**params)
                self._note(receive, params, late=True)
            self._direct = False

    def _note(self, receive, params, late=False):
        puts = [action["Put"] for action in params.get("TransactItems", ()) if "Put" in action]
        receipts = []
        for put in puts:
            if put["TableName"] == RECEIPTS:
                stored = self.stack.item(RECEIPTS, put["Item"]["id"]["S"])
                outbox = json.loads(stored.get("outbox", "{}")).get("messages", ())
                number, bodies = self._numbers[stored["message_id"]], [m["body"] for m in outbox]
                receipts.append(Receipt(number, "discarded" in stored, bodies))
        state = self._state()
        if receipts or state != self.steps[-1].state:
            self.steps.append(Step(receive, state, receipts, late))

    def _state(self):
        state = {}
        for name, item in ITEMS.items():
            if found := tables.get(item.table.name, tuple(item.key.values())):
                state[name] = {key: value for key, value in found.items() if key not in item.key}
        return state

    def _store(self, name, attributes):
        item = ITEMS[name]
        if attributes is None:
            tables.backend().delete_item(item.table.name, wire.key_of(item))
        else:
            self.stack.seed(item.table, item.key | attributes)
