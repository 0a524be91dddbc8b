"""A service that is only listed in `services.ALL` is no stranger to a local stack."""

import json
from dataclasses import dataclass

import boto3
import pytest
from samtranslator.yaml_helper import yaml_parse

from onceward._aws import sdk
from onceward._outbox import services
from onceward._outbox.outgoing import Outgoing
from onceward.cli.init import STARTER
from onceward.local import LocalStack, StackError
from onceward.local.services import access, resources
from onceward.testing import NotExactlyOnce
from tests.projects import copy_starter


@dataclass(frozen=True)
class Log:
    name: str


class Kinesis(services.Service):
    name, destination, resource_type = "kinesis", Log, "AWS::Kinesis::Stream"
    actions = ("PutRecord",)

    def target(self, destination):
        return destination.name

    def entry(self, message):
        return {"Data": json.dumps([message.id, message.body]), "PartitionKey": "all"}

    def send(self, target, entries):
        return [sdk.client(self.name).put_record(StreamName=target, **entries[0])["SequenceNumber"]]


audit = Log("audit")


def publish(message: dict, tx):
    tx.publish(audit, message)


@pytest.fixture
def listed(monkeypatch):
    """Lists the service, also in the tables that are made from `ALL` at import."""
    service = Kinesis()
    monkeypatch.setattr(services, "ALL", (*services.ALL, service))
    monkeypatch.setitem(services.BY_NAME, service.name, service)
    monkeypatch.setitem(services.BY_RESOURCE_TYPE, service.resource_type, service)
    monkeypatch.setitem(access._TYPES, service.name, service.resource_type)
    monkeypatch.setitem(resources._MODULES, service.resource_type, "moto.kinesis.models")


def test_what_the_relay_sent_is_shown_and_checked(listed, consume):
    stack = consume(publish, audit, key="message_id()")
    stack.send({"id": "a"})
    stack.drain()
    assert [each.json for each in stack.published(audit)] == [{"id": "a"}]
    stack.reset()
    with pytest.raises(NotExactlyOnce, match="is published to audit twice, not once"):
        stack.check_exactly_once(lambda stack: stack.send({"id": "a"}))


def test_what_a_function_sent_by_itself_is_not_passed_over(listed, onceward):
    def handler(event, context):
        boto3.client("kinesis").put_record(StreamName="audit", Data=b"x", PartitionKey="all")

    stack = onceward(handler, audit)
    stack.invoke("handler", {})
    with pytest.raises(StackError, match="calls PutRecord itself"):
        stack.published()


def test_the_relays_role_is_judged(listed, tmp_path):
    stream = "  Audit: {Type: AWS::Kinesis::Stream, Properties: {Name: audit}}\n"
    template = copy_starter(tmp_path, ("  NewsTopic:", f"{stream}  NewsTopic:"))
    (tmp_path / "functions/points/app.py").write_text(
        f"from onceward import Consumer\nfrom {__name__} import publish\nconsumer = Consumer('p')\n"
        "consumer.handler(key='id')(publish)"
    )
    with LocalStack.from_template(template) as stack:
        stack.send({"id": "a"})
        stack.drain()
        assert list(map(str, stack.denied())) == [
            "RelayFunction is not allowed kinesis:PutRecord on Audit"
        ]


@pytest.mark.parametrize("service", services.ALL, ids=lambda service: service.name)
def test_every_service_carries_the_id_and_is_open_to_the_deployed_relay(service):
    assert "the-id" in repr(service.entry(Outgoing("the-id", service.name, "target", "{}")))
    template = json.dumps(yaml_parse((STARTER / "stacks/relay.yaml").read_text()))
    assert [each for each in service.actions if f'"{service.name}:{each}"' not in template] == []
