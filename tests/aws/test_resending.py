import time

import pytest

from onceward._aws import sdk
from onceward._aws.resending import until_done


@pytest.fixture
def pauses(monkeypatch):
    made = []
    monkeypatch.setattr(sdk, "pause", made.append)
    return made


def test_only_what_is_unprocessed_is_sent_again_after_a_pause(pauses):
    sent = []

    def all_but_first(entries):
        sent.append(entries)
        return entries[1:]

    assert until_done(all_but_first, "abc") == []
    assert sent == [["a", "b", "c"], ["b", "c"], ["c"]]
    assert len(pauses) == 2


def test_what_is_left_after_the_last_try_is_returned(pauses):
    assert until_done(lambda entries: entries[1:], "abcd", tries=2) == ["c", "d"]
    assert len(pauses) == 1


def test_no_entries_make_no_request():
    assert until_done(pytest.fail, []) == []


def test_nothing_is_sent_again_after_the_deadline():
    with sdk.deadline(time.monotonic()):
        assert until_done(lambda entries: entries[1:], "abc") == ["b", "c"]
