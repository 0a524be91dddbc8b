"""A function's own environment and modules inside a process that it shares with others."""

from __future__ import annotations

import io
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from onceward.local.isolation import environment


class Sandbox:
    """Keeps a function's modules in `sys.modules` only while it runs.

    Several functions may each have a module named `app`, and they must not see each other's.
    """

    def __init__(
        self, code: Path | None, variables: Mapping[str, str | None], layers: Sequence[Path] = ()
    ) -> None:
        self.code = code
        self.variables = dict(variables)
        self.modules: dict[str, ModuleType] = {}
        self._code = [str(code)] if code else []
        self._layers = [str(path) for layer in layers for path in (layer / "python", layer)]
        self._names = {module.name for module in iter_modules(self._code)}
        if code and code.is_dir():  # packages with no __init__.py
            self._names |= {path.parent.name for path in code.glob("*/*.py")}
        # A library that is bundled with the code and already loaded stays as it is.
        self._names -= {"onceward", *filter(_is_installed, self._names)}

    def _take(self) -> dict[str, ModuleType]:
        if not self._names:
            return {}
        own = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in own}

    @contextmanager
    def entered(self) -> Iterator[None]:
        path, others = sys.path[:], self._take()
        sys.path[:] = [*self._code, *path, *self._layers]
        sys.modules.update(self.modules)
        try:
            with environment(self.variables):
                yield
        finally:
            self.modules = self._take()
            sys.modules.update(others)
            sys.path[:] = path


def _is_installed(name: str) -> bool:
    return "site-packages" in (getattr(sys.modules.get(name), "__file__", None) or "")


def _log_handlers() -> Iterator[logging.StreamHandler[Any]]:
    for logger in list(logging.root.manager.loggerDict.values()):
        if getattr(logger, "init", False):  # set by Powertools
            handlers = getattr(logger, "handlers", ())
            yield from (each for each in handlers if type(each) is logging.StreamHandler)


@contextmanager
def captured() -> Iterator[io.StringIO]:
    """Capture standard output, including that of loggers which were created before this block."""
    output = io.StringIO()
    streams = {handler: handler.stream for handler in _log_handlers()}
    for handler in streams:
        handler.stream = output
    try:
        with redirect_stdout(output):
            yield output
    finally:
        for handler in _log_handlers():
            if handler.stream is output:
                handler.stream = streams.get(handler, sys.stdout)
