"""Notices a decorator, such as a retrying one, that calls a handler twice with one `tx`.

The second try would add its effects to those that the first try left behind.

This reads the stack, because nothing else shows it. The decorator holds the handler itself, so we
cannot come between them, and two tries use `tx` just as one longer try would. The only other rule
is to refuse every decorator. What is read here can refuse a run, and can never let one commit.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from onceward._core.boundary.gate import Gate
from onceward._core.boundary.scopes import Scopes


def watch(handler: Callable[..., Any], gate: Gate, scopes: Scopes) -> None:
    """For a decorated handler, look at each use of `tx` for which call of the handler makes it."""
    code = getattr(inspect.unwrap(handler), "__code__", None)
    thread = threading.get_ident()
    current: FrameType | None = None
    older: set[object] = set()  # tasks that were begun before the first try, as by a decorator

    def try_on(frame: FrameType | None) -> FrameType | None:
        """The outermost call of the handler on this stack. A handler may call itself."""
        outermost = None
        while frame is not None:
            outermost = frame if frame.f_code is code else outermost
            frame = frame.f_back
        return outermost

    def check() -> None:
        nonlocal current
        outermost = try_on(sys._getframe())
        if outermost is None and not gate.jobs:  # a pool's thread, at work for a plain handler
            outermost = try_on(sys._current_frames().get(thread))
        if outermost is None or outermost is current:
            return
        if current is None:
            older.update(gate.tasks)
        # A task that an earlier try has begun may have yet to stage its effects.
        elif scopes.has_effects or not all(t in older or t.done() for t in list(gate.tasks)):
            gate.misuse(
                "a decorator called the handler again with effects still staged from its last "
                "try: let the exception out, or retry inside the function of a tx.call"
            )
        current = outermost

    gate.on_use = check
