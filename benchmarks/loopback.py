"""A small HTTP server on loopback, with TLS under a throwaway certificate authority."""

from __future__ import annotations

import datetime
import ipaddress
import socket
import socketserver
import ssl
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import TypeVar

S = TypeVar("S", bound="Server")
Headers = dict[bytes, bytes]  # names in lower case
Reply = tuple[int, bytes]

HOST = "127.0.0.1"
# The headers that DynamoDB sends, since the client spends CPU on each.
_REPLY = (
    b"HTTP/1.1 %d -\r\nServer: Server\r\nDate: Fri, 01 Jan 2027 00:00:00 GMT\r\n"
    b"Content-Type: application/x-amz-json-1.0\r\nContent-Length: %d\r\nConnection: keep-alive\r\n"
    b"x-amzn-RequestId: " + b"0" * 52 + b"\r\nx-amz-crc32: %d\r\n\r\n%s"
)


class Server(socketserver.ThreadingTCPServer):
    """As much HTTP as our clients speak. `http.server` costs several times more for a request."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__((HOST, 0), _Connection)
        self.tls = tls
        self.url = f"{'https' if tls else 'http'}://{HOST}:{self.server_address[1]}"

    def respond(self, headers: Headers, body: bytes) -> Reply | None:
        """None drops the connection."""
        raise NotImplementedError


@contextmanager
def serving(server: S) -> Iterator[S]:
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Connection(socketserver.BaseRequestHandler):
    server: Server

    def handle(self) -> None:
        plain, tls = self.request, self.server.tls
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with (
            suppress(ConnectionError, ssl.SSLError),
            tls.wrap_socket(plain, server_side=True) if tls else plain as peer,
            peer.makefile("rb") as stream,
        ):
            while (request := _read(stream)) and (reply := self.server.respond(*request)):
                status, body = reply
                peer.sendall(_REPLY % (status, len(body), zlib.crc32(body), body))


def _read(stream: BufferedIOBase) -> tuple[Headers, bytes] | None:
    """None when the client has gone, which a killed one may do in mid-request."""
    headers = {}
    while (line := stream.readline()) != b"\r\n":
        if not line:
            return None
        name, _, value = line.partition(b":")
        headers[name.lower()] = value.strip()
    length = int(headers[b"content-length"])
    body = stream.read(length)
    return (headers, body) if len(body) == length else None


def certify(folder: Path, host: str = HOST) -> tuple[ssl.SSLContext, bytes]:
    """A server's TLS settings for this address, and the new authority that vouches for them."""
    # Imported here, because the processes under test load this module too.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def signed(name: str, owner: ec.EllipticCurvePrivateKey, role: x509.ExtensionType) -> bytes:
        return (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=Throwaway authority"))
            .public_key(owner.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - day)
            .not_valid_after(now + day)
            .add_extension(role, critical=False)
            .sign(authority_key, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )

    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(host))])
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "server.pem").write_bytes(secret + signed("Loopback", key, address))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    return context, signed("Throwaway authority", authority_key, x509.BasicConstraints(True, 0))
