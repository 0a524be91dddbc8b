"""A server on which local stacks make databases of their own, and drop only those."""

from __future__ import annotations

import atexit
import getpass
import secrets
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from time import sleep

import psycopg
from psycopg.conninfo import conninfo_to_dict

from onceward._stores.postgres.pool import migrate
from onceward.errors import OncewardError
from onceward.local.names import StackError
from onceward.local.postgres import addresses, loading, routing, server
from onceward.local.postgres.link import Link, Row, reason_of
from onceward.local.postgres.schemas import Recipe

PREFIX = "onceward_local_"
MOULDS = 8  # how many are kept. Each takes 8 MB.


def new_name() -> str:
    return PREFIX + secrets.token_hex(8)


class Host:
    """A schema is loaded once, into a mould. Each clean database is a copy of that."""

    def __init__(self, address: str) -> None:
        given = _parsed(address)
        self.host, self.port = given.get("hostaddr") or given["host"], int(given.get("port", 5432))
        self.user, self.password = given.get("user") or getpass.getuser(), given.get("password", "")
        self._link = Link(self.url(given.get("dbname") or "postgres"))
        self._moulds: dict[Hashable, str] = {}

    def url(self, database: str) -> str:
        return addresses.url_of(self.user, self.password, self.host, self.port, database)

    def mould(self, recipe: Recipe, own_schema: str) -> str:
        """The name of a database that has the project's schema, and ours."""
        key = recipe, own_schema
        self._moulds[key] = self._moulds.pop(key, "") or self._make_mould(recipe, own_schema)
        if len(self._moulds) > MOULDS:
            self.drop(self._moulds.pop(next(iter(self._moulds))))
        return self._moulds[key]

    def _make_mould(self, recipe: Recipe, own_schema: str) -> str:
        self.create(name := new_name(), "template0")
        try:
            loading.load(recipe, url := self.url(name))
            try:
                with routing.unrouted():
                    migrate(url, own_schema)
            except OncewardError as error:
                raise StackError(f"cannot add Onceward's tables to the schema: {error}") from None
            # It cannot be copied while anything is connected, as a schema function's pool may be.
            self._run(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
            self._disconnect(name)
        except BaseException:
            self.drop(name)
            raise
        return name

    def create(self, name: str, mould: str) -> None:
        self._run(f"CREATE DATABASE {name} TEMPLATE {mould}")

    def drop(self, name: str) -> None:
        self._disconnect(name)
        self._run(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")

    def _disconnect(self, name: str) -> None:
        """The server would wait for its sessions to end too, but it looks only every 100 ms."""
        for _ in range(100):
            if not self._run(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                f"WHERE datname = '{name}' AND usename = current_user"
            ):
                return
            sleep(0.001)

    def _run(self, statement: str) -> list[Row]:
        try:
            return self._link.rows(statement)
        except psycopg.Error as error:
            raise StackError(f"the server refused {statement}: {reason_of(error)}") from None

    def close(self, *, tidy: bool) -> None:
        with suppress(StackError):  # the server may have gone first
            for name in self._moulds.values() if tidy else ():
                self.drop(name)
        self._link.close()


def _parsed(address: str) -> dict[str, str]:
    # The driver's own error may quote the address, with its password.
    example = "such as postgresql://user:password@localhost:5432/postgres"
    try:
        url = addresses.plain(address)
        given = {key: str(value) for key, value in conninfo_to_dict(url).items() if value}
    except (psycopg.Error, TypeError):
        raise StackError(f"the database server's address is not a URL {example}") from None
    host = given.get("hostaddr") or given.get("host", "")
    if not host or "," in host or "@" in host or not given.get("port", "0").isdecimal():
        raise StackError(f"the database server's address must name one host and port, {example}")
    if given.get("sslmode", "disable") not in ("disable", "allow", "prefer"):
        raise StackError("a local stack connects without TLS, so give it a server for tests")
    return given


@cache
def at(address: str | None) -> Host:
    """The server at this address, or else a throwaway one, until the process ends."""
    host = Host(server.shared().url() if address is None else address)
    atexit.register(host.close, tidy=address is not None)
    return host
