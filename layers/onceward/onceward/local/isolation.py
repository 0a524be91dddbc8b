"""Fake credentials and loopback only, whatever the user's environment holds."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import boto3

from onceward.local.names import REGION

FAKE_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "local",
    "AWS_SECRET_ACCESS_KEY": "local",
    "AWS_REGION": REGION,
    "AWS_DEFAULT_REGION": REGION,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "BOTO_CONFIG": os.devnull,
    "NO_PROXY": "*",
}


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables, or unset those given as None, until the block ends."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    try:
        apply(changes)
        yield
    finally:
        apply(before)


def unset(*prefixes: str) -> dict[str, str | None]:
    return {name: None for name in os.environ if name.upper().startswith(prefixes)}


def require_loopback(host: object) -> None:
    name = host.decode() if isinstance(host, bytes) else str(host or "localhost")
    try:
        allowed = ipaddress.ip_address(name).is_loopback
    except ValueError:
        allowed = name.lower() == "localhost"
    if not allowed:
        raise ConnectionRefusedError(f"a local run reaches loopback only, not {name}")


@contextmanager
def loopback_only() -> Iterator[None]:
    look_up = socket.getaddrinfo

    def guarded_look_up(host: Any, *args: Any, **kwargs: Any) -> Any:
        require_loopback(host)
        return look_up(host, *args, **kwargs)

    def guarded(connect: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: socket.socket, address: Any) -> Any:
            if isinstance(address, tuple):
                require_loopback(address[0])
            return connect(self, address)

        return method

    with (
        patch("socket.getaddrinfo", guarded_look_up),
        patch("socket.socket.connect", guarded(socket.socket.connect)),
        patch("socket.socket.connect_ex", guarded(socket.socket.connect_ex)),
    ):
        yield


@cache
def _session() -> Any:
    # A new session takes longer to load its service models than a test takes to run, so reuse it.
    return boto3.Session("local", "local", region_name=REGION)


@contextmanager
def isolated() -> Iterator[None]:
    foreign = unset("AWS_", "MOTO_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
    with ExitStack() as undo:
        undo.enter_context(environment(foreign | FAKE_ENVIRONMENT))
        undo.enter_context(loopback_only())
        undo.enter_context(patch("boto3.DEFAULT_SESSION", _session()))
        yield
