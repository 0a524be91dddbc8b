"""Counts how many handlers in a row have published, so that the relay can stop a loop.

The count is the end of a message's id: `ID` is the first hop, `ID-2` the second. The id already
reaches every kind of destination, through a relay of any release. So the count needs no field in
the outbox, and none of SQS's ten attributes.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from onceward._outbox.outgoing import ID_ATTRIBUTE, ID_RESOURCE
from onceward.errors import SetupError
from onceward.message import Message

VARIABLE = "ONCEWARD_MAX_HOPS"
DEFAULT_LIMIT = 16  # where Lambda stops the loops that it can see
TOO_MANY = "TooManyHops"
_ID = re.compile(r"[0-9a-f]{32}(?:-([1-9][0-9]{0,8}))?")


def limit() -> int:
    text = os.environ.get(VARIABLE, "").strip() or str(DEFAULT_LIMIT)
    if not re.fullmatch(r"[1-9][0-9]{0,7}", text):
        raise SetupError(f"{VARIABLE} takes a whole number from 1 to 99999999, not {text!r}")
    return int(text)


def count(stable_id: object) -> int:
    """0 for anything but an id that Onceward gave."""
    found = _ID.fullmatch(stable_id) if isinstance(stable_id, str) else None
    return int(found[1] or 1) if found else 0


def next_id(digest: str, received: Message) -> str:
    """The id of a message that is published in answer to this one."""
    hops = count(received.attributes.get(ID_ATTRIBUTE)) or _in_event(received.body)
    return f"{digest}-{hops + 1}" if hops else digest


@lru_cache(maxsize=2)  # one body can hold thousands of records, each of which publishes
def _in_event(body: str) -> int:
    """An EventBridge event has the id among its resources. It may have come through a topic."""
    if ID_RESOURCE not in body:
        return 0
    with suppress(AttributeError, KeyError, TypeError, ValueError, RecursionError):
        event: Mapping[str, list[str] | str] = json.loads(body)
        if "resources" not in event:
            event = json.loads(str(event["Message"]))
        ours = (each for each in event["resources"] if each.startswith(ID_RESOURCE))
        return max(count(each.removeprefix(ID_RESOURCE)) for each in ours)
    return 0
