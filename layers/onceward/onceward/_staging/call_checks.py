"""What `tx.call` needs to know about a user's function, its arguments and its errors."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from onceward._data import reasons
from onceward._staging import call_arguments
from onceward._staging.endings import Gate
from onceward.errors import UsageError

# True while the function of a `tx.call` or an undo is running.
calling: ContextVar[bool] = ContextVar("calling", default=False)

# HTTP libraries share no base class for these, but they agree on the words.
_UNANSWERED = re.compile(
    "Timeout|TimedOut|ConnectionReset|ConnectionAborted|ConnectionClosed|BrokenPipe|Disconnected"
    "|IncompleteRead|ReadError|ProtocolError"
)
_NEVER_SENT = re.compile("(Connect|Connection|Pool)Timeout")


@contextmanager
def inside_call() -> Iterator[None]:
    token = calling.set(True)
    try:
        yield
    finally:
        calling.reset(token)


def label_of(name: Any, function: Any) -> str:
    """How reasons name a call. A name that is built from the message must stay out of logs."""
    if isinstance(name, str) and reasons.is_literal(name):
        return repr(name)
    return f"*, {getattr(getattr(function, 'func', function), '__name__', 'function')}"


def arguments_of(
    gate: Gate,
    name: str,
    label: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The arguments as they are compared between runs. Fails the run if the call is malformed."""
    if not isinstance(name, str) or not name:
        gate.misuse("tx.call takes a name first, such as 'charge'")
    try:
        inspect.signature(function).bind(*args, idempotency_key="", **kwargs)
        well_formed = "idempotency_key" not in kwargs
    except (TypeError, ValueError):
        well_formed = False
    if not well_formed:
        gate.misuse(
            f"tx.call({label}): the function must take these arguments and idempotency_key="
        )
    try:
        return call_arguments.comparable(args, kwargs)
    except UsageError as error:
        gate.misuse(f"tx.call({label}): {error}")


def is_unanswered(error: BaseException) -> bool:
    """Whether the request may have got through, and only its answer was lost."""
    seen: set[int] = set()
    cause: BaseException | None = error
    unanswered = False
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        names = " ".join(kind.__name__ for kind in type(cause).__mro__)
        if _NEVER_SENT.search(names):
            return unanswered
        unanswered = unanswered or bool(_UNANSWERED.search(names))
        cause = cause.__cause__ or cause.__context__
    return unanswered
