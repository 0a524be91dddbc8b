"""Every AWS request goes through here, so that none outlives its invocation."""

from __future__ import annotations

import math
import os
import random
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar, cast

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.handlers import add_retry_headers
from botocore.httpsession import create_urllib3_context, get_cert_path

from onceward._aws import pauses
from onceward._data.error_codes import error_code
from onceward.errors import SetupError

T = TypeVar("T")

THREADS = 32
READ_TIMEOUT = 3.0
TRIES = 4
_THROTTLES = {
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "Throttled",
    "Throttling",
    "ThrottlingException",
}
# The SDK's own retries know nothing of the deadline, and hide that an outcome is unknown.
_CONFIG = Config(
    connect_timeout=1,
    read_timeout=READ_TIMEOUT,
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=THREADS,
    parameter_validation=False,
    tcp_keepalive=True,
    user_agent=f"Boto3/{boto3.__version__} Onceward",  # or it is built twice for each request
)

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)
_clients: dict[str, Any] = {}
_tls_contexts: dict[str, ssl.SSLContext] = {}  # by the path of their CA bundle
_lock = threading.Lock()
_pool = ThreadPoolExecutor(THREADS)
# For each service, what the package that knows its API does to a new client.
set_up: dict[str, Callable[[Any], None]] = {}
# What has been learnt from AWS and may be kept between invocations.
cache: dict[str, Any] = {}


class OutOfTime(Exception):
    """The deadline came first. A request that was under way may still take effect."""


def client(service: str) -> Any:
    with _lock:
        if service not in _clients:
            made = boto3.client(service, config=_CONFIG)
            made.meta.events.register("before-call", _bound_request)
            _drop_retry_hooks(made)
            if made.meta.endpoint_url.startswith("https:"):
                _share_tls_context(made)
            if service in set_up:
                set_up[service](made)
            _clients[service] = made
        return _clients[service]


def _drop_retry_hooks(made: Any) -> None:
    """botocore never retries for us, yet it would sign its retry headers and judge each reply."""
    events, service = made.meta.events, made.meta.service_model.service_id.hyphenize()
    events.unregister(f"needs-retry.{service}", unique_id=f"retry-config-{service}")
    events.unregister(f"request-created.{service}", unique_id=f"seed-max-attempts-{service}")
    events.unregister("request-created", add_retry_headers)


def _share_tls_context(made: Any) -> None:
    """Have the client's connections, direct or through a proxy, use the process's one context.

    botocore loads the CA bundle into its context again for each new connection. That takes about
    30 ms of CPU, and it changes the context while other threads use it, which can crash OpenSSL.
    botocore has no setting for this, so these are the only private names of its that we use.
    """
    session = made._endpoint.http_session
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


def reset() -> None:
    """Forget clients and cached facts, as a new process would."""
    _clients.clear()
    cache.clear()


def _after_fork() -> None:
    global _lock, _pool
    _lock, _pool = threading.Lock(), ThreadPoolExecutor(THREADS)
    reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def deadline(instant: float) -> Iterator[None]:
    """Requests made inside the block end by this `time.monotonic()` instant."""
    token = _deadline.set(instant)
    try:
        yield
    finally:
        _deadline.reset(token)


def time_left() -> float:
    return _deadline.get() - time.monotonic()


def _bound_request(context: dict[str, Any], **_: Any) -> None:
    left = time_left()
    if left <= 0:
        raise OutOfTime
    context["read_timeout"] = min(left, READ_TIMEOUT)


def pause(seconds: float) -> None:
    time.sleep(max(min(seconds, time_left()), 0))


def is_throttle(error: BaseException) -> bool:
    return error_code(error) in _THROTTLES


def is_refusal(error: BaseException) -> bool:
    """The service answered, did nothing, and would answer the same again."""
    if not isinstance(error, ClientError) or is_throttle(error):
        return False
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
    return bool(400 <= status < 500) and status != 408


def request(service: str, operation: str, **parameters: Any) -> Any:
    """Make a request that is safe to repeat, retrying passing faults. Call it from a job."""
    tries = 0
    while True:
        try:
            return getattr(client(service), operation)(**parameters)
        except (BotoCoreError, ClientError) as error:
            tries += 1
            if is_refusal(error) or tries >= (2 * TRIES if is_throttle(error) else TRIES):
                raise
        pause(pauses.retry_pause(tries, random.random()))


def parallel(jobs: Sequence[Callable[[], T]]) -> list[T | Exception]:
    """Each job's result or error. Jobs run on the pool, so they must not call this themselves."""
    futures = [_pool.submit(copy_context().run, job) for job in jobs]
    left = time_left()
    done, late = wait(futures, timeout=None if left == math.inf else max(left, 0))
    for future in late:
        future.cancel()
    results: list[T | Exception] = []
    for future in futures:
        try:
            results.append(future.result() if future in done else OutOfTime())
        except Exception as error:
            results.append(error)
    return results


def run(job: Callable[[], T]) -> T:
    """One job, on the pool: the deadline then holds even if a name lookup or a reply stalls."""
    (result,) = parallel([job])
    if isinstance(result, Exception):
        raise result
    return result
