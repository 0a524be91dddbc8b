"""Leaves out the tests that need PostgreSQL or PgBouncer where it is missing, and says so once.

A test needs PostgreSQL if it has the marker or uses the server's fixture. A module needs it if it
cannot be imported without the driver. With REQUIRE_POSTGRES=1 nothing may be missing.
"""

import os
import secrets
import shutil
from functools import cache
from importlib.util import find_spec

import pytest

from onceward.local.names import StackError
from onceward.local.postgres import programs, server

DRIVERS = ("psycopg", "sqlalchemy")
LEFT_OUT = "left out for want of PostgreSQL or PgBouncer"


def pgbouncer():
    """The program's path, or None. Debian keeps it off an ordinary user's PATH."""
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin:/usr/local/sbin")


@cache
def missing():
    """For each marker whose tests cannot run here, what to install."""
    found = {}
    try:
        programs.find()
    except StackError:
        found["postgres"] = f"PostgreSQL ({programs.HOW_TO_INSTALL})"
    if not all(map(find_spec, DRIVERS)):
        drivers = "psycopg and SQLAlchemy (`pip install 'psycopg[binary]' 'sqlalchemy[asyncio]'`)"
        found["postgres"] = " and ".join(filter(None, [found.get("postgres"), drivers]))
    if not pgbouncer():
        found["pgbouncer"] = "PgBouncer (`apt install pgbouncer` or `brew install pgbouncer`)"
    return found


def pytest_configure():
    if os.getenv("REQUIRE_POSTGRES", "0") not in ("", "0") and missing():
        raise pytest.UsageError(f"REQUIRE_POSTGRES is set: install {_wanted()}")


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            while cause and not isinstance(cause, ModuleNotFoundError):
                cause = cause.__cause__
            if cause and cause.name in DRIVERS and "postgres" in missing():
                pytest.skip(LEFT_OUT, allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_itemcollected(item):
    if "postgres_server" in item.fixturenames or item.get_closest_marker("pgbouncer"):
        item.add_marker("postgres")
    if any(item.get_closest_marker(marker) for marker in missing()):
        item.add_marker(pytest.mark.skip(reason=LEFT_OUT))


def pytest_terminal_summary(terminalreporter):
    # Reports reach the main process from xdist's workers, so they are what is counted.
    skipped = terminalreporter.stats.get("skipped", [])
    ours = {each.nodeid: each.when for each in skipped if LEFT_OUT in str(each.longrepr)}
    if ours:
        files = sum(when == "collect" for when in ours.values())
        counts = {"tests": len(ours) - files, "whole test files": files}
        what = " and ".join(f"{number} {noun}" for noun, number in counts.items() if number)
        terminalreporter.write_line(f"Left out {what}. To run them, install {_wanted()}.")


def _wanted():
    return " and ".join(missing().values())


@pytest.fixture(scope="session")
def postgres_server():
    """This process's server, which the kit uses too. To stop or change one, start your own."""
    if "postgres" in missing():  # for a test that asks with `getfixturevalue`
        pytest.skip(LEFT_OUT)
    return server.shared()


@pytest.fixture
def database_url(postgres_server):
    """The address of a new, empty database, which is dropped after the test."""
    import psycopg

    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(postgres_server.url(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        yield postgres_server.url(name)
        admin.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
