"""A call's arguments in the form that is hashed, so that a later run can be compared with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onceward._data import exact_json, plain
from onceward.errors import InvalidMessage, UsageError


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
