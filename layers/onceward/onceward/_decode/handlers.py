"""A consumer's handlers: which one takes a message, and the message as that one wants it."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from onceward._data import exact_json, reasons
from onceward._decode import fail_fast, keys
from onceward._decode.envelopes import Payload
from onceward.errors import InvalidMessage, SetupError

LARGE_BODY = 2048  # characters; a smaller one cannot hold enough faults to matter


def annotation_of(function: Callable[..., Any], annotation: Any) -> Any:
    """Resolves one annotation alone, as the others may name what only a type checker imports."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return typing.get_type_hints(holder, names, include_extras=True)["it"]


class Handler:
    def __init__(
        self, function: Callable[..., Any], prefix: str, key: str, fingerprint: str | None
    ) -> None:
        self.function = function
        self.prefix = prefix
        self.name = getattr(function, "__name__", repr(function))
        self._kind = self._message_type()
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(self._kind)
            self._adapter.rebuild()
        except (PydanticUserError, NameError) as error:
            raise self._mistake(f"cannot parse messages into {self._kind!r}") from error
        self._names = keys.field_names(self._kind) if isinstance(self._kind, type) else {}
        self._key = self._expression("key", key)
        if self._key.is_constant:
            raise self._mistake(f"{self._key.label} is the same for every message: name a field")
        self._fingerprint = fingerprint and self._expression("fingerprint", fingerprint)

    def _mistake(self, problem: str) -> SetupError:
        return SetupError(f"handler {self.name}: {problem}")

    def _message_type(self) -> Any:
        tests = inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if any(test(self.function) for test in tests):
            raise self._mistake("it must not yield")
        try:
            signature = inspect.signature(self.function)
            signature.bind(None, None)
            first = next(iter(signature.parameters.values()))
            if first.annotation is not first.empty:
                return annotation_of(self.function, first.annotation)
        except TypeError:
            raise self._mistake("it must take two parameters: the message, then tx") from None
        except NameError as error:
            raise self._mistake(f"{error}: define the message's type above the handler") from None
        raise self._mistake(f"annotate {first.name} with a Pydantic model, dataclass, dict or str")

    def _expression(self, setting: str, text: str) -> keys.Expression:
        expression = keys.Expression(setting, text)
        if self._kind is str and expression.fields:
            raise self._mistake(f"text has no fields: use {setting}='@' or 'message_id()'")
        names = self._names
        if setting == "fingerprint":  # it looks at the body, where a field goes by its alias
            aliased = {field for name, field in names.items() if name != field}
            names = {name: field for name, field in names.items() if name not in aliased}
        is_open = getattr(self._kind, "model_config", {}).get("extra") == "allow"
        if names and not is_open and (unknown := expression.fields - names.keys()):
            raise self._mistake(
                f"{expression.label} names {unknown.pop()!r}, which {self._kind.__name__} lacks. "
                f"Its fields are: {', '.join(names)}"
            )
        return expression

    def _body(self, payload: Payload) -> Any:
        if self._kind is str:
            return exact_json.encode(payload.value) if payload.text is None else payload.text
        if payload.not_json:
            raise payload.not_json
        return payload.value

    def validate(self, payload: Payload) -> Any:
        """A new object each time, as a run may have changed the last."""
        body = self._body(payload)
        validator = self._fail_fast if payload.size > LARGE_BODY else self._adapter
        try:
            try:
                return validator.validate_python(exact_json.copy(body))
            except ValidationError:
                # Strict fields take dates and floats only from JSON, where Pydantic reads
                # fractions as floats. So that is second choice, and only if it loses no digit.
                if not exact_json.fits_floats(body):
                    raise
                return validator.validate_json(exact_json.encode(body))
        except ValidationError as error:
            reason = reasons.of_validation(error, self.schema_words)
            if error.error_count() <= reasons.MAX_PROBLEMS:
                raise InvalidMessage(reason, unrecognised=True) from error
        # Raised out here so that it does not keep that many problems until the batch ends.
        raise InvalidMessage(reason, unrecognised=True)

    @cached_property
    def _fail_fast(self) -> Any:
        return fail_fast.validator(self._adapter)

    @cached_property
    def schema_words(self) -> set[str]:
        return reasons.words_of(self._adapter.core_schema)

    def _by_alias(self, body: Any) -> Any:
        """A model may also take an aliased field by its own name."""
        if not isinstance(body, dict):
            return body
        return {name: body[field] for name, field in self._names.items() if field in body} | body

    def parse(self, payload: Payload) -> Parsed:
        body = self._body(payload)
        fingerprint = exact_json.canonical(body)  # first, as it refuses what is nested too deep
        message = self.validate(payload)
        given = keys.given(self._key.narrowed(message), body)
        key = self._key.search(given, payload)
        if keys.is_incomplete(key):
            raise InvalidMessage(f"the message lacks its key or a part of it: {self._key.label}")
        if self._fingerprint:
            # One that finds nothing would make every reuse of a key a silent duplicate.
            narrowed = self._fingerprint.search(self._by_alias(fingerprint), payload)
            fingerprint = fingerprint if keys.is_nothing(narrowed) else narrowed
        elif isinstance(fingerprint, dict) and hasattr(given, "get"):
            # Where 1 and "1" are one key, they do not make two different messages.
            for name in self._key.fields & fingerprint.keys():
                if isinstance(value := given.get(name), str | int | float):
                    fingerprint[name] = value
        return Parsed(self, payload, key, fingerprint, [message])


@dataclass(slots=True)
class Parsed:
    handler: Handler
    payload: Payload
    key: Any
    fingerprint: Any
    _unused: list[Any]
    # What its envelope or attributes say it is, where the fingerprint does not cover that.
    event_type: str | None = None

    def message(self) -> Any:
        return self._unused.pop() if self._unused else self.handler.validate(self.payload)
