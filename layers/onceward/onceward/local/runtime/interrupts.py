"""Lets Ctrl-C through a consumer that runs in this process."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from onceward.errors import ProcessEnding


class CtrlC(ProcessEnding, KeyboardInterrupt):
    """A consumer would take a plain KeyboardInterrupt for one message's failure, and carry on."""


def _interrupt(*_: object) -> NoReturn:
    raise CtrlC


@contextmanager
def stopping_at_ctrl_c() -> Iterator[None]:
    on_main = threading.current_thread() is threading.main_thread()
    if not on_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
