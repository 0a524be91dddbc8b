"""Receipts: Powertools' idempotency records, staged with the effects instead of written."""

from __future__ import annotations

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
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

from onceward._core.stored.records import Record, Records, Swap
from onceward.errors import KeyReused, Retry, SetupError

LONGEST_INVOCATION = 900  # seconds
KEY_REUSED = "key reused: a different message has the same key"
_DISABLED = "POWERTOOLS_IDEMPOTENCY_DISABLED"


class _Switch:
    """Powertools' switch for tests would run handlers with no receipt, so it is hidden.

    The environment belongs to the whole process, so it comes back when the last thread is done.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._setting: str | None = None

    @contextmanager
    def hidden(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            self._setting = os.environ.pop(_DISABLED, self._setting)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and self._setting is not None:
                    os.environ[_DISABLED], self._setting = self._setting, None


always_enabled = _Switch().hidden


def is_expired(stored: Record) -> bool:
    """TTL removes an item up to days late, so an expired record can still be in the table."""
    return _record(stored, "").is_expired


def is_live(stored: Record | None) -> bool:
    """Whether the record is a receipt, or a claim whose owner may still be running."""
    if stored is None:
        return False
    claimed_until = stored.get("in_progress_expiration")
    if not is_completed(stored) and claimed_until and claimed_until < time.time() * 1000:
        return False
    return not is_expired(stored)


def is_completed(stored: Record | None) -> bool:
    return stored is not None and stored.get("status") == "COMPLETED"


def _record(stored: Record, fingerprint: str) -> DataRecord:
    return DataRecord(
        stored["id"],
        status=stored.get("status", ""),
        expiry_timestamp=stored.get("expiration"),
        in_progress_expiry_timestamp=stored.get("in_progress_expiration"),
        # A record from a recipe without validation has no hash, and is a receipt all the same.
        payload_hash=stored.get("validation") or fingerprint,
    )


def attributes_of(record: DataRecord) -> Record:
    """The record as Powertools' own DynamoDB layer stores it."""
    item = {
        "status": record.status,
        "expiration": Decimal(record.expiry_timestamp or 0),
        "validation": record.payload_hash,
    }
    if record.in_progress_expiry_timestamp is None:
        return item | {"data": record.response_data}
    return item | {"in_progress_expiration": Decimal(record.in_progress_expiry_timestamp)}


class _Data(dict[str, Any]):
    """Powertools copies its data in case the function changes it. No handler ever sees this."""

    def __deepcopy__(self, memo: Any) -> _Data:
        return self


class Identity(NamedTuple):
    """What Powertools makes of a key and a fingerprint."""

    prefix: str
    data: _Data
    id: str
    fingerprint: str


class _StagingLayer(BasePersistenceLayer):
    """Powertools' four hooks, with no I/O. They note the records, and the caller stores them."""

    stored: Record | None = None
    claim: Any = None
    prefix: str | None = None
    once: Callable[..., Any]  # Powertools' wrapper for that prefix, on this layer
    completed: DataRecord | None = None

    def _put_record(self, data_record: DataRecord) -> None:
        self.claim = data_record
        if is_live(self.stored):
            # Given `old_data_record`, Powertools would skip its check of the payload.
            raise IdempotencyItemAlreadyExistsError

    def _get_record(self, idempotency_key: str) -> DataRecord:
        assert self.stored is not None
        return _record(self.stored, self.claim.payload_hash)

    def _update_record(self, data_record: DataRecord) -> None:
        self.completed = data_record

    def _delete_record(self, data_record: DataRecord) -> None:
        """Nothing was stored here, so there is nothing to delete."""


class _Layers:
    """A persistence layer serves one function at a time, so each use takes one from here."""

    def __init__(self, keep_seconds: int, context: Any, **expressions: Any) -> None:
        self.config = IdempotencyConfig(
            raise_on_no_idempotency_key=True,
            expires_after_seconds=keep_seconds,
            use_local_cache=False,  # it would fill before the commit
            lambda_context=context,
            **expressions,
        )
        self.idle: list[_StagingLayer] = []

    def take(self, stored: Record | None) -> _StagingLayer:
        try:
            layer = self.idle.pop()
        except IndexError:
            layer = _StagingLayer()  # type: ignore[no-untyped-call]
        layer.stored, layer.completed = stored, None
        return layer


