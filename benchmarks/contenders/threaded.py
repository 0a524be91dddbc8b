"""The fastest correct alternative that we know: one transaction a message, on many threads."""

import hashlib
import os
import time

from benchmarks.contenders import peer
from benchmarks.contenders.batches import Json, on_threads
from benchmarks.contenders.business import Payment, Transfer
from benchmarks.contenders.payments import charge
from benchmarks.contenders.peer import dynamodb, write

# botocore parses the CA bundle again for each new connection. The peer is spared that, as Onceward
# is, so that a connection which it opens late does not count against it.
_tls = dynamodb._endpoint.http_session._manager.connection_pool_kw["ssl_context"]
_tls.load_verify_locations(os.environ["AWS_CA_BUNDLE"])
_tls.load_verify_locations = lambda *paths: None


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


orders = on_threads(Payment, order)
transfers = on_threads(Transfer, post)
checkouts = on_threads(Transfer, check_out)
inserts = on_threads(Payment, insert)
purchases = on_threads(Payment, purchase)
