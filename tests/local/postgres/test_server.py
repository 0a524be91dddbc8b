import os
import subprocess
import sys
import time
from pathlib import Path

import psycopg
import pytest

from onceward.local import StackError
from onceward.local.postgres import programs
from onceward.local.postgres.server import PostgresServer

pytestmark = pytest.mark.postgres


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def test_it_listens_on_loopback_only_and_wants_its_password(postgres_server, database_url):
    assert sql(database_url, "SHOW listen_addresses") == [("127.0.0.1",)]
    assert sql(database_url, "SHOW unix_socket_directories") == [("",)]
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(database_url.replace(postgres_server.password, "wrong"))


def test_commits_survive_a_stop_a_kill_and_a_promotion():
    with PostgresServer({"commit_delay": 7}) as server:
        sql(server.url(), "CREATE TABLE t AS SELECT current_setting('commit_delay') AS n")
        for end in (server.stop, server.kill):
            with psycopg.connect(server.url(), autocommit=True) as open_one:
                end()
                with pytest.raises(psycopg.OperationalError):
                    open_one.execute("SELECT 1")
            server.start()
        with PostgresServer(standby_of=server) as standby:
            server.kill()
            standby.promote()
            sql(standby.url(), "INSERT INTO t VALUES ('8')")
            assert sql(standby.url(), "TABLE t") == [("7",), ("8",)]
    assert not server.data.parent.exists() and not standby.data.parent.exists()


def test_nothing_is_left_when_its_owner_is_killed():
    program = (
        "from onceward.local.postgres.server import PostgresServer\n"
        "with PostgresServer() as server: print(server.data, server.url(), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        data, url = owner.stdout.readline().split()
        assert sql(url, "SELECT 1") == [(1,)]
        owner.kill()
    deadline = time.monotonic() + 30
    while Path(data).parent.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not Path(data).parent.exists()
    with pytest.raises(psycopg.OperationalError, match="refused"):
        psycopg.connect(url)


def test_with_no_server_installed_one_line_says_how_to_get_one(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setattr(programs, "PLACES", ())
    with pytest.raises(StackError, match=r"^no PostgreSQL server is .*apt install postgresql.*$"):
        PostgresServer()
