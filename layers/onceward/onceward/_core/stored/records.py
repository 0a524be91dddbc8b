"""How the core reaches its small records, in whichever store they are kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from onceward.errors import OncewardError

# It has its `id`. Its values are text, booleans, numbers, None, and dicts of those. A number is
# read back as a Decimal.
Record = dict[str, Any]
# Whoever takes over or changes a record changes one of these.
VERSION = ("status", "expiration", "in_progress_expiration", "revision")


def version_of(record: Record | None) -> tuple[Any, ...] | None:
    return None if record is None else tuple(map(record.get, VERSION))


class Swap(NamedTuple):
    """A write that is made only if the record still has the version that it had when read."""

    id: str
    before: Record | None  # None if there was none
    after: Record | None  # None deletes it
    # It comes from the message's own run, which has the store's permit. A store that keeps other
    # writers out while a run's transaction is open must let this one in.
    by_its_run: bool = False


class Found(NamedTuple):
    records: dict[str, Record | None]  # None for one that is known to be absent
    error: OncewardError | None  # why the others could not be read


class Records(Protocol):
    """Any thread may use it. Each method ends by the deadline of `jobs`, and none raises."""

    def get(self, ids: Iterable[str]) -> Found:
        """Read the latest state of these records."""

    def swap(self, chains: Sequence[Sequence[Swap]]) -> Sequence[bool | OncewardError]:
        """Make each chain's swaps in order, and stop a chain at one that cannot be made.

        For each chain: True if all of it is durable, the error that leaves it unknown, or False if
        the caller should read again and retry, as when another writer was first.
        """

    def put(self, records: Mapping[str, Record | None]) -> Callable[[], dict[str, str]]:
        """Start to write these whatever is stored now, and to delete those that are None.

        The function waits for that, and gives an error code for each id that may not be written.
        """
