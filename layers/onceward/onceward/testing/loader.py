"""Imports a function's module, which reads its resources' names from the environment."""

from __future__ import annotations

import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from onceward.local.isolation import isolated
from onceward.local.names import StackError
from onceward.local.runtime.sandbox import Sandbox
from onceward.local.template.blueprint import QUEUE, TOPIC, Resource
from onceward.local.template.single_handler import IDEMPOTENCY_TABLE

sandboxes: WeakKeyDictionary[ModuleType, Sandbox] = WeakKeyDictionary()


def load(path: str | os.PathLike[str], **env: str) -> ModuleType:
    """Import the file with `env` set, inventing the tables, queues, topics and buses it asks for.

    A relative path is looked for beside the calling file and in each folder above that.
    """
    folders = Path(sys._getframe(1).f_globals.get("__file__", "-")).resolve().parents
    file = next((found for folder in folders if (found := folder / path).is_file()), None)
    if file is None:
        raise StackError(f"there is no file {path} in {folders[0]} or above it")
    sandbox = Sandbox(file.parent, {"IDEMPOTENCY_TABLE": IDEMPOTENCY_TABLE, **env})
    while True:
        try:
            with isolated(), sandbox.entered():
                module = import_module(file.stem)
        except KeyError as error:
            name = _missing_variable(error)
            if name is None or name in sandbox.variables:
                raise
            sandbox.variables[name] = _invent(name)
        else:
            sandboxes[module] = sandbox
            return module


def _missing_variable(error: KeyError) -> str | None:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(error.args[0]) if frame.f_locals.get("self") is os.environ else None


def _invent(variable: str) -> str:
    words = variable.lower().split("_")
    name = "-".join(word for word in words if word not in ("url", "arn", "name", "fifo"))
    fifo = ".fifo" * ("fifo" in words)
    if "topic" in words:
        return Resource(name, TOPIC, name + fifo).arn
    if "queue" in words:
        return Resource(name, QUEUE, name + fifo).ref
    if "table" in words or "bus" in words:
        return name
    raise StackError(f"the module reads {variable}; give it a value: load(path, {variable}=...)")
