import time

import pytest

from onceward._concurrency import jobs
from onceward._concurrency.resending import until_done


@pytest.fixture
def pauses(monkeypatch):
    made = []
    monkeypatch.setattr(jobs, "pause", made.append)
    return made


def test_what_is_unprocessed_is_sent_again_at_once_while_some_gets_done(pauses):
    sent = []

    def all_but_first(entries):
        sent.append(entries)
        return entries[1:]

    assert until_done(all_but_first, "abc", tries=2) == []
    assert sent == [["a", "b", "c"], ["b", "c"], ["c"]]
    assert pauses == []


def test_it_gives_up_after_so_many_tries_in_a_row_that_get_nothing_done(pauses):
    done = iter([0, 1, 0, 1, 0, 0, 1])
    assert until_done(lambda entries: entries[next(done) :], "abcd", tries=2) == ["c", "d"]
    assert len(pauses) == 3


def test_no_entries_make_no_request():
    assert until_done(pytest.fail, []) == []


def test_nothing_is_sent_again_after_the_deadline():
    with jobs.deadline(time.monotonic()):
        assert until_done(lambda entries: entries[1:], "abc") == ["b", "c"]
