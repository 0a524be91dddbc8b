"""The pytest plugin: one fixture, `onceward`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from onceward.testing.kit import KitStack


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--onceward-database",
        metavar="URL",
        help="a PostgreSQL server on which local stacks make their databases, instead of "
        "starting one",
    )


@pytest.fixture
def onceward(request: pytest.FixtureRequest) -> Iterator[Callable[..., KitStack]]:
    """Opens a local stack around a consumer, a module or a template, until the test ends."""
    from onceward.local.isolation import environment, isolated
    from onceward.local.template.single_handler import IDEMPOTENCY_TABLE
    from onceward.testing.kit import KitStack

    table = os.getenv("IDEMPOTENCY_TABLE") or IDEMPOTENCY_TABLE
    with isolated(), environment({"IDEMPOTENCY_TABLE": table}), ExitStack() as opened:

        def open_stack(subject: Any, *parts: object, **settings: Any) -> KitStack:
            opened.close()
            if isinstance(subject, str | os.PathLike):
                subject = request.config.rootpath / subject
            if isinstance(schema := settings.get("schema"), str | os.PathLike):
                places = (folder / schema for folder in request.path.parents)
                default = request.config.rootpath / schema
                settings["schema"] = next(filter(os.path.exists, places), default)
            stack = KitStack.of(subject, *parts, **settings)
            stack.folder = stack.folder or request.path.parent
            stack.default_database = request.config.getoption("--onceward-database", None)
            return opened.enter_context(stack)

        yield open_stack
