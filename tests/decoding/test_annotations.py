"""Powertools' models, models that unpack their own body, and what a reused key reports."""

import base64
import gzip
import json
from pathlib import Path

import pytest
from aws_lambda_powertools.utilities.parser import models
from pydantic import BaseModel, Json, model_validator

from onceward import SetupError
from onceward._core.decoding.handlers import Handler
from onceward._sources.sqs import bodies
from onceward.errors import InvalidMessage
from tests.support import count, value

EVENTS = Path(__file__).parents[2] / "events"


def parsed(model, key, record):
    def handler(message: model, tx): ...

    if isinstance(record, str):
        record = json.loads((EVENTS / f"{record}.json").read_text())["Records"][0]
    return [Handler(handler, "c", key, None).parse(each) for each in bodies.unwrap(record)]


class Transfer(BaseModel):
    account_id: str


class TransferEvent(models.EventBridgeModel):
    detail: Transfer


class TransferRecord(models.SqsRecordModel):
    body: Json[Transfer]


@pytest.mark.parametrize(
    ("model", "key", "inner_key", "event"),
    [
        (TransferEvent, "detail.account_id", "account_id", "transfers-eventbridge"),
        (TransferRecord, "body.account_id", "account_id", "transfers-clean"),
        (models.SnsNotificationModel, "event_id()", "event_id()", "statements-sns"),
        (models.S3RecordModel, "s3.object.key", "s3.object.key", "uploads-s3"),
        (models.S3Model, "Records[-1].s3.object.key", "s3.object.key", "uploads-s3"),
        (
            models.S3SqsEventNotificationRecordModel,
            "body.Records[-1].s3.object.key",
            "s3.object.key",
            "uploads-s3",
        ),
    ],
)
def test_a_parser_model_gives_the_key_and_fingerprint_of_the_bare_message(
    model, key, inner_key, event
):
    found, bare = parsed(model, key, event), parsed(dict, inner_key, event)
    assert [(p.key, p.fingerprint) for p in found] == [(p.key, p.fingerprint) for p in bare]
    assert all(isinstance(each.message(), model) for each in found)


def test_a_model_of_the_whole_event_names_the_one_to_use():
    with pytest.raises(SetupError, match="use SqsRecordModel"):
        parsed(models.SqsModel, "Records", "transfers-clean")


class Packed(BaseModel):
    id: str
    n: int = 1

    @model_validator(mode="before")
    @classmethod
    def unpack(cls, body):
        text = body if isinstance(body, str) else body["data"]
        return json.loads(gzip.decompress(base64.b64decode(text)))


def packed(time):
    return base64.b64encode(gzip.compress(b'{"id": "a"}', mtime=time)).decode()


def test_a_validator_may_unpack_the_key():
    bodies = [packed(1), packed(2), json.dumps({"data": packed(1)})]
    found = [parsed(Packed, "id", {"messageId": "m", "body": body})[0] for body in bodies]
    assert [each.key for each in found] == ["a"] * 3
    # A body that is JSON keeps the fingerprint that it has always had.
    assert [each.fingerprint for each in found] == [{"id": "a"}] * 2 + [{"data": packed(1)}]
    with pytest.raises(InvalidMessage, match=r"not JSON.*unpack it \(BadGzipFile\)"):
        parsed(Packed, "id", {"messageId": "m", "body": "abcd"})


def test_a_reused_key_gives_advice_and_names_nothing_in_the_body(consume):
    stack = consume(count)
    stack.send({"id": "a", "alice": 1}, {"id": "a", "alice": 2})
    invocation = stack.deliver()
    assert "fields that must agree in fingerprint=" in invocation.results[1].reason
    assert "alice" not in invocation.output + str(stack.items("idempotency"))


def test_a_fingerprint_that_finds_nothing_is_reported_once_and_the_body_counts(consume, caplog):
    stack = consume(count, fingerprint="amuont")
    stack.send({"id": "a", "n": 1}, {"id": "b", "n": 1}, {"id": "a", "n": 2})
    invocation = stack.deliver()
    assert (invocation.outcomes, value(stack)) == (["committed", "committed", "poison"], 2)
    assert "fingerprint='amuont' found nothing" in invocation.results[2].reason
    (warning,) = (each for each in caplog.records if "found nothing" in each.message)
    assert warning.expression == "fingerprint='amuont'"
