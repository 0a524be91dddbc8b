"""Notices a decorator, such as a retrying one, that calls a handler twice with one `tx`.

The second try would add its effects to those that the first try left behind.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from onceward._core.boundary.gate import Gate
from onceward._core.boundary.scopes import Scopes


def watch(handler: Callable[..., Any], gate: Gate, scopes: Scopes) -> None:
    """For a decorated handler, look at each use of `tx` for which call of the handler makes it."""
    code = getattr(inspect.unwrap(handler), "__code__", None)
    current: FrameType | None = None

    def check() -> None:
        nonlocal current
        frame: FrameType | None = sys._getframe()
        outermost = None
        while frame is not None:
            outermost = frame if frame.f_code is code else outermost
            frame = frame.f_back
        if outermost is None or outermost is current:
            return
        if current is not None and scopes.has_effects:
            gate.misuse(
                "a decorator called the handler again with effects still staged from its last "
                "try: let the exception out, or retry inside the function of a tx.call"
            )
        current = outermost

    gate.on_use = check
