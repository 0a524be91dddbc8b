"""Sends packs to DynamoDB and reads its answers."""

from __future__ import annotations

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Generic, TypeVar

from botocore.exceptions import ClientError

from onceward._aws import sdk
from onceward._aws.error_codes import error_code
from onceward._concurrency import jobs, pauses
from onceward._naming import naming
from onceward._stores.dynamodb.algebra import values
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.api import wire
from onceward._stores.dynamodb.api.faults import error_of, request_error
from onceward._stores.dynamodb.api.packing import MAX_SCOUT_ACTIONS, Lane, Pack
from onceward.errors import InvalidEffect, OncewardError, StoreError

T = TypeVar("T")


class Trouble(Enum):
    CONFLICT = auto()
    THROTTLE = auto()
    REFUSAL = auto()  # asking again would get the same answer
    UNKNOWN = auto()  # it may have committed, or may yet


@dataclass(frozen=True)
class Setback:
    trouble: Trouble
    error: OncewardError
    item: Item | None = None  # None where DynamoDB does not say which


@dataclass(frozen=True)
class Reply:
    committed: bool = False
    # Items whose guards failed, as they stood.
    found: dict[Item, values.Attributes | None] = field(default_factory=dict)
    setbacks: list[Setback] = field(default_factory=list)
    conflicts: int = 0  # how many tries met a conflict before this answer


SCOUT_RETRIES = 8
_CANCELLED = {
    "TransactionConflict": Trouble.CONFLICT,
    "ThrottlingError": Trouble.THROTTLE,
    "ProvisionedThroughputExceeded": Trouble.THROTTLE,
}


class Flight(Generic[T]):
    """A lane on its way. It stops at the first pack that is not known to have committed."""

    def __init__(self, lane: Lane[T]) -> None:
        self.lane = lane
        self._replies: list[Reply] = []
        # Packs are sized to finish together if they leave in order, the largest first.
        self.job = sdk.start_and_see_off(partial(_send_lane, lane, self._replies))

    def replies(self) -> list[tuple[Pack[T], Reply]]:
        """The packs that were sent. Ask once the job is done, or once the deadline has passed."""
        end, heard = jobs.end_of(self.job), list(self._replies)
        if isinstance(end, Exception) and all(reply.committed for reply in heard):
            heard.append(_whole(Trouble.UNKNOWN, request_error(end)))
        return list(zip(self.lane, heard, strict=False))


def commit(lanes: Sequence[Lane[T]]) -> list[tuple[Pack[T], Reply]]:
    """Send the lanes in parallel, and wait for them."""
    flights = [Flight(lane) for lane in lanes]
    jobs.await_all([flight.job for flight in flights])
    return [answered for flight in flights for answered in flight.replies()]


def _send_lane(lane: Lane[T], replies: list[Reply]) -> None:
    # Another invocation can take a busy item between two packs, so leave little to do in that gap.
    with suppress(InvalidEffect):  # `_send` meets it again, and reports it
        for pack in lane[1:]:
            pack.request()
    for pack in lane:
        replies.append(_persist(pack, _retries(lane) if pack is lane[0] else 0))
        if not replies[-1].committed:
            return


def _retries(lane: Lane[T]) -> int:
    """How often a lane's first pack is sent again, as it is, after a conflict."""
    members, items = lane[0].members, len(lane[0].changes)
    if len(lane) > 1:
        return SCOUT_RETRIES if items <= MAX_SCOUT_ACTIONS else 0
    # Plans that share no item most likely conflicted by chance, with a transaction that is over.
    unrelated = items == sum([len(member.plan.changes) for member in members])
    return 1 if unrelated and len(members) > 1 else 0


def _persist(pack: Pack[T], retries: int) -> Reply:
    """Send a pack until its items are free, or the retries are used up.

    Reporting each conflict instead would have the session check and pack the whole lane again.
    """
    conflicts = 0
    while True:
        reply = _send(pack)
        troubles = {setback.trouble for setback in reply.setbacks}
        if reply.found or troubles != {Trouble.CONFLICT} or conflicts == retries:
            break
        if (pause := pauses.conflict_pause(1, random.random())) >= jobs.time_left():
            break
        conflicts += 1
        jobs.pause(pause)
    return replace(reply, conflicts=conflicts) if conflicts else reply


def _whole(trouble: Trouble, error: OncewardError) -> Reply:
    return Reply(setbacks=[Setback(trouble, error)])


def _send(pack: Pack[T]) -> Reply:
    try:
        sdk.client("dynamodb").transact_write_items(TransactItems=pack.request())
    except InvalidEffect as error:  # it was not sent
        return _whole(Trouble.REFUSAL, error)
    except ClientError as error:
        code = error_code(error)
        if code == "TransactionCanceledException":
            return _cancelled(pack, error.response.get("CancellationReasons", []))
        if sdk.is_throttle(error):
            return _whole(Trouble.THROTTLE, request_error(error))
        if sdk.is_refusal(error) and code != "TransactionInProgressException":
            tables = (item.table for item in pack.changes)
            return _whole(Trouble.REFUSAL, request_error(error, tables))
        raise
    return Reply(committed=True)


def _cancelled(pack: Pack[T], reasons: list[dict[str, Any]]) -> Reply:
    reply = Reply()
    if len(reasons) == len(pack.changes):
        for (item, change), reason in zip(pack.changes.items(), reasons, strict=True):
            code = reason.get("Code", "None")
            if code == "ConditionalCheckFailed":
                found = wire.found(item, reason.get("Item"))
                reply.found[item] = found
                if change.guard.holds(found):  # running the handler again would change nothing
                    problem = naming(
                        "DynamoDB fails a condition in {} that seems to hold", item.table.name
                    )
                    reply.setbacks.append(Setback(Trouble.REFUSAL, StoreError(problem), item))
            elif code != "None":
                error = error_of(code, reason.get("Message", ""), [item.table])
                reply.setbacks.append(Setback(_CANCELLED.get(code, Trouble.REFUSAL), error, item))
    if reply.found or reply.setbacks:
        return reply
    return _whole(Trouble.CONFLICT, StoreError("DynamoDB cancelled it and gave no reason"))
