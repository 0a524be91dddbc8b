"""A connection for each thread, and serializable transactions that are tried until they commit."""

import os
import random
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import psycopg
from psycopg.errors import DeadlockDetected, SerializationFailure

_mine = threading.local()


def retrying(transaction: Callable[[], None]) -> None:
    """Retry conflicts with full jitter."""
    for attempt in count():
        try:
            transaction()
            break
        except Exception as error:
            cause = getattr(error, "orig", error)  # SQLAlchemy wraps the driver's errors
            if not isinstance(cause, SerializationFailure | DeadlockDetected):
                raise
        time.sleep(random.uniform(0, min(0.002 * 2 ** min(attempt, 10), 0.25)))


def commit(work: Callable[[psycopg.Connection[Any]], None]) -> None:
    """psycopg prepares each statement on the server once it has seen it five times."""
    if not hasattr(_mine, "connection"):
        _mine.connection = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
        _mine.connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE

    def once() -> None:
        with _mine.connection.transaction():
            work(_mine.connection)

    retrying(once)
