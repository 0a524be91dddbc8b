"""Receipts: Powertools' idempotency records, staged with the effects instead of written."""

from __future__ import annotations

import hashlib
import time
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from aws_lambda_powertools.utilities.idempotency import BasePersistenceLayer, IdempotencyConfig
from aws_lambda_powertools.utilities.idempotency.exceptions import IdempotencyValidationError
from aws_lambda_powertools.utilities.idempotency.persistence.datarecord import DataRecord

from onceward._core.stored.records import Record, Records, Swap
from onceward.errors import KeyReused, Retry, SetupError

LONGEST_INVOCATION = 900  # seconds
KEY_REUSED = "key reused: a different message has the same key"


def is_expired(stored: Record) -> bool:
    """TTL removes an item up to days late, so an expired record can still be in the table."""
    return _record(stored, "").is_expired


def is_live(stored: Record | None) -> bool:
    """Whether the record is a receipt, or a claim whose owner may still be running."""
    # A list of calls that holds a claim is made to look live only to earlier releases.
    if stored is None or ("claim" in stored and not is_completed(stored)):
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


@dataclass(slots=True)
class Identity:
    """What Powertools makes of a key and a fingerprint."""

    prefix: str
    data: dict[str, Any]
    id: str
    fingerprint: str


class _StagingLayer(BasePersistenceLayer):
    """Powertools' four hooks, with no I/O. They note a record, and the caller stores it."""

    record: DataRecord

    def _put_record(self, data_record: DataRecord) -> None:
        self.record = data_record

    def _get_record(self, idempotency_key: str) -> DataRecord:
        return self.record

    def _update_record(self, data_record: DataRecord) -> None:
        self.record = data_record

    def _delete_record(self, data_record: DataRecord) -> None:
        """Nothing was stored here, so there is nothing to delete."""


class Idempotency:
    """Powertools' idempotency utility, for one invocation. Any thread may use it.

    It drives the persistence layer itself, since a receipt's id is needed long before its handler
    runs. So POWERTOOLS_IDEMPOTENCY_DISABLED, which only the decorators read, has no effect.
    """

    def __init__(self, keep_seconds: int, context: Any = None) -> None:
        self._context = context
        self._config = IdempotencyConfig(
            event_key_jmespath="key",
            payload_validation_jmespath="fingerprint",
            raise_on_no_idempotency_key=True,
            expires_after_seconds=keep_seconds,
            use_local_cache=False,  # it would fill before the commit
        )
        self._idle: list[_StagingLayer] = []  # a layer serves one use at a time
        self._without_response: tuple[int, Record] = 0, {}  # and the second that it is for

    def _layer(self, prefix: str) -> _StagingLayer:
        try:
            layer = self._idle.pop()
        except IndexError:
            layer = _StagingLayer()  # type: ignore[no-untyped-call]
        if not (layer.configured and layer.function_name == prefix):
            layer.configure(self._config, key_prefix=prefix)
        return layer

    def _in_progress(self, prefix: str, data: dict[str, Any], milliseconds: int) -> DataRecord:
        layer = self._layer(prefix)
        layer.save_inprogress(data, milliseconds)
        record = layer.record
        self._idle.append(layer)
        return record

    def identify(self, prefix: str, key: Any, fingerprint: Any) -> Identity:
        data = {"key": key, "fingerprint": fingerprint}
        record = self._in_progress(prefix, data, 0)
        return Identity(prefix, data, record.idempotency_key, record.payload_hash)

    def claim(self, identity: Identity) -> Record:
        """The attributes of a record that is in progress until this invocation ends."""
        left = self._context.get_remaining_time_in_millis()
        record = self._in_progress(identity.prefix, identity.data, left)
        until = Decimal(record.in_progress_expiry_timestamp or 0)
        return _attributes(record) | {"in_progress_expiration": until}

    def completed(self, identity: Identity, response: Any) -> Record:
        """The attributes of its completed record, which is not stored yet."""
        second, made = self._without_response
        # Most handlers return nothing, and within a second their records differ only in the hash.
        if response is not None or second != (now := int(time.time())):
            layer = self._layer(identity.prefix)
            layer.save_success({"key": identity.id}, response)
            made = _attributes(layer.record) | {"data": layer.record.response_data}
            self._idle.append(layer)
            if response is None:
                self._without_response = now, made
        return {**made, "validation": identity.fingerprint}

    def is_duplicate(self, identity: Identity, stored: Record, event_type: str | None) -> bool:
        """Judges what is under its id. Raises if the key is reused, or is in progress."""
        if "status" not in stored:
            raise SetupError(
                "the item under its key has no status, so it is not a record that we can read. "
                "If the table's attributes have other names, give them in IDEMPOTENCY_LAYOUT"
            )
        if not is_live(stored):
            return False
        layer = self._layer(identity.prefix)
        layer.record = _record(stored, identity.fingerprint)
        try:
            layer.get_record(identity.data)
        except IdempotencyValidationError:
            raise KeyReused(KEY_REUSED) from None
        finally:
            self._idle.append(layer)
        if not is_completed(stored):
            raise Retry("its key is in progress in another function")
        # Two events of different types can have the same body, and so the same fingerprint. Types
        # are compared only if both have one, because a receipt of format version 1 has none.
        if event_type is not None and stored.get("event_type") not in (None, _hashed(event_type)):
            raise KeyReused("key reused: an event of another type has the same key")
        return True


def _attributes(record: DataRecord) -> Record:
    """As Powertools' own DynamoDB layer stores them."""
    return {
        "status": record.status,
        "expiration": Decimal(record.expiry_timestamp or 0),
        "validation": record.payload_hash,
    }


def receipt_id(prefix: str, key: Any) -> str:
    """`prefix` is the consumer's name, with `#type` added if the handler has a type."""
    return Idempotency(1).identify(prefix, key, None).id


def made_of(receipt: Record, event_type: str | None, message_id: str) -> Record:
    """Makes a receipt, without its id, of what `Idempotency.completed` gave."""
    receipt["message_id"], receipt["committed_at"] = message_id, Decimal(int(time.time()))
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
