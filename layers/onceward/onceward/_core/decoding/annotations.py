"""What a handler's annotation says about the form in which it wants its message."""

from __future__ import annotations

import importlib
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import RootModel

_PARSER = "aws_lambda_powertools.utilities.parser.models"
# For each: the envelope that it describes, and the field of that envelope which holds the rest.
_ENVELOPES = {
    "SqsRecordModel": "body",
    "SnsNotificationModel": "Message",
    "EventBridgeModel": "detail",
    "S3Model": "Records",
}
_ALSO_HAS = {"body": "receiptHandle", "Message": "TopicArn", "detail": "time", "Records": "Records"}
_WHOLE_EVENTS = {"SqsModel": "SqsRecordModel", "SnsModel": "SnsNotificationModel"}
_UNPACKERS = ("function-before", "function-wrap", "function-plain", "json")


def _parser_models(kind: Any) -> list[str]:
    """Which of those models this one is, or derives from."""
    # Importing them would add to every cold start. A model that derives from one has done so.
    if not any(base.__module__.startswith(_PARSER) for base in getattr(kind, "__mro__", ())):
        return []
    models = importlib.import_module(_PARSER)
    return [name for name in _ENVELOPES | _WHOLE_EVENTS if issubclass(kind, getattr(models, name))]


def envelope_of(kind: Any) -> str | None:
    """The envelope that the model describes, named by its inner field. None for most models."""
    members = [one for one in typing.get_args(kind) if isinstance(one, type)]
    for one in members if members and not is_list(kind) else [kind]:
        for name in _parser_models(one):
            if name in _ENVELOPES:
                return _ENVELOPES[name]
    if typing.get_origin(kind) is typing.Annotated:
        return envelope_of(typing.get_args(kind)[0])
    return None


def is_envelope(value: Any, field: str) -> bool:
    return isinstance(value, dict) and field in value and _ALSO_HAS[field] in value


def model_for_one(kind: Any) -> str | None:
    """If the model describes a whole Lambda event, the one that describes a single message."""
    return next(filter(None, map(_WHOLE_EVENTS.get, _parser_models(kind))), None)


def is_list(kind: Any) -> bool:
    if typing.get_origin(kind) is typing.Annotated:
        return is_list(typing.get_args(kind)[0])
    if isinstance(kind, type) and issubclass(kind, RootModel):
        return is_list(kind.model_fields["root"].annotation)
    return (typing.get_origin(kind) or kind) in (list, tuple, Sequence, Iterable)


def unpacks(schema: Mapping[str, Any]) -> bool:
    """Whether a validator sees the whole body before Pydantic does, and so may take any text."""
    named = {one.get("ref"): one for one in schema.get("definitions", ())}
    node: Any = schema
    while isinstance(node, Mapping):
        if node["type"] in _UNPACKERS:
            return True
        node = named.pop(node["schema_ref"], None) if "schema_ref" in node else node.get("schema")
    return False
