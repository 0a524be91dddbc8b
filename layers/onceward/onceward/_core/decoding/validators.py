"""Validators for a handler's annotation that differ from Pydantic's own, made from its schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, core_schema

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
_NOT_SCHEMAS = ("default", "expected", "members", "metadata", "custom_error_context")


def failing_fast(adapter: TypeAdapter[Any]) -> SchemaValidator:
    """It stops at a collection's first invalid member.

    Pydantic reports every fault. A list of 300,000 empty objects has millions, which take
    gigabytes.
    """
    return _validator(
        adapter, lambda node: node | {"fail_fast": True} if node["type"] in _COLLECTIONS else node
    )


def sparing_instances(adapter: TypeAdapter[Any]) -> tuple[SchemaValidator, tuple[type, ...]]:
    """It takes an instance as it is, wherever it expects that class. Also returns those classes.

    Pydantic would run the class's `after` and `wrap` model validators on the instance again.
    """
    classes: list[type] = []

    def spare(node: Any) -> Any:
        inner = node
        while inner["type"] in ("function-before", "function-after", "function-wrap"):
            inner = inner["schema"]
        # Pydantic puts a class's `ref` on the outermost of the class's own validators.
        if not ("ref" in node and inner["type"] in ("model", "dataclass")):
            return node
        classes.append(kind := inner["cls"])
        ref = node.pop("ref")
        return core_schema.no_info_wrap_validator_function(
            lambda given, read: given if isinstance(given, kind) else read(given), node, ref=ref
        )

    return _validator(adapter, spare), tuple(classes)


def _validator(adapter: TypeAdapter[Any], change: Callable[[Any], Any]) -> SchemaValidator:
    """`change` gets a copy of each schema within the adapter's, and returns what replaces it."""

    def changed(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(changed, node))
        if type(node) is not dict:
            return node
        if not isinstance(node.get("type"), str):  # its keys are the names of fields
            return {name: changed(part) for name, part in node.items()}
        return change({k: part if k in _NOT_SCHEMAS else changed(part) for k, part in node.items()})

    # Pydantic would reuse each model's own validator and ignore the changes. The only way to stop
    # that is private, so requirements.txt allows no minor version that has not been tested.
    return SchemaValidator(changed(adapter.core_schema), _use_prebuilt=False)
