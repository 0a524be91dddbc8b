"""Receipts: Powertools' idempotency records, staged with the effects instead of written."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from aws_lambda_powertools.utilities.idempotency import (
    BasePersistenceLayer,
    IdempotencyConfig,
    idempotent_function,
)
from aws_lambda_powertools.utilities.idempotency.exceptions import (
    IdempotencyAlreadyInProgressError,
    IdempotencyItemAlreadyExistsError,
    IdempotencyValidationError,
)
from aws_lambda_powertools.utilities.idempotency.persistence.datarecord import DataRecord

from onceward._data import values
from onceward._data.plans import Change, Guard, Write
from onceward._data.values import ABSENT, Attributes
from onceward.errors import KeyReused, Retry

_DISABLED = "POWERTOOLS_IDEMPOTENCY_DISABLED"
_ABSENT = Guard(exists=False)


@contextmanager
def always_enabled() -> Iterator[None]:
    """Powertools' switch for tests would run handlers with no receipt."""
    setting = os.environ.pop(_DISABLED, None)
    try:
        yield
    finally:
        if setting is not None:
            os.environ[_DISABLED] = setting


def is_live(stored: Attributes | None) -> bool:
    """TTL removes records days late, and the usual recipe leaves claims behind when it dies."""
    if stored is None:
        return False
    now = time.time()
    claimed_until = stored.get("in_progress_expiration")
    if stored.get("status") == "INPROGRESS" and claimed_until and claimed_until < now * 1000:
        return False
    return not _record(stored, "").is_expired


def _record(stored: Attributes, fingerprint: str) -> DataRecord:
    return DataRecord(
        stored["id"],
        status=stored.get("status", ""),
        expiry_timestamp=stored.get("expiration"),
        in_progress_expiry_timestamp=stored.get("in_progress_expiration"),
        # A record from a recipe without validation has no hash, and is a receipt all the same.
        payload_hash=stored.get("validation") or fingerprint,
    )


class _Data(dict[str, Any]):
    """Powertools copies its data in case the function changes it. No handler ever sees this."""

    def __deepcopy__(self, memo: Any) -> _Data:
        return self


class Identity(NamedTuple):
    prefix: str
    data: _Data
    id: str
    fingerprint: str


class _StagingLayer(BasePersistenceLayer):
    """Powertools' four hooks, with no I/O. The commit's condition stands in for the claim."""

    stored: Attributes | None = None
    claim: DataRecord
    completed: DataRecord | None = None

    def _put_record(self, data_record: DataRecord) -> None:
        self.claim = data_record
        if is_live(self.stored):
            # Raised with `old_data_record`, it would skip payload validation.
            raise IdempotencyItemAlreadyExistsError

    def _get_record(self, idempotency_key: str) -> DataRecord:
        assert self.stored is not None
        return _record(self.stored, self.claim.payload_hash)

    def _update_record(self, data_record: DataRecord) -> None:
        self.completed = data_record

    def _delete_record(self, data_record: DataRecord) -> None:
        """Nothing was claimed."""


class Receipts:
    """For one invocation on one thread, as a persistence layer is not safe to share."""

    def __init__(self, keep_seconds: int, context: Any = None) -> None:
        self._layer = _StagingLayer()  # type: ignore[no-untyped-call]
        self._config = IdempotencyConfig(
            event_key_jmespath="key",
            payload_validation_jmespath="fingerprint",
            raise_on_no_idempotency_key=True,
            expires_after_seconds=keep_seconds,
            use_local_cache=False,  # it would fill before the commit
            lambda_context=context,
        )
        self._wrappers: dict[str, Callable[..., None]] = {}

    def identify(self, prefix: str, key: Any, fingerprint: Any) -> Identity:
        data = _Data(key=key, fingerprint=fingerprint)
        self._layer.stored = None
        self._layer.configure(self._config, key_prefix=prefix)
        self._layer.save_inprogress(data, remaining_time_in_millis=0)
        claim = self._layer.claim
        return Identity(prefix, data, claim.idempotency_key, claim.payload_hash)

    def run(
        self, identity: Identity, stored: Attributes | None, handler: Callable[[], None]
    ) -> DataRecord | None:
        """The record to commit with the handler's effects, or None if `stored` is its receipt."""
        if identity.prefix not in self._wrappers:
            self._wrappers[identity.prefix] = idempotent_function(
                lambda data, handler: handler(),
                data_keyword_argument="data",
                persistence_store=self._layer,
                config=self._config,
                key_prefix=identity.prefix,
            )
        ran = False

        def noted() -> None:
            nonlocal ran
            ran = True
            handler()

        self._layer.stored, self._layer.completed = stored, None
        try:
            with always_enabled():
                self._wrappers[identity.prefix](data=identity.data, handler=noted)
        except (IdempotencyValidationError, IdempotencyAlreadyInProgressError) as error:
            if ran:  # from an idempotent function of the handler's own
                raise
            if isinstance(error, IdempotencyValidationError):
                raise KeyReused("key reused: a different message has the same key") from None
            raise Retry("its key is in progress in another function") from None
        if ran and self._layer.completed is None:
            raise Retry(f"Powertools staged no receipt, as {_DISABLED} was set meanwhile")
        return self._layer.completed


def receipt_id(prefix: str, key: Any) -> str:
    """`prefix` is the consumer's name, with `#type` added if its handlers have types."""
    return Receipts(1).identify(prefix, key, None).id


def change(record: DataRecord, lapsed: Attributes | None, extras: Attributes) -> Change:
    """Stores the record, if there is none or the lapsed one is still there."""
    guard = _ABSENT
    if lapsed is not None:
        names = ("status", "expiration", "in_progress_expiration")
        guard = Guard(True, {name: lapsed.get(name, ABSENT) for name in names})
    item = {
        "status": record.status,
        "expiration": values.number(record.expiry_timestamp, "expiration"),
        "data": record.response_data,
        "validation": record.payload_hash,
        "committed_at": values.number(int(time.time()), "committed_at"),
    }
    return Change(guard, Write(item | extras, replaces=True))
