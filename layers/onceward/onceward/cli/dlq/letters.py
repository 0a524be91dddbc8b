"""A dead letter, why it failed, and whether its effects were committed despite that."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onceward._data.values import Attributes
from onceward._decode.envelopes import MAX_RECORDS
from onceward._dynamodb import failure_records
from onceward._dynamodb.failure_records import FailureRecord
from onceward._dynamodb.receipts import receipt_id
from onceward.cli.common.output import timestamp
from onceward.cli.deployed.deployment import Source
from onceward.cli.deployed.items import get_items
from onceward.cli.dlq.reader import Received
from onceward.local.names import short_name


@dataclass(frozen=True)
class Verdict:
    """Whether a dead letter's effects were committed."""

    committed: str  # "yes", "no", "partly" or "unknown"
    why: str
    # True if the effects are committed and no receipt would stop a redrive from repeating them.
    would_repeat: bool = False


@dataclass(frozen=True)
class Letter:
    message: Received
    source: Source | None  # None when it cannot be told which queue it came from
    record: FailureRecord | None
    verdict: Verdict

    @property
    def id(self) -> str:
        return str(self.message["MessageId"])

    @property
    def system(self) -> Mapping[str, str]:
        return dict(self.message.get("Attributes", {}))

    @property
    def group(self) -> str | None:
        return self.system.get("MessageGroupId")

    @property
    def attributes(self) -> dict[str, Any]:
        """As SendMessage takes them."""
        kept = ("DataType", "StringValue", "BinaryValue")
        return {
            name: {part: value[part] for part in kept if part in value}
            for name, value in self.message.get("MessageAttributes", {}).items()
        }

    @property
    def reason(self) -> str:
        if self.record is None:
            return "no failure record"
        if self.record.running:
            return "ProcessDied: the process ended while the message was running"
        parts = filter(None, (self.record.error_type, self.record.reason))
        return ": ".join(parts) or self.record.outcome

    def summary(self) -> dict[str, Any]:
        """Everything but the message's content."""
        return {
            "id": self.id,
            "consumer": self.source.name if self.source else None,
            "sent_at": timestamp(int(self.system["SentTimestamp"]) / 1000),
            "group": self.group,
            "reason": self.reason,
            "committed": self.verdict.committed,
            "committed_why": self.verdict.why,
            "failure": vars(self.record) if self.record else None,
        }

    def with_content(self) -> dict[str, Any]:
        content = {"body": self.message["Body"], "attributes": self.attributes}
        return self.summary() | content | {"system_attributes": self.system}


def to_letters(dynamodb: Any, sources: Sequence[Source], page: Sequence[Received]) -> list[Letter]:
    """Letters for messages from the dead-letter queue that `sources` share."""
    known: dict[str, tuple[FailureRecord, Verdict]] = {}
    wanted = [failure_records.record_id(message["MessageId"]) for message in page]
    for table in {source.table for source in sources}:
        records = list(map(FailureRecord.from_item, get_items(dynamodb, table, wanted).values()))
        receipts = get_items(dynamodb, table, (key for one in records for key in one.receipts))
        known |= {one.message_id: (one, verdict_of(one, receipts)) for one in records}
    unrecorded = None, Verdict("unknown", "it has no failure record, so its key is not known")
    letters = []
    for message in page:
        record, verdict = known.get(message["MessageId"], unrecorded)
        letters.append(Letter(message, _origin(message, record, sources), record, verdict))
    return letters


def verdict_of(record: FailureRecord, receipts: Mapping[str, Attributes]) -> Verdict:
    unparsed = record.error_type == "InvalidMessage"
    # A consumer may be keyed on the SQS message id, which a redrive changes. To detect that, work
    # out the keys that message_id() would give for each record in this message.
    count = MAX_RECORDS if unparsed or len(record.receipts) > 1 else 1
    own = [record.message_id, *(f"{record.message_id}#{n}" for n in range(1, count))]
    prefixes = {key.rpartition("#")[0] for key in record.receipts.keys() & receipts.keys()}
    by_sqs_id = {receipt_id(prefix, key) for prefix in prefixes for key in own}
    each = [
        _judge(receipts.get(key), fingerprint, key in by_sqs_id)
        for key, fingerprint in record.receipts.items()
    ]
    if unparsed:
        each.append(Verdict("no", "it does not parse or has no key, so no handler ran"))
    if not each:
        return Verdict("unknown", "its failure record does not name its key")
    if len(each) == 1:
        return each[0]
    answers = [verdict.committed for verdict in each]
    repeats = any(verdict.would_repeat for verdict in each)
    if len(set(answers)) == 1:
        return replace(each[0], would_repeat=repeats)
    if "yes" not in answers or "no" not in answers:
        return Verdict("unknown", each[answers.index("unknown")].why, repeats)
    return Verdict("partly", f"{answers.count('yes')} of its records committed", repeats)


def _judge(receipt: Attributes | None, fingerprint: str, by_sqs_id: bool) -> Verdict:
    if receipt is None:
        return Verdict("no", "its key has no receipt")
    if receipt.get("status") != "COMPLETED":
        return Verdict("unknown", "Powertools' idempotency marked its key as in progress")
    if not receipt.get("validation") or not fingerprint:
        return Verdict("unknown", "its key has a receipt, with no payload hash to compare")
    if receipt["validation"] != fingerprint:
        return Verdict("no", "its key has a receipt, but for another payload")
    if receipt.get("discarded"):
        return Verdict("no", "the handler discarded it; a redrive changes nothing")
    when = f" at {timestamp(int(receipt['committed_at']))}" if "committed_at" in receipt else ""
    if receipt.get("expiration", time.time()) < time.time():
        return Verdict("yes", f"committed{when}, and its receipt has expired", would_repeat=True)
    if by_sqs_id:
        why = f"committed{when}, keyed on its SQS id, which a redrive changes"
        return Verdict("yes", why, would_repeat=True)
    return Verdict("yes", f"committed{when}; a redrive is a harmless duplicate")


def _origin(
    message: Received, record: FailureRecord | None, sources: Sequence[Source]
) -> Source | None:
    if arn := message.get("Attributes", {}).get("DeadLetterQueueSourceArn"):
        return next((source for source in sources if source.queue.arn == arn), None)
    if len({source.queue.arn for source in sources}) == 1:
        return sources[0]
    consumer = short_name(record.consumer) if record else None
    return next((source for source in sources if source.name == consumer), None)
