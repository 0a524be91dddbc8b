"""One invocation's work on DynamoDB, in the steps that the core's loop asks for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import cast

from onceward._core.deliveries import Delivery
from onceward._core.running.asks import Ask
from onceward._core.running.timer import Watch
from onceward._core.store import Batch
from onceward._core.tasks import DONE, RUNNING, Task
from onceward._stores.dynamodb.algebra.items import Table
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward._stores.dynamodb.api.commit import Trouble
from onceward._stores.dynamodb.batching import confirming
from onceward._stores.dynamodb.batching.asks import Read
from onceward._stores.dynamodb.batching.attempt import PlanningAttempt
from onceward._stores.dynamodb.batching.committer import Committer
from onceward._stores.dynamodb.batching.read_ahead import ReadAhead, Recent
from onceward._stores.dynamodb.batching.serving import Server
from onceward._stores.dynamodb.batching.window import Window
from onceward._stores.dynamodb.batching.work import Work
from onceward._stores.dynamodb.staging.declarations import Declarations

MAX_GATHERS = 3


class PlanningSession:
    def __init__(self, table: Table, recent: Recent, batch: Batch) -> None:
        self._table, self._recent = table, recent
        self._batch, self._workers = batch, batch.workers
        self._cache = cache = ItemCache()
        self._reads = reads = ReadAhead(recent, cache)
        tables = Declarations(table, batch.consumer, batch.function)
        self._window = window = Window(batch, cache, reads, tables)
        self._committer = Committer(batch, cache, window)
        self._server = Server(batch, cache, window)
        self._may_gather = False

    def task(self, message: Delivery) -> Work:
        return Work(message)

    def admit(self, tasks: Iterable[Task]) -> None:
        self._window.tidy()
        redelivered = []
        for task in cast(Iterable[Work], tasks):
            if task.subject is not None:
                task.receipt = self._table[task.subject.identity.id]
                task.subject.calls.claims_on_list = True
                if task.message.replayed:
                    redelivered.append(task.receipt)
                else:
                    task.subject.calls.presumed_new = not self._recent.duplicates
                    self._reads.expect(task)
        self._reads.flush()
        if redelivered:  # such a task often has a receipt, and then its handler should not run
            self._cache.load(redelivered)
            self._window.update()

    def runnable(self) -> Iterator[Task]:
        cache, window, reads = self._cache, self._window, self._reads
        while True:
            version = cache.version
            # Stopping a run to share its read pays only if another task can run meanwhile.
            self._may_gather = len(window.heads()) > 1
            for task in window.walk():
                if self._is_its_turn(task):
                    assert task.subject is not None
                    if task.receipt in cache.known:
                        task.subject.calls.learn(cache.known[task.receipt])
                    yield task
            reads.after_runs([] if self._workers.busy() else window.ready())
            if version == cache.version:
                return

    def _is_its_turn(self, task: Work) -> bool:
        workers, window, reservations = self._workers, self._window, self._window.reservations
        # A handler on this thread would hold up a commit that is due. And one that has missed a
        # write with a read of its own would miss the next write too.
        if workers.inline and (self._committer.is_due() or (task.missed_a_write and window.line)):
            return False
        # Earlier tasks are waiting for a shared read. What they then stage could force this run
        # to be repeated, so a slow handler waits for them.
        if self._reads.gathered and not self._recent.is_quick(task):
            return False
        if reservations.is_blocked(task) or (task.crowded and self._is_another_reading()):
            return False
        if task in reservations.plans:  # it has made a call, and waits only for those in its way
            return True
        if (item := task.contested) is None:
            return True
        # Tasks that lost an item to one another take turns, or all but one would lose again.
        rivals = (cast(Work, other).contested == item for other in workers.running)
        return not any(rivals) and not reservations.holders(item, but=task)

    def _is_another_reading(self) -> bool:
        """A read from a thread without context counts for every handler that is running.

        If those started again together, each would once more seem to have read what the others
        write. So each starts when the one before it has come to its call, and the calls overlap.
        """
        running = cast(Iterable[Work], self._workers.running)
        return any(other.crowded and not other.is_calling for other in running)

    def begin(self, watch: Watch) -> PlanningAttempt:
        task = cast(Work, watch.task)
        gather = self._may_gather and self._workers.inline and self._recent.is_quick(task)
        gather = gather and not task.message.is_suspect and task.gathers < MAX_GATHERS
        return PlanningAttempt(
            self._batch, self._window, self._reads, self._answer_here, watch, gather
        )

    def advance(self, *, started: bool) -> bool:
        committer, workers, window = self._committer, self._workers, self._window
        # Handlers that have just started may be done in a moment, and could share the commit.
        progress = (not started or committer.is_due()) and committer.send()
        progress |= self._server.serve(workers.asks)
        progress |= confirming.confirm(self._batch, self._cache, window)
        progress |= workers.wait(
            idle=not (progress or started),
            wake_at=committer.retry_at if window.line else 0,
            in_background=committer.sending,
        )
        committer.give_up_if_late()
        return progress or bool(window.line)

    def _answer_here(self, ask: Ask) -> None:
        """The handler runs on the core's own thread, so its question is seen to inside its call.

        That can take commits, but no other handler starts and no message is opened meanwhile.
        """
        while ask.open:
            if isinstance(ask, Read) and ask.item not in self._cache.in_flight:
                self._server.serve(self._workers.asks)
            else:
                self._window.update()
                self.advance(started=False)

    def is_held_up(self, task: Task) -> bool:
        return task.state not in (RUNNING, DONE) and task not in self._window.line

    def close(self, *, finished: bool) -> dict[str, int]:
        self._committer.await_requests()
        self._reads.await_requests()
        self._recent.fade()
        troubles = self._committer.troubles
        return {"Conflicts": troubles[Trouble.CONFLICT], "Throttles": troubles[Trouble.THROTTLE]}
