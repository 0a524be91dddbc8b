"""`run` with the example's Kinesis stream and table. Each function that runs costs a process."""

import json

import pytest

import onceward.local.template.sam  # noqa: F401  (before the `cli` fixture replaces boto3.Session)
from onceward.local import delivering
from tests.projects import copy_streams


@pytest.mark.slow
def test_run_reports_a_moved_record_and_a_stuck_shard(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(delivering, "MAX_TRIES", 3)
    copy_streams(tmp_path, ('"totals", failure_queue=failures', '"totals"'))
    sales = [{"sale_id": "s1"}, {"sale_id": "s2", "shop": "north", "cents": 5}]
    (tmp_path / "seed.json").write_text(json.dumps({"sales": sales}))
    (tmp_path / "views.jsonl").write_text('{"view_id": "v1"}\n{"view_id": "v2", "page": "/"}\n')

    ran = cli(f"run views.jsonl --seed seed.json --json --group {'é' * 256}")

    assert (ran.code, ran.json["sent"]) == (1, {"ViewsStream": 2})
    assert ran.json["outcomes"] == {
        "TotalsFunction": {"poison": 1, "committed": 1},  # which came again as a duplicate
        "ViewsFunction": {"moved": 1, "committed": 1},
    }
    assert [letter["data"] for letter in ran.json["dead_letters"]] == ['{"view_id": "v1"}']
    (stuck,) = ran.json["stuck"]
    assert "nothing takes the record off SalesTable" in stuck
    assert ran.json["published"] == {}


def test_run_says_how_to_feed_a_tables_stream(cli, tmp_path):
    copy_streams(tmp_path)

    ran = cli("run - --to totals", stdin="{}")

    assert ran.code == 2
    assert "To feed the stream of SalesTable, give its items in --seed" in ran.err


def test_run_refuses_a_partition_key_that_is_too_long(cli, tmp_path):
    copy_streams(tmp_path)
    lines = [json.dumps({"page": page}) for page in ("東京 駅", "x" * 257)]

    ran = cli("run - --to views --group-key page", stdin="\n".join(lines))

    assert ran.code == 2
    assert "line 2: page cannot be a group, which is text of 1 to 256 characters" in ran.err


def test_a_seed_needs_no_file_in_messages(cli, tmp_path):
    copy_streams(tmp_path)
    (tmp_path / "messages").mkdir()
    sale = {"sale_id": "s1", "shop": "north", "cents": 5}
    (tmp_path / "seed.json").write_text(json.dumps({"sales": [sale]}))

    ran = cli("run --seed seed.json --json")

    assert (ran.code, ran.json["outcomes"]) == (0, {"TotalsFunction": {"committed": 1}})
