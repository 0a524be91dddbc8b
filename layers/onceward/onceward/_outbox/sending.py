"""Sending many messages: in batches, destinations side by side, in order where order counts."""

from __future__ import annotations

import random
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from onceward._aws import pauses, sdk
from onceward._data.reasons import error_code
from onceward._outbox import outgoing, services
from onceward._outbox.outgoing import Outgoing
from onceward._outbox.services import Entry, Failure

# A destination is given up after this many requests, or seconds, in which it accepted nothing.
TRIES = 10
PATIENCE = 8.0
# It then gets less time for a while, or it would slow every later invocation.
PATIENCE_WHEN_DOWN = 0.5
DOWN_FOR = 60.0
_LANES = 8  # for one destination
_ALL_LANES = sdk.THREADS - 8  # some threads stay free for parking, whatever hangs
# Refusals that concern the destination, so that no entry would fare better alone.
_CLOSED = ("NonExistentQueue", "QueueDoesNotExist", "NotFound")


@dataclass(eq=False)
class Chain:
    """Entries that must arrive in order. One is sent only when the one before it was accepted.

    Two never share a request, because a service can fail the first and accept the second.
    """

    service: str
    target: str
    entries: list[Entry]
    accepted: list[str] = field(default_factory=list)  # the ids that the service gave
    error: str | None = None  # why the rest was given up; None if time merely ran out

    @property
    def done(self) -> bool:
        return len(self.accepted) == len(self.entries)

    @property
    def head(self) -> Entry:
        return self.entries[len(self.accepted)]


def unpack(stored: str) -> list[tuple[list[Outgoing], Chain]]:
    """A stored outbox as chains: one for each FIFO group, and one for any other message.

    Raises ValueError if any part of it cannot be read.
    """
    runs: dict[object, list[Outgoing]] = defaultdict(list)
    try:
        for message in outgoing.decode(stored):
            if message.service not in services.MAX_BYTES:
                raise ValueError("the stored outbox names an unknown service")
            # Whatever is not text fails here, and not later among other messages.
            services.size([message.id, message.target, services.entry_of(message)])
            runs[(message.target, message.group) if message.fifo else message.id].append(message)
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError("the stored outbox is malformed") from error
    return [
        (run, Chain(run[0].service, run[0].target, list(map(services.entry_of, run))))
        for run in runs.values()
    ]


def deliver(chains: Sequence[Chain]) -> None:
    """Send what can be sent before the deadline. Each chain then tells how far it got."""
    destinations: dict[tuple[str, str], list[Chain]] = defaultdict(list)
    for chain in chains:
        destinations[chain.service, chain.target].append(chain)
    lanes = []
    for (service, target), waiting in destinations.items():
        width = min(_LANES, _ALL_LANES // len(destinations))
        # Each lane to a bus would look the bus up, and that request has a low quota.
        width = 1 if service == "events" or target.endswith(".fifo") else max(width, 1)
        shares: dict[int, list[Chain]] = defaultdict(list)
        for index, chain in enumerate(waiting):  # dealt in tens, so that batches stay full
            shares[index // services.MAX_ENTRIES % width].append(chain)
        lanes += [_Lane(service, target, share) for share in shares.values()]
    for lane, result in zip(lanes, sdk.parallel([lane.run for lane in lanes]), strict=True):
        # A lane that was getting on, or never had a thread, says nothing against its destination.
        if result is not None and (not isinstance(result, sdk.OutOfTime) or lane.stuck):
            lane.give_up(error_code(result))


class _Lane:
    """Sends some of one destination's chains, a request at a time."""

    def __init__(self, service: str, target: str, chains: list[Chain]) -> None:
        self._service, self._target, self._chains = service, target, chains
        self._waiting = deque(chains)
        self._down = f"down:{target}"
        self._confirmed = False
        self._alone = 0  # how many of the next entries go singly
        self._last_error = "OutOfTime"
        self.stuck = False  # it has started, and nothing has been accepted

    def run(self) -> None:
        end = time.monotonic() + sdk.time_left()
        self.stuck = True
        tries, since = 0, time.monotonic()
        while self._waiting:
            down = since < sdk.cache.get(self._down, since)
            limit = since + (PATIENCE_WHEN_DOWN if down else PATIENCE)
            with sdk.deadline(min(end, limit)):
                if self._step():
                    tries, since = 0, time.monotonic()
                    continue
                tries += 1
                if tries < TRIES:
                    sdk.pause(pauses.retry_pause(tries, random.random()))
            if time.monotonic() >= end and not self.stuck:
                return
            if tries >= TRIES or time.monotonic() >= min(end, limit):
                if not down:
                    sdk.cache[self._down] = time.monotonic() + DOWN_FOR
                self.give_up(self._last_error)

    def give_up(self, reason: str) -> None:
        for chain in self._chains:
            if not chain.done:
                chain.error = chain.error or reason
        self._waiting = deque()

    def _step(self) -> bool:
        """One request. Returns whether it got anywhere."""
        batch = self._take()
        try:
            if not self._confirmed:
                services.confirm(self._service, self._target)
                self._confirmed = True
            results = services.send(self._service, self._target, [chain.head for chain in batch])
        except Exception as error:
            code = error_code(error)
            lasting = sdk.is_refusal(error) and not services.is_passing(code)
            if lasting and not self._confirmed:
                self.give_up(f"{code} from DescribeEventBus")
                return True
            if lasting and code.endswith(_CLOSED):
                self.give_up(code)
                return True
            if lasting and len(batch) > 1:
                # The service does not say which entry it objects to.
                self._alone = len(batch)
                self._waiting.extendleft(reversed(batch))
                return True
            results = [Failure(code, lasting)] * len(batch)
        return self._record(batch, results)

    def _take(self) -> list[Chain]:
        most = 1 if self._alone else services.MAX_ENTRIES
        self._alone = max(self._alone - 1, 0)
        batch: list[Chain] = []
        room = services.MAX_BYTES[self._service]
        while self._waiting and len(batch) < most:
            room -= services.size(self._waiting[0].head)
            if batch and room < 0:
                break
            batch.append(self._waiting.popleft())
        return batch

    def _record(self, batch: list[Chain], results: Sequence[str | Failure]) -> bool:
        going_on, retries = [], 0
        for chain, result in zip(batch, results, strict=True):
            if isinstance(result, str):
                chain.accepted.append(result)
                self.stuck = False
                sdk.cache.pop(self._down, None)
                if not chain.done:
                    going_on.append(chain)
            elif result.lasting:
                chain.error = result.code
            else:
                self._last_error = result.code
                self._waiting.append(chain)
                retries += 1
        # Begun chains go first, so that the earliest records finish and the checkpoint can move.
        self._waiting.extendleft(reversed(going_on))
        return retries < len(batch)
