"""A validator that stops at a collection's first invalid member.

Pydantic reports every fault, and a list of 300,000 empty objects has millions. They take gigabytes.
"""

from __future__ import annotations

from typing import Any

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict")
NOT_SCHEMAS = ("default", "expected", "members", "metadata", "custom_error_context")


def validator(adapter: TypeAdapter[Any]) -> Any:
    # By default Pydantic would reuse each model's own validator, and ignore the changes.
    return SchemaValidator(_changed(adapter.core_schema), _use_prebuilt=False)


def _changed(node: Any) -> Any:
    if type(node) in (list, tuple):
        return type(node)(map(_changed, node))
    if type(node) is not dict:
        return node
    kind = node.get("type")
    kept = NOT_SCHEMAS if isinstance(kind, str) else ()  # else its keys are the names of fields
    copy = {key: part if key in kept else _changed(part) for key, part in node.items()}
    return copy | {"fail_fast": True} if kind in _COLLECTIONS else copy
