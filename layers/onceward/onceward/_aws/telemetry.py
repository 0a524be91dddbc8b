"""Logs, metrics and traces, through Powertools."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from aws_lambda_powertools import Logger, Tracer
from aws_lambda_powertools.logging.formatter import set_context_keys
from aws_lambda_powertools.metrics import EphemeralMetrics, MetricUnit

from onceward._aws import sdk

_SECONDS = {"MessageAge"}


def start(*services: str) -> None:
    """On Lambda, set up tracing and clients at import, so that no invocation spends time on it."""
    if "AWS_LAMBDA_INITIALIZATION_TYPE" not in os.environ:
        return
    if os.environ.get("ONCEWARD_TRACING", "").lower() == "true":
        # Tracers share their constructor's settings, so `patch_modules=` would also limit what
        # the user's own Tracer patches.
        Tracer(auto_patch=False).patch(modules=("botocore",))
    for service in services:
        sdk.client(service)


def _service() -> str:
    return os.environ.get("POWERTOOLS_SERVICE_NAME") or "onceward"


def logger(name: str) -> Logger:
    """Call this during an invocation, never at import.

    The first Logger made for a service decides its settings, and that should be the user's.
    """
    return Logger(service=os.environ.get("POWERTOOLS_SERVICE_NAME") or name)


def tag_logs(**keys: Any) -> None:
    """Add these to every line that any Powertools Logger writes in the current context."""
    set_context_keys(**keys)


def emit(consumer: str | None, counts: Mapping[str, float]) -> None:
    """Write metrics to the log.

    All `Metrics` objects share their data. `EphemeralMetrics` does not, so the user's own metrics
    are neither flushed early nor given our dimension.
    """
    namespace = os.environ.get("POWERTOOLS_METRICS_NAMESPACE") or "Onceward"
    metrics = EphemeralMetrics(namespace=namespace, service=_service())
    if consumer is not None:
        metrics.add_dimension("consumer", consumer)
    for name, value in counts.items():
        metrics.add_metric(
            name, MetricUnit.Seconds if name in _SECONDS else MetricUnit.Count, value
        )
    metrics.flush_metrics()
