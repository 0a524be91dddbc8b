"""The Lambda handler for an SQS queue."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from types import EllipsisType
from typing import Any, TypeVar

# Before anything imports Pydantic: if it finds Pydantic loaded, it loads a hundred models too.
from aws_lambda_powertools.utilities.batch import (
    BatchProcessor,
    EventType,
    process_partial_response,
)

from onceward import outcomes
from onceward._aws import telemetry
from onceward._decode import envelopes, keys
from onceward._decode.identity import Declared
from onceward._decode.routing import Handlers
from onceward._dynamodb import receipts
from onceward._engine import invocation
from onceward._engine.deploys import DeployCheck
from onceward._engine.settings import Settings
from onceward.errors import OncewardError, SetupError
from onceward.tables import Table

F = TypeVar("F", bound=Callable[[Any, Any], object])
U = TypeVar("U", bound=Callable[..., object])

MAX_CONCURRENCY = 500  # Lambda allows a function 1,024 threads, and an async handler can need two


class Consumer:
    """Call it as the Lambda handler. `name` prefixes its receipts.

    `original_name`, `share_receipts` and `previous_type_field` declare changes to a deployed
    consumer that would otherwise be refused: see docs/changes.md.
    """

    def __init__(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        calls_per_second: float | None = None,
        type_field: str = "type",
        poison: type[Exception] | Iterable[type[Exception]] = (),
        max_age: timedelta | None = None,
        keep_receipts: timedelta = timedelta(days=60),
        log_content: bool = False,
        original_name: str | None = None,
        share_receipts: bool = False,
        previous_type_field: str | None = None,
    ) -> None:
        _check_name(name)
        if original_name is not None:
            _check_name(original_name)
        if previous_type_field is not None:
            keys.Expression("previous_type_field", previous_type_field)
        if not isinstance(share_receipts, bool):
            raise SetupError(f"share_receipts= takes True or False, not {share_receipts!r}")
        table = os.environ.get("IDEMPOTENCY_TABLE")
        if not table:
            raise SetupError(
                "set the environment variable IDEMPOTENCY_TABLE to the name of a DynamoDB table "
                "with partition key 'id' and TTL on 'expiration'"
            )
        kinds = tuple(poison) if isinstance(poison, Iterable) else (poison,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise SetupError("poison= takes exception types, as in poison=(KeyError, ValueError)")
        if concurrency is not None and not (
            type(concurrency) is int and 1 <= concurrency <= MAX_CONCURRENCY
        ):
            raise SetupError(
                f"concurrency= takes an int from 1 to {MAX_CONCURRENCY}, not {concurrency!r}"
            )
        if calls_per_second is not None and not (
            type(calls_per_second) in (int, float) and calls_per_second > 0
        ):
            raise SetupError(f"calls_per_second= takes a number above 0, not {calls_per_second!r}")
        _check_duration("keep_receipts", keep_receipts)
        if max_age is not None:
            _check_duration("max_age", max_age)
        self.name = name
        self.table = table
        self._declared = Declared(original_name == name, share_receipts, previous_type_field)
        self._settings = Settings(
            name=name,
            table=Table(table, key="id"),
            handlers=Handlers(original_name or name, type_field),
            poison=kinds,
            max_age=max_age,
            keep_seconds=int(keep_receipts.total_seconds()),
            log_content=log_content,
            concurrency=concurrency,
            calls_per_second=calls_per_second,
        )
        telemetry.start("dynamodb")

    def handler(
        self,
        *,
        key: str,
        type: str | None = None,
        fingerprint: str | None = None,
        original_type: str | EllipsisType | None = ...,
        previous_key: str | None = None,
    ) -> Callable[[F], F]:
        """Register `function(message, tx)`. `key` and `fingerprint` are JMESPath expressions.

        A handler without a `type` takes the messages that no other handler does. `original_type`
        and `previous_key` declare changes to a deployed handler: see docs/changes.md.
        """

        def register(function: F) -> F:
            self._settings.handlers.add(
                function, key, type, fingerprint, original_type, previous_key
            )
            if any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function)))):
                self._settings.async_handlers.add(function)
            return function

        return register

    def undo(self, name: str) -> Callable[[U], U]:
        """Register `function(result, *, idempotency_key)`, which reverses the call of this name.

        It runs if a later run of a message leaves that call out, or changes its arguments.
        """
        if not isinstance(name, str) or not name:
            raise SetupError('undo takes the name of a call, as in @consumer.undo("charge")')

        def register(function: U) -> U:
            if name in self._settings.undos:
                raise SetupError(f"consumer {self.name} has two undo functions for {name!r}")
            try:
                inspect.signature(function).bind(None, idempotency_key="")
            except TypeError:
                raise SetupError(
                    f"the undo of {name!r} must take the call's result and idempotency_key="
                ) from None
            self._settings.undos[name] = function
            return function

        return register

    def receipt_ids(self, body: str) -> list[str]:
        """The ids under which this body's receipts are stored. It makes no request."""
        payloads = envelopes.unwrap({"messageId": "", "body": body})
        parsed = map(self._settings.handlers.parse, payloads)
        return [receipts.receipt_id(one.handler.prefix, one.key) for one in parsed]

    def __call__(self, event: Any, context: Any) -> dict[str, Any]:
        if not self._settings.handlers:
            raise SetupError(f"consumer {self.name} has no handler: add @consumer.handler(key=...)")
        records, handlers = _records(event), self._settings.handlers
        check = DeployCheck(self._settings.table, handlers, self._declared, context)
        settings = replace(self._settings, handlers=handlers.checked_by(check.admit))
        results = invocation.process(settings, records, context, refusal=check.refusal(records))
        if watcher := outcomes.watcher.get():
            watcher(results)
        pending = iter(results)

        def acknowledge(record: Any) -> None:
            if not next(pending).outcome.acknowledged:
                raise OncewardError

        processor = BatchProcessor(EventType.SQS, raise_on_entire_batch_failure=False)
        return dict(process_partial_response(event, acknowledge, processor))


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[!-\"$-~]{1,200}", name):
        raise SetupError(
            f"a consumer's name has 1 to 200 ASCII characters, no space or '#': not {name!r}"
        )


def _check_duration(setting: str, value: Any) -> None:
    if not isinstance(value, timedelta) or not timedelta(seconds=1) <= value <= timedelta(36500):
        raise SetupError(f"{setting}= takes a timedelta of 1 second to 100 years, not {value!r}")


def _records(event: Any) -> list[dict[str, Any]]:
    """Raising fails the whole batch. Any answer to an event that we misread might delete it."""
    records = event.get("Records") if isinstance(event, dict) else None
    if not isinstance(records, list) or not records:
        raise ValueError("this is not an SQS event: it has no Records")
    for index, record in enumerate(records):
        for name in ("messageId", "eventSourceARN", "body"):
            value = record.get(name) if isinstance(record, dict) else None
            if not isinstance(value, str) or not (value or name == "body"):
                raise ValueError(f"this is not an SQS event: Records[{index}] has no {name}")
    return records
