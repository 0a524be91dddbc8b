"""Stands between the functions and their database, so that each round trip can meet a fault.

A client may write many requests without waiting, and how those fall into packets is a matter of
chance. So this passes on one request at a time, up to its sync, and waits for the server's reply.
The points at which a connection can be cut are then the same in every run.
"""

from __future__ import annotations

import _socket
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from botocore.exceptions import HTTPClientError

from onceward.local.faults import Killed, Send
from onceward.local.postgres import frames
from onceward.local.postgres.frames import Frame
from onceward.local.protocol import Response, RoundTrip

HOST = "127.0.0.1"
_ROLL_BACK_AND_FAIL = frames.query(
    "ROLLBACK; DO $$ BEGIN RAISE serialization_failure USING MESSAGE = "
    "'could not serialize access due to read/write dependencies among transactions'; END $$"
)

Handle = Callable[[RoundTrip, Send], Response]


class Proxy:
    def __init__(self, host: str, port: int, handle: Handle) -> None:
        self.upstream, self.handle = (host, port), handle
        self.sessions: set[_Session] = set()
        self.errors: list[BaseException] = []
        self._listener = socket.create_server((HOST, 0), backlog=512)
        self.port: int = self._listener.getsockname()[1]
        self._closing, self._closer = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        while self._closing not in _ready([self._listener, self._closing]):
            with suppress(OSError):
                self.sessions.add(session := _Session(self, self._listener.accept()[0]))
                threading.Thread(target=session.serve, daemon=True).start()

    def cut(self, function: str | None = None) -> None:
        """Close the connections that this function was the last to use, or else all."""
        for session in self.sessions.copy():
            if function in (None, session.function):
                session.cut()

    def raise_errors(self) -> None:
        """A test's hooks run on our threads, where their failures would go unseen."""
        errors, self.errors = self.errors, []
        if errors:
            raise errors[0]

    def close(self) -> None:
        self._closer.close()
        self._thread.join()
        self._listener.close()
        self._closing.close()
        self.cut()