class Idempotency:
    """Powertools' idempotency utility, for one invocation. Any thread may use it."""

    def __init__(self, keep_seconds: int, context: Any = None) -> None:
        expressions = {"event_key_jmespath": "key", "payload_validation_jmespath": "fingerprint"}
        self._validating = _Layers(keep_seconds, context, **expressions)
        # With no stored record there is nothing to validate against. These layers are given the
        # bare key, which spares hashing the fingerprint twice more for each message.
        self._plain = _Layers(keep_seconds, context)

    def identify(self, prefix: str, key: Any, fingerprint: Any) -> Identity:
        data, layer = _Data(key=key, fingerprint=fingerprint), self._validating.take(None)
        layer.configure(self._validating.config, key_prefix=prefix)
        layer.save_inprogress(data, remaining_time_in_millis=0)
        identity = Identity(prefix, data, layer.claim.idempotency_key, layer.claim.payload_hash)
        self._validating.idle.append(layer)
        return identity

    def run(
        self, identity: Identity, stored: Record | None, function: Callable[[DataRecord], Any]
    ) -> DataRecord | None:
        """Run `function(claim)` and return the completed record, which is not stored yet.

        If `stored` is a completed record, the function does not run and the result is None.
        """
        if stored and "status" not in stored:
            raise SetupError(
                "the item under its key has no status, so it is not a record that we can read. "
                "If the table's attributes have other names, give them in IDEMPOTENCY_LAYOUT"
            )
        layers = self._plain if stored is None else self._validating
        layer, ran = layers.take(stored), False

        def claimed() -> Any:
            nonlocal ran
            if layer.claim is None:
                raise Retry(f"{_DISABLED} was set while the batch was running")
            ran, layer.claim.payload_hash = True, identity.fingerprint
            return function(layer.claim)

        if layer.prefix != identity.prefix:
            layer.prefix = identity.prefix
            layer.once = idempotent_function(
                lambda data, claimed: claimed(),
                data_keyword_argument="data",
                persistence_store=layer,
                config=layers.config,
                key_prefix=identity.prefix,
            )
        layer.claim = None
        try:
            data = identity.data["key"] if stored is None else identity.data
            layer.once(data=data, claimed=claimed)
        except (IdempotencyValidationError, IdempotencyAlreadyInProgressError) as error:
            if ran:  # it came from an idempotent function of the handler's own
                raise
            if isinstance(error, IdempotencyValidationError):
                raise KeyReused(KEY_REUSED) from None
            raise Retry("its key is in progress in another function") from None
        else:
            if completed := layer.completed:
                completed.payload_hash = identity.fingerprint
        finally:
            layers.idle.append(layer)
        return completed

    def is_duplicate(self, identity: Identity, stored: Record, event_type: str | None) -> bool:
        """Powertools judges a live record. Raises if the key is reused, or is in progress."""
        # It runs the function only if the record has expired between our look and its own.
        if self.run(identity, stored, lambda _: None) is not None:
            return False
        # Two events of different types can have the same body, and so the same fingerprint. Types
        # are compared only if both have one, because a receipt of format version 1 has none.
        if event_type is not None and stored.get("event_type") not in (None, _hashed(event_type)):
            raise KeyReused("key reused: an event of another type has the same key")
        return True


def receipt_id(prefix: str, key: Any) -> str:
    """`prefix` is the consumer's name, with `#type` added if the handler has a type."""
    return Idempotency(1).identify(prefix, key, None).id


def made_of(record: DataRecord, event_type: str | None, extras: Record) -> Record:
    """A receipt, without its id."""
    receipt = attributes_of(record) | extras
    receipt["committed_at"] = Decimal(int(time.time()))
    if event_type is not None:
        receipt["event_type"] = _hashed(event_type)
    return receipt


def is_for(stored: Record | None, identity: Identity) -> bool:
    """Whether it is a receipt, and that of this very message."""
    if stored is None or not is_completed(stored):
        return False
    fingerprint = stored.get("validation") or identity.fingerprint  # see `_record`
    return bool(stored["id"] == identity.id and fingerprint == identity.fingerprint)


def _hashed(event_type: str) -> str:
    return hashlib.sha256(ascii(event_type).encode()).hexdigest()[:16]


def limit_claim(records: Records, stored: Record) -> None:
    """Give an end to a claim that has none, or it would block its key until it expires.

    The usual recipe writes such claims when it is not given the Lambda context. Whoever holds one
    cannot run for longer than any invocation can.
    """
    if stored.get("status") != "INPROGRESS" or stored.get("in_progress_expiration"):
        return
    end = Decimal(int((time.time() + LONGEST_INVOCATION) * 1000))
    limited = stored | {"in_progress_expiration": end}
    records.swap(
        [[Swap(stored["id"], stored, limited)]]
    )  # if it fails, the next receive tries again
