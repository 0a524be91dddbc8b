"""Chooses the handler that takes a message, and the prefix of that handler's receipts."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from onceward._decode import key_types, keys
from onceward._decode.envelopes import Payload
from onceward._decode.handlers import Handler, Parsed, annotation_of
from onceward.errors import InvalidMessage, SetupError


@dataclass(frozen=True)
class Route:
    """A handler, with all that decides the ids of its receipts."""

    handler: Handler
    type: str | None
    key: str
    key_types: str
    starts_anew: bool  # its original_type= is its own type: it continues no other's receipts
    previous_key: str | None
    hides_type: bool  # neither its receipts' prefix nor its fingerprints tell two types apart


class Handlers:
    """One handler for each type, and at most one without a type, which takes the rest."""

    def __init__(self, original_name: str, type_field: str) -> None:
        self.original_name = original_name
        self.type_field = type_field
        self.routes: dict[str | None, Route] = {}
        self._type = keys.Expression("type_field", type_field)
        self._admit: Callable[[Payload], None] | None = None

    def __bool__(self) -> bool:
        return bool(self.routes)

    def add(
        self,
        function: Callable[..., Any],
        key: str,
        kind: str | None,
        fingerprint: str | None,
        original_type: str | EllipsisType | None = ...,
        previous_key: str | None = None,
    ) -> None:
        original = kind if original_type is ... else original_type
        for setting, value in (("type", kind), ("original_type", original)):
            if value is not None and not (isinstance(value, str) and 0 < len(value) <= 256):
                raise SetupError(f"{setting}= takes a string of 1 to 256 characters, not {value!r}")
        if kind is None and None in self.routes:
            raise SetupError(
                "two handlers have no type: leave the one that is deployed as it is, and give the "
                f"new one a type=, the value that {self._type.label} has in its messages"
            )
        if kind in self.routes:
            raise SetupError(f"there are two handlers for type={kind!r}")
        if previous_key is not None:
            keys.Expression("previous_key", previous_key)
        prefix = self.original_name if original is None else f"{self.original_name}#{original}"
        handler = Handler(function, prefix, key, fingerprint)
        message = next(iter(inspect.signature(function).parameters.values()))
        types = key_types.describe(key, annotation_of(function, message.annotation))
        # Only a function, such as attribute('kind'), can find a type outside the body.
        hides_type = original is None and (bool(fingerprint) or "(" in self.type_field)
        self.routes[kind] = Route(
            handler, kind, key, types, original_type == kind, previous_key, hides_type
        )

    def checked_by(self, admit: Callable[[Payload], None]) -> Handlers:
        """A copy that calls `admit`, which may raise, for each message of the untyped handler."""
        checked = copy.copy(self)
        checked._admit = admit
        return checked

    def parse(self, payload: Payload) -> Parsed:
        kind = type_of(self._type, payload)
        route = self.routes.get(kind) or self.routes.get(None)
        if route is None:
            raise self._unknown(payload)
        parsed = route.handler.parse(payload)
        parsed.event_type = payload.detail_type or (kind if route.hides_type else None)
        if route.type is None and self._admit:
            self._admit(payload)
        return parsed

    def _unknown(self, payload: Payload) -> InvalidMessage:
        missing = self._type.search(payload.value, payload) is None
        if missing and payload.not_json:
            return payload.not_json
        return InvalidMessage(
            f"the type ({self._type.label}) is {'missing' if missing else 'unknown'}; "
            f"the types are: {', '.join(map(str, self.routes))}",
            unrecognised=True,
        )


def type_of(type_field: keys.Expression, payload: Payload) -> str | None:
    """None if the message has no type that a handler could be registered for."""
    try:
        kind = type_field.search(payload.value, payload)
    except InvalidMessage:
        return None
    return str(kind) if isinstance(kind, str | int) and kind != "" else None
