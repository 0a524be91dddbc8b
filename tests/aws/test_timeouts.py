"""Our clients wait for a reply only as long as the deadline allows."""

import socket
import time

import pytest

from onceward._aws import sdk
from onceward._concurrency import jobs


def test_no_request_outlives_the_deadline(monkeypatch, quick):
    request = {"TableName": "items", "Key": {"pk": {"S": "a"}}}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(sdk, "_clients", {})
        client = sdk.client("dynamodb")
        with (
            jobs.deadline(time.monotonic() + 0.05),
            pytest.raises(Exception, match="Read timeout") as raised,
        ):
            client.get_item(**request)
        assert "read timeout=0.0" in str(raised.value.kwargs["error"])
        with jobs.deadline(time.monotonic()), pytest.raises(jobs.OutOfTime):
            client.get_item(**request)
