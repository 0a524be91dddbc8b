"""Logs, metrics and traces, through Powertools."""

from __future__ import annotations

import os
from collections.abc import Mapping

from aws_lambda_powertools import Logger, Tracer
from aws_lambda_powertools.metrics import EphemeralMetrics, MetricUnit

from onceward._aws import sdk

_SECONDS = {"MessageAge"}


def start(*services: str) -> None:
    """On Lambda, get ready during start-up, which no invocation's timeout pays for."""
    if "AWS_LAMBDA_INITIALIZATION_TYPE" not in os.environ:
        return
    if os.environ.get("ONCEWARD_TRACING", "").lower() == "true":
        # Not through the shared configuration, which a Tracer of the user's would inherit.
        Tracer(auto_patch=False).patch(modules=("botocore",))
    for service in services:
        sdk.client(service)


def _service() -> str:
    return os.environ.get("POWERTOOLS_SERVICE_NAME") or "onceward"


def logger(name: str) -> Logger:
    """Call it at an invocation, not at import: a service's first Logger fixes its settings."""
    return Logger(service=os.environ.get("POWERTOOLS_SERVICE_NAME") or name)


def emit(consumer: str | None, counts: Mapping[str, float]) -> None:
    """Ephemeral, so that the user's own Metrics is neither flushed nor given our dimension."""
    namespace = os.environ.get("POWERTOOLS_METRICS_NAMESPACE") or "Onceward"
    metrics = EphemeralMetrics(namespace=namespace, service=_service())
    if consumer is not None:
        metrics.add_dimension("consumer", consumer)
    for name, value in counts.items():
        metrics.add_metric(
            name, MetricUnit.Seconds if name in _SECONDS else MetricUnit.Count, value
        )
    metrics.flush_metrics()
