"""What `tx.call` needs to know about a user's function, its arguments and its errors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from onceward._core import reasons
from onceward._json import exact_json, plain
from onceward.errors import InvalidMessage, NotMade, OncewardError, SetupError, UsageError

Function = Callable[..., Any]


class Undo(NamedTuple):
    function: Function
    call: Function | None  # repeats the call from its stored arguments


def undo_of(name: str, function: Function, call: Any) -> Undo:
    try:
        inspect.signature(function).bind(None, idempotency_key="")
    except TypeError:
        raise SetupError(
            f"the undo of {name!r} must take the call's result and idempotency_key="
        ) from None
    if call is not None and not callable(call):
        raise SetupError(f"the undo of {name!r}: call= takes the function that tx.call is given")
    return Undo(function, call)


def undo_for(undos: Mapping[str, Undo], name: str) -> Undo | None:
    """An undo whose name ends in `*` is for every call whose name begins so. The longest wins."""
    fitting = (each for each in undos if each.endswith("*") and name.startswith(each[:-1]))
    return undos.get(name) or undos.get(max(fitting, key=len, default=name))


def label_of(name: Any, function: Any, handler: Function) -> str:
    """How reasons name a call. A name that is built from the message must stay out of logs."""
    if isinstance(name, Enum) or reasons.spells(handler, name):
        return repr(name)
    return f"*, {getattr(getattr(function, 'func', function), '__name__', 'function')}"


def require_fit(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*args, idempotency_key="", **kwargs)
    except (TypeError, ValueError):
        raise UsageError("the function must take these arguments and idempotency_key=") from None


def require_same(function: Function, declared: Function) -> None:
    """Anything that the function itself carried would be missing when the call is repeated."""
    if _parts(function) != _parts(declared):
        raise UsageError(
            "its undo has call=, so pass tx.call that very function, and the data as arguments: "
            "a lambda, a nested function or a partial can hold data that would not be stored"
        )


def _parts(function: Function) -> object:
    if isinstance(function, partial):
        return function.func, function.args, function.keywords
    return function


def comparable(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """JSON data that is the same for equal arguments. No argument is consumed or changed."""
    try:
        return exact_json.canonical([args, kwargs])
    except plain.Refused as error:
        problem = f"holds {error}"
    except (InvalidMessage, RecursionError):
        problem = f"holds itself, or is nested deeper than {exact_json.MAX_DEPTH} levels"
    except Exception as error:  # from a model's own serializer, whose text may quote the value
        problem = f"could not be serialized ({type(error).__name__})"
    raise UsageError(
        f"an argument of tx.call {problem}. Arguments are compared between runs, so pass data, "
        "such as bytes or a list, and bind a client or a stream with functools.partial"
    )


def says_not_made(error: BaseException, declared: tuple[type[Exception], ...]) -> bool:
    """Whether the function has said that this try did nothing.

    A retrying library raises its own error from that of its last try, though an earlier try may
    have worked. So a cause counts only where the user has put it: behind an error of ours, or as
    `from NotMade()`, which was never raised by itself and so has no traceback.
    """
    cause = error.__cause__
    if isinstance(error, NotMade) or (isinstance(cause, NotMade) and not cause.__traceback__):
        return True
    return isinstance(cause if isinstance(error, OncewardError) else error, (NotMade, *declared))
