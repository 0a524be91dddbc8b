"""Every AWS request goes through here, so that none outlives its invocation."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.handlers import add_retry_headers

from onceward._aws import connections
from onceward._aws.error_codes import error_code
from onceward._concurrency import jobs, pauses, threads

T = TypeVar("T")

READ_TIMEOUT = 3.0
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
    max_pool_connections=jobs.THREADS,
    parameter_validation=False,
    tcp_keepalive=True,
    user_agent=f"Boto3/{boto3.__version__} Onceward",  # or it is built twice for each request
)

requesting = ContextVar("requesting", default=False)  # tells our requests from a handler's own
_clients: dict[str, Any] = {}
_lock = threading.Lock()
# For each service, what the package that knows its API does to a new client.
set_up: dict[str, Callable[[Any], None]] = {}
# What has been learnt from AWS and may be kept between invocations.
cache: dict[str, Any] = {}


def client(service: str) -> Any:
    with _lock:
        if service not in _clients:
            made = boto3.client(service, config=_CONFIG)
            made.meta.events.register("before-call", _bound_request)
            _drop_retry_hooks(made)
            connections.adapt(made)
            if service in set_up:
                set_up[service](made)
            _clients[service] = made
        return _clients[service]


def _drop_retry_hooks(made: Any) -> None:
    """botocore never retries for us, yet it would sign its retry headers and judge each reply.

    This only saves time. If botocore renames a hook, it stays, and `_CONFIG` still allows one try.
    """
    events, service = made.meta.events, made.meta.service_model.service_id.hyphenize()
    events.unregister(f"needs-retry.{service}", unique_id=f"retry-config-{service}")
    events.unregister(f"request-created.{service}", unique_id=f"seed-max-attempts-{service}")
    events.unregister("request-created", add_retry_headers)


def reset(**ready: Any) -> None:
    """Forget clients and cached facts, as a new process would, and use the `ready` clients."""
    _clients.clear()
    _clients.update(ready)
    cache.clear()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _bound_request(context: dict[str, Any], **_: Any) -> None:
    left = jobs.time_left()
    if left <= 0:
        raise jobs.OutOfTime
    context["read_timeout"] = min(left, READ_TIMEOUT)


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
        token = requesting.set(True)
        try:
            return getattr(client(service), operation)(**parameters)
        except (BotoCoreError, ClientError) as error:
            tries += 1
            if is_refusal(error) or tries >= pauses.TRIES * (2 if is_throttle(error) else 1):
                raise
        finally:
            requesting.reset(token)
        jobs.pause(pauses.retry_pause(tries, random.random()))


def start_and_see_off(job: Callable[[], T]) -> Future[T]:
    """Start the job, and wait until its first request has left.

    Python runs one thread at a time. If this one went straight back to work, the job would lose
    its turn for 5 ms at each system call, and a request makes several. Jobs that are started
    together would take turns too, and leave in any order.
    """
    word: threads.Mailbox[bool] = threads.Mailbox()
    context = copy_context()
    context.run(connections.on_waiting.set, lambda: word.put(True))
    future = context.run(jobs.start, job)
    future.add_done_callback(lambda _: word.put(True))
    word.poll(min(jobs.time_left(), READ_TIMEOUT))
    return future
