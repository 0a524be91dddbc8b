"""A TCP proxy on loopback that holds each request for a while, as a network would.

The whole round trip is spent on the way to the server, which takes half as many timers as a delay
each way. Requests do not wait for each other's delays, so a pipeline pays for one.
"""

from __future__ import annotations

import multiprocessing
import os
import select
import socket
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.loopback import HOST

CHUNK, EVENTS = 1 << 14, 32  # small, as room for this many is allocated on each call


class Proxy:
    """It runs in a process of its own, and `delay.value` is in seconds."""

    def __init__(self, server_port: int, delay: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.delay = context.RawValue("d", delay)
        with socket.create_server((HOST, 0), backlog=1024) as listener:
            self.port: int = listener.getsockname()[1]
            arguments = listener, server_port, self.delay
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
        self.pid = self._process.pid

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(listener: socket.socket, server_port: int, delay: Any) -> None:
    # Linux would let each timer be 50 microseconds late, and the server keep the core for longer.
    with suppress(OSError):
        Path("/proc/self/timerslack_ns").write_text("1")
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    _Links(listener, server_port, delay).run()


class _Link(NamedTuple):
    """One direction of a connection."""

    source: socket.socket
    sink: socket.socket
    delayed: bool


class _Links:
    def __init__(self, listener: socket.socket, server_port: int, delay: Any) -> None:
        self._listener, self._server_port, self._delay = listener, server_port, delay
        self._poll = select.epoll()
        self._links: dict[int, _Link] = {}  # by the descriptor that each reads
        self._held: deque[tuple[float, _Link, bytes]] = deque()
        self._blocked: dict[_Link, bytearray] = {}  # what each sink has no room for yet

    def run(self) -> None:
        parent = multiprocessing.parent_process()
        assert parent
        self._poll.register(self._listener, select.EPOLLIN)
        self._poll.register(parent.sentinel, select.EPOLLIN)
        held, links, poll = self._held, self._links, self._poll
        waited = [poll.fileno()]
        while True:
            if held or self._blocked:
                # epoll counts in milliseconds and select in microseconds, so select does the wait.
                wait = max(held[0][0] - time.monotonic(), 0) if held else 0.001
                events = poll.poll(0, EVENTS) if select.select(waited, (), (), wait)[0] else []
            else:
                events = poll.poll(None, EVENTS)
            for descriptor, _ in events:
                if link := links.get(descriptor):
                    self._receive(link)
                elif descriptor == parent.sentinel:
                    return
                elif descriptor == self._listener.fileno():
                    self._accept()
            while held and held[0][0] <= time.monotonic():
                self._pass_on(*held.popleft()[1:])
            for link in list(self._blocked) if self._blocked else ():
                self._send(link, self._blocked.pop(link))

    def _accept(self) -> None:
        client, _ = self._listener.accept()
        server = socket.create_connection((HOST, self._server_port))
        for link in _Link(client, server, True), _Link(server, client, False):
            link.source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            link.source.setblocking(False)
            self._links[link.source.fileno()] = link
            self._poll.register(link.source, select.EPOLLIN)

    def _receive(self, link: _Link) -> None:
        try:
            data = link.source.recv(CHUNK)
        except ConnectionError:
            data = b""
        if not data:
            self._poll.unregister(link.source)
            del self._links[link.source.fileno()]
        if link.delayed:
            self._held.append((time.monotonic() + self._delay.value, link, data))
        else:
            self._pass_on(link, data)

    def _pass_on(self, link: _Link, data: bytes) -> None:
        if not data:
            # The sink's own link then ends too, and both sockets close when nothing refers to them.
            with suppress(OSError):
                link.sink.shutdown(socket.SHUT_RDWR)
        elif self._blocked and link in self._blocked:
            self._blocked[link] += data
        else:
            self._send(link, data)

    def _send(self, link: _Link, data: bytes | bytearray) -> None:
        try:
            sent = link.sink.send(data)
        except BlockingIOError:
            sent = 0
        except OSError:
            return
        if sent < len(data):
            self._blocked[link] = bytearray(data[sent:])
