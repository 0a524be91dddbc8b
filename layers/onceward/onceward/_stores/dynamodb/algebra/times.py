"""Times are stored as ISO 8601 text, each with the offset that it came with.

The order of such texts is not the order of their instants, and texts are all that DynamoDB can
compare. So a condition that holds a time is judged in memory.
"""

from __future__ import annotations

from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

from onceward.errors import UsageError


def aligned(a: Any, b: Any, *, strict: bool) -> tuple[Any, Any]:
    """If one is a time and the other is text, both as times. Unless `strict`, it may stay text."""
    if (kinds := {type(a), type(b)}) == {datetime, Decimal} and strict:
        raise UsageError(
            "a condition compares a time with a stored number: if that is in seconds since 1970, "
            "pass int(time.timestamp())"
        )
    if datetime not in kinds or not kinds <= {str, datetime}:
        return a, b
    try:
        a, b = (datetime.fromisoformat(each) if type(each) is str else each for each in (a, b))
    except ValueError:
        if not strict:
            return a, b
        raise UsageError(
            "a condition compares a time with text that is not an ISO 8601 time: rule such text "
            "out first, as in Attr('at').eq('') | ..., or pass time.isoformat() to compare texts"
        ) from None
    if (a.tzinfo is None) != (b.tzinfo is None):
        raise UsageError(
            "a condition compares a time that has an offset with one that has none: "
            "give the condition's time the form of the stored ones, with time.replace(tzinfo=...)"
        )
    return a, b


def text_range(first: datetime, last: datetime) -> tuple[str, str]:
    """Two texts that enclose these instants, whatever offset they are written with."""

    def day(time: datetime, shift: int) -> str:
        since = time.replace(tzinfo=None) - datetime.min - (time.utcoffset() or timedelta())
        return str(date.fromordinal(min(max(since.days + 1 + shift, 1), date.max.toordinal())))

    return day(first, -1), day(last, 1) + "~"
