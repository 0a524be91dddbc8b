"""The test kit: a pytest fixture, and the exactly-once check. It is built on `onceward.local`.

pytest loads this package in every run, so it imports nothing until it is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onceward.testing.kit import KitStack
    from onceward.testing.loader import load
    from onceward.testing.sweep import NotExactlyOnce, Report
    from onceward.testing.unguarded import UnguardedRead

__all__ = ["KitStack", "NotExactlyOnce", "Report", "UnguardedRead", "load"]

_MODULES = {
    "KitStack": "kit",
    "load": "loader",
    "NotExactlyOnce": "sweep",
    "Report": "sweep",
    "UnguardedRead": "unguarded",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
