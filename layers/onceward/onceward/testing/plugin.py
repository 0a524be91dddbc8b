"""The pytest plugin: one fixture, `onceward`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from onceward.testing.kit import KitStack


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
            return opened.enter_context(KitStack.of(subject, *parts, **settings))

        yield open_stack
