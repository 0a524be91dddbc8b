"""The parts of `tx` that are the same in every store."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, overload
from uuid import UUID

from onceward._core.boundary.endings import Failed
from onceward._core.boundary.gate import Gate
from onceward._core.boundary.scopes import Scopes
from onceward._core.calls.calls import Calls
from onceward._core.decoding.annotations import AnyTransaction
from onceward._outbox import publishing
from onceward.destinations import Destination
from onceward.errors import UsageError
from onceward.message import Message

T = TypeVar("T")
P = ParamSpec("P")
S = TypeVar("S", bound="CommonTransaction")

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(slots=True)
class Makings:
    """What the core gives a store to make a `tx` from."""

    gate: Gate
    scopes: Scopes
    message: Callable[[], Message]
    calls: Calls


def step(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Every method that stages or reads runs alone, and only while the run is going on."""

    @wraps(method)
    def guarded(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._gate.staging:
            self._gate.check()
            try:
                return method(self, *args, **kwargs)
            except UsageError as error:
                self._gate.shut(Failed(error))  # the message fails even if this is caught
                raise

    return guarded


class CommonTransaction(AnyTransaction):
    def __init__(self, makings: Makings) -> None:
        self._gate, self._scopes = makings.gate, makings.scopes
        self._message, self._calls = makings.message, makings.calls
        self._uuids = itertools.count()

    @cached_property
    def message(self) -> Message:
        return self._message()

    @property
    def time(self) -> datetime:
        """A time for this message that is the same in every run: when it was first sent."""
        return _EPOCH + timedelta(milliseconds=int(self._calls.time))

    def uuid(self, name: str | None = None) -> UUID:
        """An id that is the same in every run. Each call without a name gives the next one.

        It is derived from the message's key, so do not use it as a secret.
        """
        if name is None:
            self._gate.check()
        if name is None and not self._scopes.is_handlers_own_task():
            self._gate.misuse(
                "tx.uuid() numbers its ids in the order in which they are asked for, which other "
                "tasks and threads would change from run to run: give each a name, as in "
                "tx.uuid(f'parcel {sku}')"
            )
        which = next(self._uuids) if name is None else str(name)
        seed = ascii((self._calls.receipt_id, which)).encode()
        return UUID(bytes=hashlib.sha256(seed).digest()[:16], version=4)

    def savepoint(self) -> AbstractContextManager[None]:
        """A block whose effects are dropped, and whose calls undone, if an exception leaves it."""
        return self._scopes.savepoint()

    @step
    def publish(
        self,
        destination: Destination,
        message: Any,
        *,
        group: str | None = None,
        attributes: Mapping[str, str] | None = None,
        detail_type: str | None = None,
        after: timedelta | None = None,
        at: datetime | None = None,
    ) -> None:
        """Send a message if and only if this commits. `tx.message` forwards the one received.

        `after` or `at` delays it, by up to a year. It never arrives early.
        """
        trace = self._calls.trace.headers() if self._calls.trace else {}
        origin = publishing.Origin(self._calls.receipt_id, self.message, self._scopes.outbox, trace)
        self._scopes.publish(
            publishing.prepare(
                origin, destination, message, group, attributes or {}, detail_type, after, at
            )
        )


class PlainCalling(CommonTransaction):
    def call(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """`function(*args, idempotency_key=..., **kwargs)`, whose result is kept for later runs."""
        return self._calls.make(name, function, args, kwargs)  # type: ignore[no-any-return]


class AsyncCalling(CommonTransaction):
    @overload
    def call(
        self, name: str, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def call(
        self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, T]: ...

    def call(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        """As `Transaction.call`. A function that is not async runs on a thread of its own."""
        return self._calls.make_async(name, function, args, kwargs)
