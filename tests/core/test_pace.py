"""Pause, and the ceiling on calls a second."""

import time
from dataclasses import dataclass
from email.utils import formatdate
from typing import Annotated

import pytest
from pydantic import AfterValidator

from onceward import Pause
from tests.support import delays, ids


@pytest.mark.parametrize("after", [600, "nonsense"])
def test_a_subclass_may_set_its_own_wait(consume, after):
    class Limited(Pause):
        def __init__(self):
            self.after = after

    def handler(message: dict, tx):
        if message["id"] == "b":
            raise Limited

    stack = consume(handler)
    stack.send(*ids("a", "b"))
    assert stack.deliver().outcomes == ["committed", "failed"]


def test_a_pause_from_a_validator_is_a_retry(consume):
    def limited(name):
        raise Pause(after=7)

    @dataclass
    class Job:
        id: Annotated[str, AfterValidator(limited)]

    def handler(job: Job, tx): ...

    stack = consume(handler)
    stack.send(*ids("a"))
    assert delays(stack.deliver()) == [7]


def test_a_retry_after_header_may_be_a_date():
    header = formatdate(time.time() + 90, usegmt=True)
    assert Pause(after=header).seconds == pytest.approx(90, abs=5)
