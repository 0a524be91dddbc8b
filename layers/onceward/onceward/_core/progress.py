"""How far a message of many records has got, in this receive and in earlier ones."""

from __future__ import annotations

import base64
import zlib
from collections import Counter
from typing import TYPE_CHECKING

from onceward._core.decoding.records import Records
from onceward._core.stored.failure_records import FailureRecord
from onceward.outcomes import Outcome

if TYPE_CHECKING:
    from onceward._core.tasks import Task

KEPT = 20  # finished tasks of each outcome, which stand for the rest in the failure record


class Progress:
    def __init__(self, records: Records, past: FailureRecord | None) -> None:
        self._records: Records | None = records
        self.count, self.size, self._digest = len(records), records.size, records.digest()
        self._done = bytearray(self.count)  # 1 for each record that is known to have its receipt
        # A later receive skips those, with no parsing and no read, if its records are the same.
        digest, _, packed = (past.progress if past else "").partition(" ")
        if digest == self._digest:
            self._done[:] = zlib.decompress(base64.b64decode(packed))
            if 0 not in self._done:  # a message needs one task, to have an outcome
                self._done[-1] = 0
        self.left = self._done.count(0)  # records that have yet to become tasks
        self.advanced = False  # a record got its outcome in this receive, and it was a good one
        self._next = 0
        self.places: dict[Task, int] = {}
        # A dead letter's calls are found by these receipt ids. This receive may not get as far as
        # an earlier one did, so an id is dropped only once it has its receipt.
        self.called = dict(past.receipts) if past else {}

    def next(self) -> tuple[Records, int]:
        """Where to find the next record that is not known to be done."""
        assert self._records is not None
        index = self._done.index(0, self._next)
        records, self._next, self.left = self._records, index + 1, self.left - 1
        if not self.left:
            self.close()
        return records, index

    def close(self) -> None:
        """No more tasks will be made, so the records need not stay in memory."""
        self._records, self.left = None, 0

    def fold(self, tasks: list[Task]) -> list[Task]:
        """Note the tasks that are done, and return those that are worth keeping."""
        seen: Counter[Outcome] = Counter()
        kept = []
        for task in tasks:
            if result := task.result:
                seen[result.outcome] += 1
                if result.outcome.acknowledged:
                    self._done[self.places[task]] = self.advanced = True
                    self.called.pop(result.key or "", None)
                elif task.calls and task.identity:
                    self.called.update([task.identity])
            if result and seen[result.outcome] > KEPT:
                self.places.pop(task, None)
            else:
                kept.append(task)
        return kept

    @property
    def done(self) -> int:
        return self._done.count(1)

    def stored(self) -> str:
        """At most 22 KB, for 100,000 records of which a random half have failed."""
        return f"{self._digest} {base64.b64encode(zlib.compress(self._done)).decode()}"
