"""Chooses the handler that takes a message."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onceward._decode import keys
from onceward._decode.envelopes import Payload
from onceward._decode.handlers import Handler, Parsed
from onceward.errors import InvalidMessage, SetupError


class Handlers:
    def __init__(self, consumer: str, type_field: str) -> None:
        self._consumer = consumer
        self._type = keys.Expression("type_field", type_field)
        self._by_type: dict[str | None, Handler] = {}

    def __bool__(self) -> bool:
        return bool(self._by_type)

    def add(
        self, function: Callable[..., Any], key: str, kind: str | None, fingerprint: str | None
    ) -> None:
        if kind is not None and not (isinstance(kind, str) and 0 < len(kind) <= 256):
            raise SetupError(f"type= takes a string of 1 to 256 characters, not {kind!r}")
        if self._by_type and (kind is None or None in self._by_type):
            raise SetupError(
                f"consumer {self._consumer} has several handlers: give each its own type=, "
                f"the value that {self._type.label} has in its messages"
            )
        if kind in self._by_type:
            raise SetupError(f"consumer {self._consumer} has two handlers for type={kind!r}")
        prefix = self._consumer if kind is None else f"{self._consumer}#{kind}"
        self._by_type[kind] = Handler(function, prefix, key, fingerprint)

    def parse(self, payload: Payload) -> Parsed:
        return (self._by_type.get(None) or self._choose(payload)).parse(payload)

    def _choose(self, payload: Payload) -> Handler:
        kind = self._type.search(payload.value, payload)
        if isinstance(kind, str | int) and str(kind) in self._by_type:
            return self._by_type[str(kind)]
        if kind is None and payload.not_json:
            raise payload.not_json
        raise InvalidMessage(
            f"the type ({self._type.label}) is {'missing' if kind is None else 'unknown'}; "
            f"the types are: {', '.join(map(str, self._by_type))}",
            unrecognised=True,
        )
