"""The faults that a test can inject into a request, worded as the real services word them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import xmltodict
from botocore.exceptions import ConnectionClosedError, ReadTimeoutError

from onceward.errors import ProcessEnding
from onceward.local.protocol import Request, Response, RoundTrip

Send = Callable[[], Response]
Hook = Callable[[Request, Send], Response]

_THROTTLES = {
    "dynamodb": ("ProvisionedThroughputExceededException", 400),
    "s3": ("SlowDown", 503),
    "sns": ("Throttled", 429),
    "sqs": ("RequestThrottled", 403),
}
_REASONS = {
    "ConditionalCheckFailed": "The conditional request failed",
    "ThrottlingError": "Throughput exceeds the current capacity of your table or index.",
    "TransactionConflict": "Transaction is ongoing for the item",
}
_OF_AWS_ONLY = ("throttled", "server error", "server error after")
_ITEM_WRITES = ("PutItem", "UpdateItem", "DeleteItem")


class Killed(ProcessEnding):
    """Unwinds a function whose process would be gone."""


def error(request: Request, code: str, status: int = 400, message: str = "injected") -> Response:
    if request.is_query or request.service == "s3":
        details = {"Error": {"Code": code, "Message": message}}
        document = {"ErrorResponse": details} if request.is_query else details
        return Response(status, xmltodict.unparse(document).encode())
    response = Response.of({"__type": code, "message": message}, status)
    response.headers["x-amzn-ErrorType"] = code
    return response


def cancelled(codes: Sequence[str]) -> Response:
    """A cancelled transaction, with one code for each action. "None" means that it was fine."""
    reasons = [
        {"Code": code} if code == "None" else {"Code": code, "Message": _REASONS.get(code, code)}
        for code in codes
    ]
    content = {
        "__type": "com.amazonaws.dynamodb.v20120810#TransactionCanceledException",
        "CancellationReasons": reasons,
        "Message": "Transaction cancelled, please refer cancellation reasons for specific "
        f"reasons [{', '.join(codes)}]",
    }
    return Response.of(content, 400)


def _cancel_last(request: Request, code: str) -> Response:
    return cancelled(["None"] * (len(request.params["TransactItems"]) - 1) + [code])


def _killed_before(request: Request, send: Send) -> Response:
    raise Killed


def _killed_after(request: Request, send: Send) -> Response:
    send()
    raise Killed


def _request_lost(request: Request, send: Send) -> Response:
    raise ConnectionClosedError(endpoint_url=request.url)


def _reply_lost(request: Request, send: Send) -> Response:
    send()
    raise ReadTimeoutError(endpoint_url=request.url)


def _throttled(request: Request, send: Send) -> Response:
    if request.operation == "TransactWriteItems":
        return _cancel_last(request, "ThrottlingError")
    return error(request, *_THROTTLES.get(request.service, ("ThrottlingException", 400)))


def _conflict(request: Request, send: Send) -> Response:
    if isinstance(request, RoundTrip):
        request.conflicts = True
        return send()
    if request.operation in _ITEM_WRITES:
        return error(request, "TransactionConflictException")
    return _cancel_last(request, "TransactionConflict")


def _server_error(request: Request, send: Send) -> Response:
    name = "InternalServerError" if request.service == "dynamodb" else "InternalError"
    return error(request, name, 500)


def _server_error_after(request: Request, send: Send) -> Response:
    send()
    return _server_error(request, send)


FAULTS: dict[str, Hook] = {
    "killed before": _killed_before,
    "killed after": _killed_after,
    "reply lost": _reply_lost,
    "throttled": _throttled,
    "conflict": _conflict,
    "server error": _server_error,
    "server error after": _server_error_after,
}
# To an AWS client, a request that is lost is much like a server error, so FAULTS does without it.
BY_NAME: dict[str, Hook] = FAULTS | {"request lost": _request_lost}


def can_meet(request: Request, fault: str) -> bool:
    if isinstance(request, RoundTrip):
        return request.commits if fault == "conflict" else fault not in _OF_AWS_ONLY
    return fault != "conflict" or request.operation in (*_ITEM_WRITES, "TransactWriteItems")


@dataclass
class Injection:
    """An injected fault and the requests that it applies to. `fired` counts those it has hit."""

    name: str
    hook: Hook
    matches: Callable[[Request], bool]
    nth: int = 1
    times: int | None = 1
    seen: int = 0
    fired: int = 0

    def is_due(self, request: Request) -> bool:
        if self.fired == self.times or not (can_meet(request, self.name) and self.matches(request)):
            return False
        self.seen += 1
        return self.seen >= self.nth

    def cancel(self) -> None:
        self.times = self.fired
