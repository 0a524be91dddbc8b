"""A SAM template as a blueprint.

moto's CloudFormation ignores the SAM transform, drops TTL and subscriptions, and takes seconds
to import. So SAM's own translator expands the template, and moto is given the finished resources.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from samtranslator.model.exceptions import InvalidDocumentException
from samtranslator.parser.parser import Parser
from samtranslator.translator.translator import Translator
from samtranslator.yaml_helper import yaml_parse

from onceward.local.isolation import isolated
from onceward.local.names import StackError
from onceward.local.template.blueprint import FUNCTION, LAYER, Blueprint, text
from onceward.local.template.references import LocalEvaluator

MAX_BYTES = 1024 * 1024  # CloudFormation's own limit
_CODE = {"AWS::Serverless::Function": "CodeUri", "AWS::Serverless::LayerVersion": "ContentUri"}
_TRANSLATED = {*_CODE, "AWS::Serverless::SimpleTable"}
_EVENTS = {"SQS", "DynamoDB", "SNS"}
_BUCKET = "local-folder"


def read(path: Path, name: str, parameters: Mapping[str, object]) -> Blueprint:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise StackError("it is larger than the 1 MB that CloudFormation takes")
        given = tuple((key, text(value)) for key, value in parameters.items())
        return _blueprint(path.read_bytes(), path.resolve().parent, name, given)
    except OSError as error:
        problem = error.strerror
    except InvalidDocumentException as error:
        problem = " ".join(cause.message for cause in error.causes)
    except (StackError, yaml.YAMLError) as error:
        problem = " ".join(str(error).split())
    except RecursionError:
        problem = "it refers to itself in a circle, or is nested too deeply"
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"it is malformed ({error!r}); `sam validate --lint` says where"
    raise StackError(f"{path}: {problem}")


@lru_cache(maxsize=32)
def _blueprint(
    source: bytes, folder: Path, name: str, given: tuple[tuple[str, str], ...]
) -> Blueprint:
    try:
        template = json.loads(source)  # JSON may be indented with tabs, which YAML refuses
    except ValueError:
        # Through JSON, so that unquoted dates become text and anchors become copies.
        template = json.loads(json.dumps(yaml_parse(source), default=str))
    if not isinstance(template, dict) or not isinstance(template.get("Resources"), dict):
        raise StackError("it has no Resources section, so it is not a SAM template")
    parameters = _parameters(template.get("Parameters") or {}, dict(given))
    _prepare(template)
    logging.getLogger("samtranslator").setLevel(logging.ERROR)
    with isolated():
        translated = Translator({}, Parser()).translate(template, dict(parameters))
    blueprint = LocalEvaluator(translated, name, parameters).blueprint()
    for resource in blueprint.of_type(FUNCTION, LAYER):
        key = "Code" if resource.type == FUNCTION else "Content"
        code = resource.properties.get(key)
        if isinstance(code, dict) and code.get("S3Bucket") == _BUCKET:
            code = code["S3Key"]
        if isinstance(code, str):
            resource.properties[key] = str((folder / code).resolve())
    return blueprint


def _parameters(declared: dict[str, Any], given: dict[str, str]) -> dict[str, Any]:
    if unknown := given.keys() - declared.keys():
        raise StackError(
            f"it has no parameter {min(unknown)}; there are: {', '.join(declared) or 'none'}"
        )
    values: dict[str, Any] = {}
    for name, rules in declared.items():
        if name not in given and "Default" not in rules:
            raise StackError(f"parameter {name} has no default, so it needs a value")
        value = given.get(name, text(rules.get("Default")))
        is_list = "List" in rules["Type"]
        allowed = [text(each) for each in rules.get("AllowedValues", ())]
        if allowed and not is_list and value not in allowed:
            raise StackError(f"parameter {name} must be one of: {', '.join(allowed)}")
        values[name] = [part.strip() for part in value.split(",")] if is_list else value
    return values


def _prepare(template: dict[str, Any]) -> None:
    """Remove or replace what SAM's translator could expand only with S3 or the network."""
    shared = template.get("Globals", {}).get("Function", {}).pop("CodeUri", ".")
    for logical_id, resource in template["Resources"].items():
        if logical_id.startswith("Fn::"):
            raise StackError(f"the local stack cannot expand {logical_id}")
        kind = resource["Type"]
        resource.pop("Connectors", None)
        if kind.startswith("AWS::Serverless::") and kind not in _TRANSLATED:
            resource.update(Type=kind.replace("AWS::", "Skipped::"), Properties={})
        if kind not in _CODE:
            continue
        properties = resource.setdefault("Properties", {})
        if properties.get("PackageType") == "Image":
            properties.setdefault("ImageUri", "image")
        elif "InlineCode" not in properties:
            code = properties.get(_CODE[kind], shared)
            if isinstance(code, str) and not code.startswith("s3://"):
                code = {"Bucket": _BUCKET, "Key": code}
            properties[_CODE[kind]] = code
        if events := properties.get("Events"):
            properties["Events"] = {k: e for k, e in events.items() if e["Type"] in _EVENTS}
