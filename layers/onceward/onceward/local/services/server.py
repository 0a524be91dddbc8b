"""The local cloud over HTTP on loopback, for other processes."""

from __future__ import annotations

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from botocore.exceptions import HTTPClientError

from onceward.local import faults
from onceward.local.names import StackError
from onceward.local.protocol import Request
from onceward.local.services.cloud import Cloud


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # the layer connects from many threads at once

    def __init__(self, cloud: Cloud, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            raise StackError(f"cannot listen on port {port}: {error}") from error
        self.cloud = cloud
        self.closed = False
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        self.closed = True
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore it. Only broken connections get here, and killed functions leave many of them."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def _answer(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.server.url + self.path, headers, body)
        cloud = self.server.cloud
        self.close_connection = True
        if self.server.closed or len(body) < length:
            return
        try:
            if request.service:
                response = cloud.handle(request, cloud.children.get(request.access_key))
            else:
                response = faults.error(request, "MissingAuthenticationToken", 403, "not signed")
        except (faults.Killed, HTTPClientError):
            return
        except Exception as error:
            response = faults.error(request, "InternalFailure", 500, repr(error))
        self.close_connection = headers.get("connection", "").lower() == "close"
        self.send_response_only(response.status)
        sent = {name.lower(): value for name, value in response.headers.items()}
        if self.command != "HEAD":
            sent["content-length"] = str(len(response.body))
        for name, value in sent.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _answer

    def log_message(self, format: str, *args: Any) -> None:
        pass
