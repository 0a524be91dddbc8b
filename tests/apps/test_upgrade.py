"""A stack that was deployed from the released templates takes today's without losing anything.

released-resources.json holds their queues, tables, topics, subscriptions and keys, from 09d7e37.
"""

import json
from pathlib import Path

import pytest
from samtranslator.yaml_helper import yaml_parse

from onceward.cli.init import STARTER
from onceward.local import LocalStack
from tests.projects import ROOT

RELEASED = json.loads(Path(__file__).with_name("released-resources.json").read_text())
projects = pytest.mark.parametrize(("name", "folder"), [("examples", ROOT), ("starter", STARTER)])


@projects
def test_what_holds_data_or_subscribers_is_unchanged_and_in_the_same_stack(name, folder):
    """Before you let a property differ, look up that CloudFormation updates it in place."""
    resources = yaml_parse((folder / "template.yaml").read_text())["Resources"]
    assert {key: resources.get(key) for key in RELEASED[name]} == RELEASED[name]


@projects
def test_nothing_in_a_nested_stack_has_a_name_that_the_old_resource_still_holds(name, folder):
    blueprint = LocalStack.from_template(folder).blueprint
    moved = [blueprint.resources[each] for each in blueprint.nested_paths]
    assert len(moved) >= 18
    assert [each.logical_id for each in moved if not each.generated] == []


def test_a_new_relay_reads_the_whole_stream_and_a_rollback_keeps_the_role_of_its_schedules():
    resources = yaml_parse((STARTER / "stacks/relay.yaml").read_text())["Resources"]
    event = resources["Function"]["Properties"]["Events"]["Receipts"]["Properties"]
    assert event["StartingPosition"] == "TRIM_HORIZON"
    assert resources["SchedulerRole"]["DeletionPolicy"] == "Retain"


@projects
def test_a_deployment_may_expand_nested_stacks(name, folder):
    assert "CAPABILITY_AUTO_EXPAND" in (folder / "samconfig.toml").read_text()
