"""Refuses an `observe=` that cannot see what a template's functions do.

Each function imports its own copy of its modules, and again after every kill. A fake in the test's
copy therefore stays empty whatever happens, and the check would pass a handler that pays twice.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from onceward.destinations import Destination
from onceward.local.names import StackError
from onceward.tables import Table
from onceward.testing.loader import sandboxes
from onceward.testing.states import text_of
from onceward.testing.strict_stack import StrictStack

_ADVICE = (
    "A template's functions run their own copies of their modules, which the test cannot see. To "
    "observe a fake in a module, open the stack with onceward(app), where app = load(...). With a "
    "template, observe a fake that they reach from outside, such as a server on loopback."
)


def require_sight(
    stack: StrictStack,
    run: Callable[[], object],
    observe: Callable[[], object],
    ignore: Collection[str],
) -> None:
    """`run` plays the scenario once. Some invocation must change what `observe` returns."""
    __tracebackhide__ = True
    folders = {spec.code.resolve() for spec in stack.blueprint.functions.values() if spec.code}
    if not folders:
        return
    copies = [
        module
        for sandbox in sandboxes.values()
        if sandbox.code and not folders.isdisjoint((sandbox.code, *sandbox.code.parents))
        for module in sandbox.modules.values()
    ]
    read: list[str] = []
    changed: list[bool] = []

    def look() -> str | None:
        try:
            with _noting_reads(copies, read):
                return text_of(observe(), ignore)
        except Exception:  # it may well expect an effect that has not happened yet
            return None

    @contextmanager
    def compared() -> Iterator[None]:
        before = look()
        yield
        changed.append(look() != before)

    stack.around_invocations = compared
    try:
        run()
    finally:
        stack.around_invocations = None
    # This comes first because `observe` may return something else beside the fake, which changes.
    if read:
        raise StackError(f"observe() reads {read[0]}, in the test's copy of the module. {_ADVICE}")
    if not any(changed):
        raise StackError(
            f"no function changes what observe() returns, so it would check nothing. {_ADVICE} "
            "If you do, add a message that has the effect to the scenario."
        )


@contextmanager
def _noting_reads(modules: list[ModuleType], read: list[str]) -> Iterator[None]:
    class Watched(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            # A table or a destination only names a part of the stack, so any copy of it will do.
            if not name.startswith("__") and not isinstance(value, Table | Destination):
                read.append(f"{self.__name__}.{name}")
            return value

    plain = [module for module in modules if type(module) is ModuleType]
    for module in plain:
        module.__class__ = Watched
    try:
        yield
    finally:
        for module in plain:
            module.__class__ = ModuleType
