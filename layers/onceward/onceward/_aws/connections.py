"""Two changes to a client's connections, for which botocore has no setting.

They use private names of botocore's, so requirements.txt allows no minor version of boto3 that has
not been tested. Each boto3 requires the botocore of its own minor version.
"""

from __future__ import annotations

import ssl
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, cast

from botocore import awsrequest
from botocore.httpsession import create_urllib3_context, get_cert_path

from onceward.errors import SetupError

_tls_contexts: dict[str, ssl.SSLContext] = {}  # by the path of their CA bundle
# Called each time that a request begins to wait for the network.
on_waiting: ContextVar[Callable[[], object]] = ContextVar("on_waiting", default=lambda: None)


def adapt(client: Any) -> None:
    """This covers connections through a proxy too."""
    session = client._endpoint.http_session
    session._pool_classes_by_scheme.update(http=_HttpPool, https=_HttpsPool)
    if client.meta.endpoint_url.startswith("https:"):
        _share_tls_context(session)


class _SaysWhenItWaits:
    def connect(self) -> None:
        on_waiting.get()()
        super().connect()  # type: ignore[misc]

    def getresponse(self) -> Any:
        on_waiting.get()()
        return super().getresponse()  # type: ignore[misc]


class _HttpPool(awsrequest.AWSHTTPConnectionPool):  # type: ignore[misc]
    class ConnectionCls(_SaysWhenItWaits, awsrequest.AWSHTTPConnection):  # type: ignore[misc]
        pass


class _HttpsPool(awsrequest.AWSHTTPSConnectionPool):  # type: ignore[misc]
    class ConnectionCls(_SaysWhenItWaits, awsrequest.AWSHTTPSConnection):  # type: ignore[misc]
        pass


def _share_tls_context(session: Any) -> None:
    """botocore loads the CA bundle into its context again for each new connection.

    That takes about 30 ms of CPU, and it changes the context while other threads use it, which can
    crash OpenSSL. So all connections use one context, which is set up once.
    """
    bundle = get_cert_path(session._verify)  # AWS_CA_BUNDLE, if it is set
    if bundle not in _tls_contexts:
        _tls_contexts[bundle] = _tls_context(bundle)
    context = session._manager.connection_pool_kw["ssl_context"] = _tls_contexts[bundle]
    session._get_ssl_context = lambda: context
    session._setup_ssl_cert = lambda *_: None  # it would name the bundle to each connection


def _tls_context(bundle: str) -> ssl.SSLContext:
    """botocore's own settings: OpenSSL verifies the certificate, and urllib3 the host name."""
    context: Any = create_urllib3_context(cert_reqs=ssl.CERT_REQUIRED)
    try:
        context.load_verify_locations(bundle)
    except OSError as error:
        raise SetupError(f"cannot load the CA bundle {bundle!r}: {error.strerror}") from error
    # urllib3 sets this list for each connection, freeing the one that another thread is copying.
    context.set_alpn_protocols(["http/1.1"])
    context.set_alpn_protocols = lambda protocols: None
    return cast(ssl.SSLContext, context)
