"""The options of the commands for a deployed stack. They are named as in the AWS CLI."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from onceward.cli.deployed.deployment import Deployment

Stack = Annotated[
    str | None,
    Option(
        "--stack",
        "--stack-name",
        envvar="ONCEWARD_STACK",
        metavar="NAME",
        help="The CloudFormation stack. Without it, CONSUMER is a function's whole name.",
    ),
]
Profile = Annotated[str | None, Option("--profile", metavar="NAME", help="An AWS profile.")]
# The AWS CLI reads AWS_REGION, and boto3 does not.
Region = Annotated[
    str | None, Option("--region", envvar="AWS_REGION", metavar="NAME", help="The stack's Region.")
]
Endpoint = Annotated[
    str | None, Option("--endpoint-url", metavar="URL", help="Overrides AWS_ENDPOINT_URL.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Say what would happen, and change nothing.")]
CONSUMER = Argument(metavar="CONSUMER", help="A consumer, or its function or queue.")
Consumer = Annotated[str | None, CONSUMER]


def connect(
    stack: str | None,
    function: str | None,
    profile: str | None,
    region: str | None,
    url: str | None,
) -> Deployment:
    from onceward.cli.deployed.deployment import Deployment  # boto3 would slow --help

    return Deployment(stack, function, profile, region, url)
