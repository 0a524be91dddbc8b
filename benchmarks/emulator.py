"""MiniStack's DynamoDB and SQS on a pipe. It runs as a script in MiniStack's own environment.

The gateway owns the socket, so MiniStack's web server and router are left out: they would spend
the time that has to hide inside the modelled latency.
"""

import asyncio
import functools
import gc
import logging
import sys
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from ministack.services import dynamodb, dynamodb_streams, sqs

SERVICES = {
    "AmazonSQS": sqs,
    "DynamoDB_20120810": dynamodb,
    "DynamoDBStreams_20120810": dynamodb_streams,
}


def copy_json(value: Any) -> Any:
    if type(value) is dict:
        return {name: copy_json(inner) for name, inner in value.items()}
    if type(value) is list:
        return [copy_json(inner) for inner in value]
    return value


def tune() -> None:
    """Stop MiniStack from repeating pure work. It still checks and applies every request."""
    for name in ("_tokenize", "_condition_syntax_error"):
        setattr(dynamodb, name, functools.lru_cache(4096)(getattr(dynamodb, name)))
    dynamodb.copy = SimpleNamespace(deepcopy=copy_json)
    # Request tokens are forgotten, so that the receipt alone must stop a repeat.
    dynamodb._txn_token_store = lambda token, entry: None
    # A full collection over large tables would stall every request for tens of milliseconds.
    gc.disable()


async def serve(pipe: Connection) -> None:
    while True:
        try:
            target, body = pipe.recv()
        except EOFError:
            return
        service = SERVICES[target.partition(".")[0]]
        status, _, reply = await service.handle_request(
            "POST", "/", {"x-amz-target": target}, body, {}
        )
        pipe.send((status, reply))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    tune()
    asyncio.run(serve(Connection(int(sys.argv[1]))))
