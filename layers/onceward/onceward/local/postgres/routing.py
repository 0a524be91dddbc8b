"""Decides where psycopg connects. It uses libpq, which is C and so passes the socket guard.

A project that has no database must not pay for importing a driver, so each driver is hooked when
something else imports it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from weakref import WeakSet

from onceward.local.isolation import require_loopback
from onceward.local.postgres import addresses

Params = Mapping[str, Any]  # by libpq's keywords
Route = Callable[[Params], Params]

# These shape a session. All the others say where a server is, or how to log in to it.
_KEPT = (
    "options",
    "application_name",
    "fallback_application_name",
    "client_encoding",
    "connect_timeout",
)

throwaways: set[tuple[str, str]] = set()  # the host and port of each server that we have started
_routes: list[Route] = []
_exempt = ContextVar("exempt", default=False)


def hosts_of(params: Params) -> list[str]:
    """Where libpq would connect, apart from sockets in the file system."""
    if params.get("service") or os.getenv("PGSERVICE"):
        return ["the host of a service file"]
    given = (params.get(key) or os.getenv(f"PG{key.upper()}") for key in ("hostaddr", "host"))
    hosts = str(next(filter(None, given), "")).split(",")
    return [host for host in hosts if host and host[0] not in "/@"]


def to_loopback(params: Params) -> Params:
    for host in hosts_of(params):
        require_loopback(host)
    return params


def to(url: str, but: Collection[str] = ()) -> Route:
    """Sends a connection to `url`, unless it is for a throwaway server or a URL in `but`."""

    def place(params: Params) -> tuple[str, ...]:
        host = params.get("hostaddr") or params.get("host")
        return str(host).lower(), str(params.get("port")), str(params.get("dbname"))

    target = addresses.parts_of(url)
    allowed = {place(addresses.parts_of(each)) for each in but}

    def route(params: Params) -> Params:
        if place(params) in allowed or place(params)[:2] in throwaways:
            return params
        return {key: params[key] for key in _KEPT if key in params} | target

    return route


@contextmanager
def routed(route: Route) -> Iterator[None]:
    """Until the block ends, `route` sees every new connection in the process."""
    for name in _HOOKS:
        _hook(sys.modules.get(name))
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _routes.append(route)
    try:
        yield
    finally:
        _routes.remove(route)


@contextmanager
def unrouted() -> Iterator[None]:
    token = _exempt.set(True)
    try:
        yield
    finally:
        _exempt.reset(token)


def _route(params: Params) -> Params:
    return _routes[-1](params) if _routes and not _exempt.get() else params


def _hook_psycopg(psycopg: Any) -> None:
    # `connect` itself may have been imported by name already, so this hooks its first step.
    plain = psycopg.Connection._get_connection_params.__func__
    awaited = psycopg.AsyncConnection._get_connection_params.__func__

    def params(*args: Any, **kwargs: Any) -> Params:
        return _route(plain(*args, **kwargs))

    async def async_params(*args: Any, **kwargs: Any) -> Params:
        return _route(await awaited(*args, **kwargs))

    psycopg.Connection._get_connection_params = classmethod(params)
    psycopg.AsyncConnection._get_connection_params = classmethod(async_params)


def _hook_psycopg2(psycopg2: Any) -> None:
    connect, dsns = psycopg2._connect, psycopg2.extensions

    def routed_connect(dsn: str, **kwargs: Any) -> Any:
        return connect(dsns.make_dsn(**_route(dsns.parse_dsn(dsn))), **kwargs)

    psycopg2._connect = routed_connect


_HOOKS = {"psycopg": _hook_psycopg, "psycopg2": _hook_psycopg2}
_hooked: WeakSet[ModuleType] = WeakSet()  # a function may bring its own copy of a driver


def _hook(module: object) -> None:
    """A test may have put a mock in a driver's place, which connects to nothing."""
    if not isinstance(module, ModuleType) or module.__spec__ is None:
        return
    if module.__name__ in _HOOKS and module not in _hooked:
        _HOOKS[module.__name__](module)
        _hooked.add(module)


class _Finder:
    """Lets Python import a driver as usual, and hooks it before its importer goes on."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _HOOKS or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec: Any = find_spec(name)
        finally:
            self._asking.discard(name)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            _hook(module)

        spec.loader.exec_module = execute_and_hook
        return spec  # type: ignore[no-any-return]


_FINDER = _Finder()
