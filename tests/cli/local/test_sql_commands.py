"""`run`, `invoke` and `serve` with a consumer on PostgreSQL."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

import onceward.local.template.sam  # noqa: F401  (before the `cli` fixture replaces boto3.Session)
from tests.testing import sql_project
from tests.testing.sql_project import APP, ELSEWHERE, deposit

pytestmark = pytest.mark.postgres

GONE = "arn:aws:sns:us-east-1:123456789012:gone"


def test_run_prints_the_rows_that_changed(cli, tmp_path, database_url, postgres_server):
    # The function's own connection, which is made at start-up, must lead to the local database.
    sql_project.write(tmp_path, app=f"import psycopg; psycopg.connect({ELSEWHERE!r}).close()" + APP)
    (tmp_path / "schema.sql").rename("tables.sql")
    (tmp_path / "seed.json").write_text('{"accounts": [{"id": "ann"}]}')
    (tmp_path / "m.json").write_text(json.dumps([deposit(), deposit("d2", n=-9)]))

    ran = cli("run m.json --seed seed.json --schema tables.sql --logs --database", database_url)

    assert ran.code == 1
    assert 'changed  {"id": "ann", "cents": 0} -> {"id": "ann", "cents": 5}' in ran.out
    assert "accounts_cents_check" in ran.out.partition("Dead letter")[2]
    assert postgres_server.password not in ran.out + ran.err


@pytest.mark.slow
def test_run_ends_a_long_delay_and_fails_for_what_is_parked(cli, tmp_path):
    template = sql_project.write_publishing(tmp_path)
    template.write_text(template.read_text().replace("NEWS: !Ref News", f"NEWS: '{GONE}'"))
    (tmp_path / "m.json").write_text(json.dumps(sql_project.news(wait=86400)))
    ran = cli("run m.json")
    assert ran.code == 1
    assert "The relay parked what it could not send, 1 time: NotFound" in ran.out


def test_a_bad_schema_is_one_line(cli, tmp_path):
    sql_project.write(tmp_path)
    (tmp_path / "schema.sql").write_text("\nCREATE TABLE t (\n  n intt);")
    (tmp_path / "event.json").write_text("{}")
    ran = cli("invoke ledger --event event.json")
    assert ran.code == 2
    assert ran.err.endswith('schema.sql, line 3: type "intt" does not exist\n')


@pytest.mark.slow
def test_serve_gives_an_address_that_works_and_hides_the_password(tmp_path):
    sql_project.write(tmp_path)
    command = [sys.executable, "-c", "from onceward.cli import main; main()", "serve"]
    command += ["--port", "0", "--json", "--env-vars", "env.json"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as serve:
        try:
            address = json.loads(line := serve.stdout.readline())["database"]
            with psycopg.connect(address) as connection:
                assert connection.execute("TABLE accounts").fetchall() == []
                assert connection.info.password not in line
                [(data,)] = connection.execute("SHOW data_directory")
        finally:
            serve.send_signal(signal.SIGTERM)

    variables = json.loads((tmp_path / "env.json").read_text())["LedgerFunction"]
    assert "@host.docker.internal:" in variables["DATABASE_URL"]
    assert (tmp_path / "env.json").stat().st_mode & 0o777 == 0o600
    assert not Path(data).exists() and not Path(conninfo_to_dict(address)["passfile"]).exists()
