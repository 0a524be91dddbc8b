"""A SAM or CloudFormation template, such as `cdk synth` writes, as a blueprint.

moto's CloudFormation ignores the SAM transform, drops TTL and subscriptions, and takes seconds
to import. So SAM's own translator expands the template, and moto is given the finished resources.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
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
from onceward.local.template import consumers, files, preparation
from onceward.local.template.blueprint import FUNCTION, LAYER, Blueprint, text
from onceward.local.template.references import LocalEvaluator

MAX_BYTES = 1024 * 1024  # CloudFormation's own limit


def read(
    path: Path, name: str, parameters: Mapping[str, object], *, to_run: bool = True
) -> Blueprint:
    """With `to_run`, it holds what a local stack needs. Without, it is the template as written."""
    path = files.find_template(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise StackError("it is larger than the 1 MB that CloudFormation takes")
        given = tuple((key, text(value)) for key, value in parameters.items())
        blueprint = _blueprint(path.read_bytes(), path.resolve().parent, name, given)
        _ = blueprint.functions  # reading them reports one that is malformed
        return consumers.runnable(blueprint) if to_run else blueprint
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
    evaluator = LocalEvaluator(template, name, parameters)
    notes: list[str] = []
    template["Resources"] = preparation.expand_loops(template["Resources"], evaluator, notes)
    files.use_cdk_assets(template["Resources"], folder)
    implicit = preparation.prepare(template)
    # SAM's translator reads the outputs too, and no consumer depends on one.
    outputs = template.get("Outputs") or {}
    template["Outputs"] = {k: v for k, v in outputs.items() if isinstance(v, dict)}
    logging.getLogger("samtranslator").setLevel(logging.ERROR)
    with isolated():
        translated = Translator({}, Parser()).translate(template, dict(parameters))
    blueprint = LocalEvaluator(translated, name, parameters, implicit).blueprint()
    for resource in blueprint.of_type(FUNCTION, LAYER):
        key = "Code" if resource.type == FUNCTION else "Content"
        code = resource.properties.get(key)
        if isinstance(code, dict) and code.get("S3Bucket") == preparation.BUCKET:
            code = code["S3Key"]
        if isinstance(code, str):
            resource.properties[key] = str((folder / code).resolve())
    return replace(blueprint, notes=tuple(notes))


def _parameters(declared: dict[str, Any], given: dict[str, str]) -> dict[str, Any]:
    if unknown := given.keys() - declared.keys():
        raise StackError(
            f"it has no parameter {min(unknown)}; there are: {', '.join(declared) or 'none'}"
        )
    values: dict[str, Any] = {}
    for name, rules in declared.items():
        if not isinstance(rules, dict) or not isinstance(rules.get("Type"), str):
            raise StackError(f"parameter {name} needs a Type")
        if name not in given and "Default" not in rules:
            continue  # this is an error only where a consumer needs it
        value = given.get(name, text(rules.get("Default")))
        is_list = "List" in rules["Type"]
        allowed = [text(each) for each in rules.get("AllowedValues", ())]
        if allowed and not is_list and value not in allowed:
            raise StackError(f"parameter {name} must be one of: {', '.join(allowed)}")
        values[name] = [part.strip() for part in value.split(",")] if is_list else value
    return values
