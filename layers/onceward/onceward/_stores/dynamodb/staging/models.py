"""An item as an instance of a Pydantic model or a dataclass."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, RootModel, TypeAdapter, ValidationError

from onceward._core import reasons
from onceward._stores.dynamodb.algebra.values import Attributes
from onceward.errors import UsageError

Reading = tuple[list[str] | None, Callable[[Attributes], Any]]


def reader(model: Any) -> Reading:
    """The attributes that could affect the result, or None for all, and a function to read them."""
    is_class = isinstance(model, type)
    if not (is_class and (issubclass(model, BaseModel) or dataclasses.is_dataclass(model))):
        raise UsageError("an item's model is a Pydantic model or a dataclass")
    return _reader(model)


@lru_cache(maxsize=256)
def _reader(model: type) -> Reading:
    adapter: TypeAdapter[Any] = TypeAdapter(model)
    names = _attributes_read_by(model, adapter)

    def read(item: Attributes) -> Any:
        seen = dict(item.items()) if names is None else {n: item[n] for n in names if n in item}
        # DynamoDB has no int, date or tuple, so even a strict model has to convert. And `tx.put`
        # stores fields by name, even those that have an alias.
        try:
            return adapter.validate_python(seen, strict=False, by_alias=True, by_name=True)
        except ValidationError as error:
            # It is a ValueError, which `poison=` may name, but the message is not at fault.
            problems = reasons.of_validation(error, set(names or ()), whole="item")
            raise UsageError(f"a stored item does not fit {model.__name__}: {problems}") from error

    return names, read


def _attributes_read_by(model: type, adapter: TypeAdapter[Any]) -> list[str] | None:
    """None if it could read any: it has extras, or code that sees the raw item."""
    config = getattr(model, "model_config", None) or getattr(model, "__pydantic_config__", {})
    if issubclass(model, RootModel) or config.get("extra") in ("allow", "forbid"):
        return None
    schema: Any = adapter.core_schema
    defined = {each["ref"]: each for each in schema.get("definitions", ())}
    while schema["type"] not in ("model-fields", "dataclass-args"):
        if schema["type"] == "definition-ref":
            schema = defined[schema["schema_ref"]]
        elif schema["type"] in ("definitions", "model", "dataclass", "function-after"):
            if schema.get("custom_init"):
                return None
            schema = schema["schema"]
        else:
            return None
    fields = schema["fields"]
    by_name = fields if isinstance(fields, dict) else {field["name"]: field for field in fields}
    names = list(by_name)
    for field in by_name.values():
        alias = field.get("validation_alias", [])  # a name, a path, or a list of paths
        choices = alias if all(isinstance(choice, list) for choice in alias) else [alias]
        names += (choice if isinstance(choice, str) else choice[0] for choice in choices)
    return names
