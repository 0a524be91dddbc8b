"""The floor: a bare loop that does only the work which Onceward leaves to its libraries.

It validates with Pydantic, passes each message through Powertools twice, and sends Onceward's
packs through Onceward's client. It is a yardstick and not a peer, because a duplicate, a decline
or any other failure stops it.
"""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from aws_lambda_powertools.utilities.idempotency import (
    BasePersistenceLayer,
    IdempotencyConfig,
    idempotent_function,
)
from aws_lambda_powertools.utilities.idempotency.persistence.datarecord import DataRecord

from benchmarks.contenders import peer
from benchmarks.contenders.batches import Json, report
from benchmarks.contenders.business import Payment, Transfer
from onceward._aws import sdk
from onceward._stores.dynamodb.api.packing import _best_size

M = TypeVar("M", Payment, Transfer)
Staged = list[tuple[M, Json]]  # each message, and the put of its receipt
Actions = list[Json]

_KEEP = 60 * 86400
_client = sdk.client("dynamodb")
gc.set_threshold(20_000, 0, 0)  # as Onceward does for the length of an invocation


class _Noting(BasePersistenceLayer):
    """Powertools' four hooks, with no I/O."""

    record: DataRecord

    def _put_record(self, data_record: DataRecord) -> None:
        self.record = data_record

    _update_record = _delete_record = _put_record

    def _get_record(self, idempotency_key: str) -> DataRecord:
        raise LookupError("nothing is stored here")


def _handler(
    name: str, model: type[M], related: Callable[[Staged[M]], list[Actions]]
) -> Callable[[Json, Any], Json]:
    """`related` gives the batch's actions, in sets that share no item."""
    naming, running = _Noting(), _Noting()  # type: ignore[no-untyped-call]
    both = IdempotencyConfig(event_key_jmespath="key", payload_validation_jmespath="fingerprint")
    naming.configure(both, key_prefix=name)
    config = IdempotencyConfig(expires_after_seconds=_KEEP)
    once = idempotent_function(
        lambda key: None,
        data_keyword_argument="key",
        persistence_store=running,
        config=config,
        key_prefix=name,
    )

    def stage(record: Json) -> tuple[M, Json]:
        message = model.model_validate_json(record["body"])
        data = {"key": message.id, "fingerprint": message.model_dump()}
        naming.save_inprogress(data, remaining_time_in_millis=0)
        once(key=message.id)
        receipt = {
            "id": {"S": naming.record.idempotency_key},
            "status": {"S": running.record.status},
            "expiration": {"N": str(running.record.expiry_timestamp)},
            "validation": {"S": naming.record.payload_hash},
            "data": {"S": running.record.response_data},
            "message_id": {"S": record["messageId"]},
            "committed_at": {"N": str(int(time.time()))},
        }
        put = {"TableName": peer.IDEMPOTENCY, "Item": receipt}
        return message, {"Put": put | {"ConditionExpression": "attribute_not_exists(id)"}}

    def handler(event: Json, context: Any) -> Json:
        config.register_lambda_context(context)
        staged = [stage(record) for record in event["Records"]]
        sent = [sdk.start_and_see_off(partial(_send, pack)) for pack in _packs(related(staged))]
        if any(job.result() for job in sent):
            raise ValueError("a condition failed, and the floor has no answer to that")
        report(event["Records"], 0)
        return {"batchItemFailures": []}

    return handler


def _packs(sets: list[Actions]) -> Iterator[Actions]:
    left, limit, pack = sum(map(len, sets)), 0, Actions()
    for actions in sets:
        if len(pack) + len(actions) > limit:
            if pack:
                yield pack
            limit, pack = _best_size(left, 0), []
        pack += actions
        left -= len(actions)
    yield pack


def _send(pack: Actions) -> dict[int, Json]:
    return peer.write(_client.transact_write_items, TransactItems=pack)


def _entries(staged: Staged[Payment]) -> list[Actions]:
    return [[{"Put": peer.entry(payment)}, receipt] for payment, receipt in staged]


def _moves(staged: Staged[Transfer]) -> list[Actions]:
    """A transaction may name an item only once, so transfers that share an account are summed."""
    changes: dict[str, int] = {}
    # The accounts and the receipts of the set that each account is in.
    sets: dict[str, tuple[list[str], Actions]] = {}
    for transfer, receipt in staged:
        accounts, receipts = joined = list[str](), [receipt]
        for account, sign in ((transfer.source, -1), (transfer.target, 1)):
            changes[account] = changes.get(account, 0) + sign * transfer.cents
            if account not in accounts:
                earlier = sets.get(account, ([account], []))
                accounts += earlier[0]
                receipts += earlier[1]
        sets |= dict.fromkeys(accounts, joined)
    return [
        [*(peer.add(each, changes[each]) for each in accounts), *receipts]
        for account, (accounts, receipts) in sets.items()
        if account == accounts[0]
    ]


transfers = _handler("transfers", Transfer, _moves)
inserts = _handler("inserts", Payment, _entries)
