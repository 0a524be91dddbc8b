"""The fastest correct alternative that we know: one transaction a message, on many threads."""

import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import BaseModel

from benchmarks.contenders import peer
from benchmarks.contenders.business import Payment, Transfer
from benchmarks.contenders.payments import charge
from benchmarks.contenders.peer import Json, dynamodb, write

pool = ThreadPoolExecutor(peer.THREADS)

# botocore parses the CA bundle again for each new connection. The peer is spared that, as Onceward
# is, so that a connection which it opens late does not count against it.
_tls = dynamodb._endpoint.http_session._manager.connection_pool_kw["ssl_context"]
_tls.load_verify_locations(os.environ["AWS_CA_BUNDLE"])
_tls.load_verify_locations = lambda *paths: None


def consumer(model: type[BaseModel], effect: Callable[..., None]) -> Callable[[Json, Any], Json]:
    def run_group(records: list[Json]) -> list[Json]:
        """Returns the records that failed: after the first, order holds the rest."""
        for position, record in enumerate(records):
            try:
                effect(model.model_validate_json(record["body"]))
            except Exception:
                peer.logger.exception("failed", message_id=record["messageId"])
                return records[position:]
        return []

    def handler(event: Json, context: Any) -> Json:
        groups: dict[str, list[Json]] = {}
        for record in event["Records"]:
            group = record["attributes"].get("MessageGroupId", record["messageId"])
            groups.setdefault(group, []).append(record)
        failed = [record for rest in pool.map(run_group, groups.values()) for record in rest]
        peer.report(event["Records"], len(failed))
        return {"batchItemFailures": [{"itemIdentifier": r["messageId"]} for r in failed]}

    return handler


def commit(message: Transfer | Payment, *effects: Json) -> set[int]:
    """The positions of the effects whose conditions failed. A duplicate has none."""
    fingerprint = {"S": hashlib.md5(message.model_dump_json().encode()).hexdigest()}
    receipt = {
        "TableName": peer.IDEMPOTENCY,
        "Item": {
            "id": {"S": message.id},
            "expiration": {"N": str(int(time.time()) + 60 * 86400)},
            "validation": fingerprint,
        },
        "ConditionExpression": "attribute_not_exists(id)",
        "ReturnValuesOnConditionCheckFailure": "ALL_OLD",
    }
    failed = write(dynamodb.transact_write_items, TransactItems=[*effects, {"Put": receipt}])
    if (duplicate := failed.get(len(effects))) is None:
        return set(failed)
    if duplicate["Item"]["validation"] != fingerprint:
        raise ValueError("the key was used by another message")
    return set()


def post(transfer: Transfer) -> None:
    failed = commit(transfer, *peer.move(transfer))
    if 0 in failed:
        commit(transfer, {"Put": peer.decline(transfer)})
    elif failed:
        raise LookupError("no such account")


def check_out(transfer: Transfer) -> None:
    """It keeps no result, and leaves a repeated charge for the provider's key to stop."""
    charge(transfer.id, transfer.cents, idempotency_key=f"{peer.IDEMPOTENCY}-{transfer.id}")
    post(transfer)


def insert(payment: Payment) -> None:
    if commit(payment, {"Put": peer.entry(payment)}):
        raise ValueError("the entry exists")


def purchase(payment: Payment) -> None:
    while commit(payment, {"Update": peer.spend(payment)}):
        pass


def order(payment: Payment) -> None:
    while True:
        put, guard = peer.place(payment)
        if not commit(payment, {"Put": put}, {"Update": guard}):
            return


orders = consumer(Payment, order)
transfers = consumer(Transfer, post)
checkouts = consumer(Transfer, check_out)
inserts = consumer(Payment, insert)
purchases = consumer(Payment, purchase)
