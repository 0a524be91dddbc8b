"""A throwaway PostgreSQL server on loopback, from the machine's own programs."""

from __future__ import annotations

import atexit
import base64
import errno
import hashlib
import hmac
import os
import secrets
import signal
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from time import monotonic, sleep  # bound now, because a stack's clock replaces them
from typing import Self

from onceward.local.names import StackError
from onceward.local.postgres import programs, routing
from onceward.local.postgres.workspace import Workspace

HOST = "127.0.0.1"
# A role called "onceward" would make its tables in our schema, since that has the same name.
USER = "postgres"
START_SECONDS = 120

# Without fsync a commit still survives the death of the server, though not that of the machine.
DEFAULTS: Mapping[str, object] = {
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",  # in the data folder, so that a kill leaks nothing
    "jit": "off",
    "timezone": "UTC",
}
_SIGNALS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}


class PostgresServer:
    """Runs inside a `with` block. Its process and its data go with the block, or with this process.

    `settings` are PostgreSQL's own, and are read at each start. With `standby_of`, it begins as a
    copy of that running server, and follows it under the application name "standby".
    """

    def __init__(
        self,
        settings: Mapping[str, object] | None = None,
        *,
        standby_of: PostgresServer | None = None,
    ) -> None:
        self.programs = programs.find()
        self.settings = {**DEFAULTS, **(settings or {})}
        self.password: str = standby_of.password if standby_of else secrets.token_hex(16)
        self.port = free_port()
        self._primary = standby_of

    def url(self, database: str = "postgres") -> str:
        """The superuser's address, with its password."""
        return f"postgresql://{USER}:{self.password}@{HOST}:{self.port}/{database}"

    @property
    def data(self) -> Path:
        return self._space.path / "data"

    def log(self) -> str:
        return self._space.log.read_text(errors="replace")

    def __enter__(self) -> Self:
        self._space = Workspace()
        try:
            if self._primary:
                self._copy(self._primary)
            else:
                self._create()
            if not _is_free(self.port):  # taken while the data was being made
                self.port = free_port()
            self.start()
            routing.throwaways.add((HOST, str(self.port)))
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        routing.throwaways.discard((HOST, str(self.port)))
        try:
            self.stop()
        finally:
            self._space.close()

    def start(self) -> None:
        """Start again on the same data and port. Returns once it accepts connections."""
        if self._space.process and self._space.process.poll() is None:
            return
        address = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (self.settings | address).items()]
        process = self._space.start(self.programs / "postgres", "-D", self.data, *options)
        deadline = monotonic() + START_SECONDS
        while not self._is_ready(process.pid):
            if process.poll() is not None or monotonic() > deadline:
                self.stop()
                raise self._failure("PostgreSQL did not start")
            sleep(0.005)

    def stop(self, mode: str = "immediate") -> None:
        """An "immediate" stop writes nothing more, as in a crash. A "fast" one is orderly."""
        if mode not in _SIGNALS:
            raise StackError(f"a server stops in mode 'fast' or 'immediate', not {mode!r}")
        if process := self._space.process:
            process.send_signal(_SIGNALS[mode])
            self._space.wait()

    def kill(self) -> None:
        """SIGKILL the server and each of its processes, so that no client is told anything."""
        if process := self._space.process:
            process.send_signal(signal.SIGSTOP)  # or it would start others meanwhile
            children = _children(process.pid)
            for child in children:
                with suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
            # A new server refuses to start while any of these still holds the shared memory.
            while set(children) & set(_children(process.pid)):
                sleep(0.005)
            process.kill()
            self._space.wait()

    def promote(self) -> None:
        """Make a standby the primary. Returns once it accepts writes."""
        process = self._space.process
        if not (process and (self.data / "standby.signal").exists()):
            raise StackError("only a running standby can be promoted")
        self._space.write("data/promote", "")
        process.send_signal(signal.SIGUSR1)
        while self._state() != "in production":
            if process.poll() is not None:
                raise self._failure("the standby was not promoted")
            sleep(0.02)

    def _state(self) -> str:
        command = [self.programs / "pg_controldata", self.data]
        report = subprocess.run(command, capture_output=True, text=True, env={"LC_ALL": "C"})
        return report.stdout.partition("cluster state:")[2].partition("\n")[0].strip()

    def _create(self) -> None:
        verifier = self._space.write("verifier", _verifier(self.password))
        self._run(
            "initdb",
            *(f"--username={USER}", f"--pwfile={verifier}", "--auth=scram-sha-256"),
            *("--encoding=UTF8", "--locale=C", "--no-sync"),
        )

    def _copy(self, primary: PostgresServer) -> None:
        # The password goes in a file, because any user can read a command line.
        passfile = self._space.write("passfile", f"*:*:*:*:{self.password}\n")
        self._run(
            "pg_basebackup",
            f"--dbname=host={HOST} port={primary.port} user={USER} passfile='{passfile}' "
            "application_name=standby",
            *("--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-password"),
        )

    def _run(self, program: str, *options: str) -> None:
        self._space.start(self.programs / program, "-D", self.data, *options)
        if self._space.wait() != 0:
            raise self._failure(f"{program} failed")

    def _is_ready(self, pid: int) -> bool:
        """The server says so in its lock file, where a killed one may have left its own word."""
        try:
            lines = (self.data / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) >= 8 and lines[0] == str(pid) and lines[7].strip() == "ready"

    def _failure(self, what: str) -> StackError:
        return StackError(f"{what}: {' '.join(self.log().strip().splitlines()[-3:])}")


@cache
def shared() -> PostgresServer:
    """This process's server, from its first use until the process ends."""
    server = PostgresServer().__enter__()
    atexit.register(server.close)
    return server


def free_port() -> int:
    """One below those that the system gives to clients, so it stays free across a restart."""
    while not _is_free(port := 15000 + secrets.randbelow(15000)):
        pass
    return port


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((HOST, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise StackError(f"cannot listen on {HOST}: {error.strerror}") from None
            return False
    return True


def _verifier(password: str) -> str:
    """What the server stores for a password (RFC 5803).

    A random password needs no stretching, and the usual 4,096 rounds would slow each connection.
    """
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 1)
    stored = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = salt, stored, hmac.digest(salted, b"Server Key", "sha256")
    return "SCRAM-SHA-256$1:{}${}:{}".format(*(base64.b64encode(part).decode() for part in parts))


def _children(parent: int) -> list[int]:
    """Those that are still alive. Each has a process group of its own, so they must be listed."""
    rows: list[list[str]] = []
    if Path("/proc/self/stat").exists():
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                state, ppid = (path / "stat").read_bytes().rpartition(b")")[2].decode().split()[:2]
                rows.append([path.name, ppid, state])
    else:
        listing = subprocess.check_output(["ps", "-Ao", "pid=,ppid=,state="], text=True)
        rows = [line.split() for line in listing.splitlines()]
    return [int(pid) for pid, ppid, state in rows if int(ppid) == parent and state[0] != "Z"]
