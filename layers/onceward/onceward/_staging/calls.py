"""Effects outside DynamoDB, under Powertools' ordinary claim-and-complete record."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from aws_lambda_powertools.utilities.idempotency import (
    DynamoDBPersistenceLayer,
    IdempotencyConfig,
    idempotent_function,
)
from aws_lambda_powertools.utilities.idempotency.exceptions import (
    BaseError,
    IdempotencyAlreadyInProgressError,
    IdempotencyValidationError,
)

from onceward._aws import sdk
from onceward._data import exact_json
from onceward._data.reasons import error_code
from onceward._dynamodb import receipts
from onceward._staging import call_results
from onceward._staging.draft import Aborted, Draft
from onceward.errors import Interrupt, InvalidEffect, Retry, StoreError, UsageError

T = TypeVar("T")


class Uncertain(Interrupt):
    """Run again once earlier mates have committed, taking nothing on trust."""


class _Client:
    """Gives Powertools' layer our retries and our deadline."""

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        if not operation.endswith("_item"):
            raise AttributeError(operation)
        return lambda **given: sdk.run(partial(sdk.request, "dynamodb", operation, **given))


class Calls:
    def __init__(self, table: str, keep_seconds: int, context: Any) -> None:
        self._table = table
        self._keep_seconds = keep_seconds
        self._context = context

    def make(
        self,
        draft: Draft,
        receipt_id: str,
        name: str,
        function: Callable[..., T],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> T:
        if not draft.certain:
            draft.stop(Uncertain())  # a call cannot be rolled back
        try:
            data = {"name": name, "arguments": _arguments(name, function, args, kwargs)}
        except UsageError as error:
            draft.stop(Aborted(error))
        key = hashlib.sha256(f"{receipt_id}\n{name}".encode()).hexdigest()[:32]
        raised: list[Exception] = []

        def call(data: Any) -> Any:
            try:
                result = function(*args, idempotency_key=key, **kwargs)
            except Exception as error:
                raised.append(error)
                raise
            return call_results.dump(result, function)

        try:
            with receipts.always_enabled():
                stored = self._once(call, receipt_id)(data=data)
        except BaseError as error:
            if error in raised:
                raise
            draft.stop(Aborted(_explained(error, name)))
        try:
            return cast(T, call_results.load(stored, function))
        except ValueError as error:
            draft.stop(Aborted(InvalidEffect(f"tx.call({name!r}) was made, but {error}")))

    def _once(self, call: Callable[..., Any], receipt_id: str) -> Any:
        # A layer for each call: a shared one mixes up the key prefixes of nested functions.
        return idempotent_function(
            call,
            data_keyword_argument="data",
            persistence_store=DynamoDBPersistenceLayer(self._table, boto3_client=_Client()),
            key_prefix=f"{receipt_id}#call",
            config=IdempotencyConfig(
                event_key_jmespath="name",
                payload_validation_jmespath="arguments",
                raise_on_no_idempotency_key=True,
                expires_after_seconds=self._keep_seconds,
                lambda_context=self._context,
            ),
        )


def _arguments(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not isinstance(name, str) or not name:
        raise UsageError("tx.call takes a name first, such as 'charge'")
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"tx.call({name!r}) takes a plain function, not an async one")
    try:
        inspect.signature(function).bind(*args, idempotency_key="", **kwargs)
    except (TypeError, ValueError):
        raise UsageError(
            f"tx.call({name!r}): the function must take these arguments and idempotency_key="
        ) from None
    try:
        return exact_json.canonical([args, kwargs])
    except ValueError:
        raise UsageError(
            f"tx.call({name!r}): arguments must be data; bind a client with functools.partial"
        ) from None


def _explained(error: BaseError, name: str) -> UsageError | Retry | StoreError:
    if isinstance(error, IdempotencyValidationError):
        return UsageError(f"tx.call({name!r}) was made earlier with other arguments")
    if isinstance(error, IdempotencyAlreadyInProgressError):
        return Retry(f"tx.call({name!r}) is in progress in another invocation")
    cause = error_code(error.__cause__ or error)
    return StoreError(f"the record of tx.call({name!r}) could not be kept: {cause}")
