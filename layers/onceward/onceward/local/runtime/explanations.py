"""Describes a failure for its developer: with the exception's text, without Onceward's frames."""

from __future__ import annotations

from onceward.outcomes import Result

_PLUMBING = ("onceward", "aws_lambda_powertools", "importlib")


def full_reason(result: Result) -> str | None:
    # The layer keeps an exception's text out of its logs, since it may quote a message. A local run
    # only has the developer's own messages, so show the text.
    withheld = result.error and "log_content=True" in (result.reason or "")
    return str(result.error) if withheld else result.reason


def explain(result: Result) -> str | None:
    text = ": ".join(filter(None, (result.error_type, full_reason(result))))
    return f"{text} ({result.where})" if result.where else text or None


def from_own_code(error: BaseException) -> BaseException:
    """The error, with a traceback that starts in the function's code if it came from there."""
    step = error.__traceback__
    while step and str(step.tb_frame.f_globals.get("__package__")).partition(".")[0] in _PLUMBING:
        step = step.tb_next
    return error.with_traceback(step) if step or isinstance(error, SyntaxError) else error