class _Session:
    """One connection, on a thread of its own."""

    def __init__(self, proxy: Proxy, client: socket.socket) -> None:
        self._proxy, self._client = proxy, client
        self._from_client, self._from_server = bytearray(), bytearray()
        self._prepared: dict[bytes, str] = {}
        self._is_idle = True
        self._is_the_stores = False
        self._opening: dict[str, Any] = {}  # of the message whose transaction is open
        self._latest: RoundTrip | None = None

    @property
    def function(self) -> str | None:
        return self._latest.function if self._latest else None

    def cut(self) -> None:
        with suppress(OSError):
            self._client.shutdown(socket.SHUT_RDWR)

    def serve(self) -> None:
        try:
            with self._client, _connect(*self._proxy.upstream) as self._server:
                self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                self._log_in()
                while True:
                    self._serve_one(self._next_request())
        except (OSError, HTTPClientError):  # one side has gone, or a fault says to hang up
            pass
        except Killed:
            if self.function:
                self._proxy.cut(self.function)
        except BaseException as error:
            self._proxy.errors.append(error)
        finally:
            self._proxy.sessions.discard(self)

    def _log_in(self) -> None:
        while True:
            while not (startup := frames.take(self._from_client, letters=0)):
                self._from_client += _receive(self._client)
            if startup not in frames.ASKS_FOR_ENCRYPTION:
                break
            self._client.sendall(b"N")
        self._is_the_stores = frames.application_of(startup) == b"onceward"
        self._client.sendall(b"".join(self._exchange(startup, is_whole=False)))

    def _next_request(self) -> list[Frame]:
        """A client that flushes wants an answer before it goes on, so that ends the wait too."""
        request: list[Frame] = []
        while not request or request[-1][0] not in (frames.QUERY, frames.SYNC, frames.FLUSH):
            if frame := frames.take(self._from_client):
                if frame[0] == frames.TERMINATE:
                    self._server.sendall(frame)
                    raise ConnectionResetError
                request.append(frame)
                continue
            self._client.sendall(self._from_server)  # such as a notification, or a timeout's error
            self._from_server.clear()
            self._wait(bytearray())
        return request

    def _serve_one(self, request: list[Frame]) -> None:
        statements, values = frames.read(request, self._prepared)
        if self._is_idle:
            self._opening = {}
        if self._is_the_stores and not self._opening:
            self._opening = frames.opening_in(values) or {}
        trip = self._latest = RoundTrip(
            "",
            "",
            {},
            b"".join(request),
            statements=statements,
            values=values,
            message_id=self._opening.get("message_id"),
            receipt=self._opening.get("id"),
            is_records=self._is_the_stores and not self._opening,
            begins=self._is_idle,
        )
        send = partial(self._send, trip, is_whole=request[-1][0] != frames.FLUSH)
        self._client.sendall(self._proxy.handle(trip, send).body)

    def _send(self, trip: RoundTrip, *, is_whole: bool) -> Response:
        if trip.conflicts:  # the client must hear only of the error
            reply = self._exchange(_ROLL_BACK_AND_FAIL, is_whole=True)
            reply = [frame for frame in reply if frame[0] in (frames.ERROR, frames.READY)]
        else:
            reply = self._exchange(trip.body, is_whole=is_whole)
        trip.ends = self._is_idle = frames.is_idle(reply[-1])
        failed = any(frame[0] == frames.ERROR for frame in reply)
        failed |= trip.commits and frames.ROLLED_BACK in reply
        return Response(400 if failed else 200, b"".join(reply))

    def _exchange(self, request: bytes, *, is_whole: bool) -> list[Frame]:
        """The reply, through its READY. While a request is not whole, both sides flow freely."""
        unsent, copying = bytearray(request), False
        reply: list[Frame] = []
        try:
            while True:
                while frame := frames.take(self._from_server):
                    reply.append(frame)
                    if frame[0] == frames.READY:
                        self._server.sendall(unsent)  # the rest of a COPY that has failed
                        return reply
                    copying |= frame[0] == frames.COPY_IN
                if copying or not is_whole:
                    self._client.sendall(b"".join(reply))
                    reply.clear()
                while (copying or not is_whole) and (frame := frames.take(self._from_client)):
                    unsent += frame
                    is_whole |= frame[0] in (frames.QUERY, frames.SYNC)
                self._wait(unsent)
        except OSError:
            self._client.sendall(b"".join(reply))  # a server says why it hangs up
            raise

    def _wait(self, unsent: bytearray) -> None:
        """Until either side has said more, or the server has taken some of `unsent`."""
        if unsent:
            with suppress(BlockingIOError):
                del unsent[: self._server.send(unsent, socket.MSG_DONTWAIT)]
        ready = _ready([self._server, self._client], self._server if unsent else None)
        if self._server in ready:
            self._from_server += _receive(self._server)
        if self._client in ready:
            self._from_client += _receive(self._client)


def _ready(
    readers: list[socket.socket], writer: socket.socket | None = None
) -> list[socket.socket]:
    """Those that can be read. It also returns when `writer` has room."""
    waiting = select.poll()
    for each in readers:
        waiting.register(each, select.POLLIN | (select.POLLOUT if each is writer else 0))
    found = {descriptor for descriptor, events in waiting.poll() if events & ~select.POLLOUT}
    return [each for each in readers if each.fileno() in found]


def _receive(source: socket.socket) -> bytes:
    if not (data := source.recv(1 << 16)):
        raise ConnectionResetError
    return data


def _connect(host: str, port: int) -> socket.socket:
    """The user may have given us a server beyond loopback, so this uses the unguarded calls."""
    places: list[Any] = [(socket.AF_UNIX, f"{host}/.s.PGSQL.{port}")]
    if not host.startswith("/"):
        found = _socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        places = [(each[0], each[4]) for each in found]
    for family, address in places:
        server = socket.socket(family)
        server.settimeout(None)
        if _socket.socket.connect_ex(server, address) == 0:
            if family != socket.AF_UNIX:
                server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return server
        server.close()
    raise ConnectionRefusedError
