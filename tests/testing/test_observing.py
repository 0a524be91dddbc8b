"""`observe=` on a template, whose functions run their own copies of their modules."""

import pytest

from onceward.local import StackError
from onceward.testing import NotExactlyOnce, load
from tests.projects import copy_starter

PAYS_TWICE = """
import os
from onceward import Consumer
import provider

consumer = Consumer("points")

@consumer.handler(key="id")
def pay(message: dict, tx):
    provider.sent.append(message["id"])
    provider.OUTSIDE.write_text(provider.OUTSIDE.read_text() + "paid ")
"""


@pytest.fixture
def check(onceward, tmp_path):
    template, outside = copy_starter(tmp_path), tmp_path / "outside"
    (tmp_path / "functions/points/app.py").write_text(PAYS_TWICE)
    (tmp_path / "functions/points/provider.py").write_text(
        f"import pathlib\nsent = []\nOUTSIDE = pathlib.Path({str(outside)!r})"
    )

    def scenario(stack):
        outside.write_text("")
        check.app.provider.sent.clear()
        stack.send({"id": "a"})

    def check(observe, subject=template):
        onceward(subject).check_exactly_once(scenario, observe=observe)

    check.app, check.outside = load(tmp_path / "functions/points/app.py"), outside
    return check


def test_a_fake_in_the_tests_copy_is_refused_even_beside_something_that_changes(check):
    with pytest.raises(StackError, match=r"reads app\.provider.*onceward\(app\)"):
        check(lambda _: (len(check.app.provider.sent), check.outside.read_text()))


def test_a_fake_that_was_taken_out_of_the_tests_copy_is_refused(check):
    sent = check.app.provider.sent
    with pytest.raises(StackError, match=r"would check nothing.*onceward\(app\)"):
        check(lambda _: len(sent))


def test_both_ways_that_the_refusal_names_catch_the_second_payment(check):
    with pytest.raises(NotExactlyOnce, match=r"observe\(\) returns 2, not 1"):
        check(lambda _: len(check.app.provider.sent), check.app)
    with pytest.raises(NotExactlyOnce, match='returns "paid paid ", not "paid "'):
        check(lambda _: check.outside.read_text())
