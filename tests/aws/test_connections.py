"""The process's one TLS context is loaded once, and still refuses the wrong server."""

import ssl
import threading
from contextlib import ExitStack, suppress
from functools import partial

import pytest
from botocore.exceptions import ClientError, SSLError

from benchmarks.loopback import HOST, Server, certify, serving
from onceward import SetupError
from onceward._aws import connections, sdk
from onceward._concurrency import jobs


class Endpoint(Server):
    def __init__(self, tls):
        super().__init__(tls)
        self.requests, self.status, self.together = 0, 200, threading.Barrier(1)

    def respond(self, headers, body):
        self.requests += 1
        self.together.wait(5)
        return self.status, b"{}"


class Proxy(Server):
    """Tunnels one connection to the endpoint."""

    def __init__(self, endpoint):
        super().__init__()
        self.endpoint, self.tunnels = endpoint, 0

    def finish_request(self, request, address):
        self.tunnels += 1
        with request.makefile("rb") as lines:
            while lines.readline().strip():
                pass
        request.sendall(b"HTTP/1.1 200 -\r\n\r\n")
        with suppress(OSError):
            self.endpoint.finish_request(request, address)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """An endpoint with a certificate for `host`, whose authority is the whole CA bundle."""
    monkeypatch.setattr(sdk, "_clients", {})
    monkeypatch.setattr(connections, "_tls_contexts", {})

    def start(host=HOST, proxied=False):
        tls, authority = certify(tmp_path, host)
        (tmp_path / "bundle.pem").write_bytes(authority)
        endpoint = servers.enter_context(serving(Endpoint(tls)))
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "bundle.pem"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint.url)
        if proxied:
            endpoint.proxy = servers.enter_context(serving(Proxy(endpoint)))
            monkeypatch.setenv("https_proxy", endpoint.proxy.url)
            monkeypatch.setenv("no_proxy", "")
        return endpoint

    with ExitStack() as servers:
        yield start
        for client in sdk._clients.values():
            client.close()


def test_the_bundle_is_loaded_once_for_all_connections_and_services(serve, monkeypatch):
    endpoint, loads, load = serve(), [], ssl.SSLContext.load_verify_locations

    def counted(context, *paths):
        loads.append(paths)
        load(context, *paths)

    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", counted)
    endpoint.together = threading.Barrier(6)  # so that each request needs its own connection
    asks = [
        partial(sdk.request, "dynamodb", "list_tables"),
        partial(sdk.request, "sqs", "list_queues"),
    ]
    assert [reply["ResponseMetadata"]["HTTPStatusCode"] for reply in jobs.parallel(3 * asks)] == [
        200
    ] * 6
    assert len(loads) == 1


def test_a_proxy_tunnels_to_a_trusted_endpoint(serve):
    endpoint = serve(proxied=True)
    sdk.client("dynamodb").list_tables()
    assert (endpoint.proxy.tunnels, endpoint.requests) == (1, 1)


@pytest.mark.parametrize("proxied", [False, True])
def test_a_certificate_from_another_authority_is_refused(serve, tmp_path, proxied):
    endpoint = serve(proxied=proxied)
    (tmp_path / "bundle.pem").write_bytes(certify(tmp_path)[1])
    with pytest.raises(SSLError, match="certificate verify failed"):
        sdk.client("dynamodb").list_tables()
    assert not endpoint.requests


def test_the_default_bundle_does_not_trust_a_home_made_authority(serve, monkeypatch):
    serve()
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(SSLError, match="certificate verify failed"):
        sdk.client("dynamodb").list_tables()


@pytest.mark.parametrize("proxied", [False, True])
def test_a_certificate_for_another_host_is_refused(serve, proxied):
    endpoint = serve("127.0.0.2", proxied)
    with pytest.raises(SSLError, match="match"):
        sdk.client("dynamodb").list_tables()
    assert not endpoint.requests


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_a_bundle_that_cannot_be_loaded_is_named(serve, tmp_path, damage):
    serve()
    damage(tmp_path / "bundle.pem")
    with pytest.raises(SetupError, match=r"cannot load the CA bundle .*bundle\.pem"):
        sdk.client("dynamodb")


def test_botocore_itself_never_repeats_a_request(serve):
    endpoint = serve()
    endpoint.status = 500
    with pytest.raises(ClientError):
        sdk.client("dynamodb").list_tables()
    assert endpoint.requests == 1


@pytest.mark.parametrize("proxied", [False, True])
def test_seeing_a_request_off_does_not_wait_for_its_answer(serve, proxied):
    endpoint = serve(proxied=proxied)
    endpoint.together = threading.Barrier(2)  # it answers only when we say
    for _ in ("on a new connection", "on the same one"):
        job = sdk.start_and_see_off(partial(sdk.request, "dynamodb", "list_tables"))
        assert not job.done()
        endpoint.together.wait(5)
        assert job.result(5)["ResponseMetadata"]["HTTPStatusCode"] == 200
