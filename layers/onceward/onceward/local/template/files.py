"""Where a project keeps its template, and where `cdk synth` leaves a function's code."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onceward.local.names import StackError

CDK_FOLDER = "cdk.out"


def find_template(given: Path | None) -> Path:
    """The file that was named, or else the template in this folder or in its cdk.out."""
    if given is not None and not given.is_dir():
        return given
    folder = given or Path()
    for name in ("template.yaml", "template.yml", "template.json"):
        if (folder / name).is_file():
            return folder / name
    stacks = [
        path
        for place in (folder, folder / CDK_FOLDER)
        for path in sorted(place.glob("*.template.json"))
        if not path.name.endswith(".nested.template.json")
    ]
    if len(stacks) > 1:
        raise StackError(f"name one of these templates: {', '.join(map(str, stacks))}")
    if not stacks:
        raise StackError(
            f"no template.yaml in {folder.resolve()}, and no {CDK_FOLDER}; name the template's file"
        )
    return stacks[0]


def project_folder(template: Path) -> Path:
    return template.parent.parent if template.parent.name == CDK_FOLDER else template.parent


def use_cdk_assets(resources: dict[str, Any], folder: Path) -> None:
    """CDK's templates name code by its future place in S3. Name the copy in `folder` instead."""
    for resource in resources.values():
        match resource:
            case {"Type": "AWS::Lambda::Function", "Properties": dict(properties)}:
                key = "Code"
            case {"Type": "AWS::Lambda::LayerVersion", "Properties": dict(properties)}:
                key = "Content"
            case _:
                continue
        match resource.get("Metadata"), properties.get(key):
            case {"aws:asset:path": str(path)}, {"S3Key": _}:
                properties[key] = path
            # Only the `cdk` command adds that metadata. An app that is run directly does not.
            case _, {"S3Key": str(name)} if (folder / f"asset.{Path(name).stem}").is_dir():
                properties[key] = f"asset.{Path(name).stem}"
