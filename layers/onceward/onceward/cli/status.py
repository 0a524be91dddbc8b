"""`onceward status`."""

from __future__ import annotations

from onceward.cli.common.options import Json
from onceward.cli.common.output import print_json, print_table
from onceward.cli.deployed.options import Endpoint, Profile, Region, Stack, connect


def status(
    stack: Stack,
    profile: Profile = None,
    region: Region = None,
    endpoint_url: Endpoint = None,
    as_json: Json = False,
) -> None:
    """Show each consumer's waiting, in-flight and dead messages."""
    deployment = connect(stack, profile, region, endpoint_url)
    rows = []
    for source in deployment.sources():
        queue = source.queue
        dead = deployment.queue(queue.dead_letter_arn) if queue.dead_letter_arn else None
        rows.append(
            {
                "consumer": source.name,
                "waiting": queue.waiting,
                "in_flight": queue.in_flight,
                "delayed": queue.delayed,
                "dead_letters": dead.waiting + dead.in_flight if dead else None,
                "mapping": source.state,
                "queue": queue.name,
            }
        )
    if as_json:
        print_json(rows)
    else:
        headers = [name.replace("_", " ") for name in rows[0]]
        print_table(headers, [list(row.values()) for row in rows])
