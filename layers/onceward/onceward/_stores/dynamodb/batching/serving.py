"""Answers what running handlers ask for: reads, and permission to make a call."""

from __future__ import annotations

from collections.abc import Sequence

from onceward._core import order
from onceward._core.boundary.endings import Again, Failed
from onceward._core.running.asks import Ask
from onceward._core.store import Batch
from onceward._core.stored import receipts
from onceward._core.tasks import DONE
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.algebra.queries import Query, Rows
from onceward._stores.dynamodb.api.cache import Errors, ItemCache
from onceward._stores.dynamodb.batching.asks import Permit, Read, ReadRows, Turn
from onceward._stores.dynamodb.batching.window import Window
from onceward._stores.dynamodb.batching.work import Work


class Server:
    def __init__(self, batch: Batch, cache: ItemCache, window: Window) -> None:
        self._groups, self._pace = batch.groups, batch.pace
        self._cache, self._window = cache, window

    def serve(self, asks: list[Ask]) -> bool:
        """Answer those that can be answered now, with one shared read. True if there were any."""
        count, cache, forecast = len(asks), self._cache, self._window.forecast
        _drop_closed(asks)
        if not asks:
            return count > 0
        reads = [ask for ask in asks if isinstance(ask, Read) and ask.item not in cache.in_flight]
        permits = [ask for ask in asks if isinstance(ask, Permit)]
        heads = self._window.heads() if permits else set()
        permits = [ask for ask in permits if self._is_due(ask, heads)]
        cache.forget(item for ask in permits for item in self._to_read(ask))
        wanted: list[Item | Query] = [
            i for ask in permits for i in (*ask.plan.changes, *ask.records)
        ]
        for read in reads:
            if isinstance(read, ReadRows):
                if isinstance(needed := forecast.rows(read.query), Query):
                    wanted.append(needed)
            elif read.item not in cache.known:
                wanted.append(read.item)
        if len(wanted) == 1 and isinstance(wanted[0], Item):
            errors = cache.read(wanted[0])
        else:
            errors = cache.load(wanted)
        for read in reads:
            if error := errors.get(read.item):
                read.answer(Failed(error))
            elif not isinstance(read, ReadRows):
                read.answer(forecast.peek(read.item))
            else:
                rows = forecast.rows(read.query)
                read.answer(rows if isinstance(rows, Rows) else Again())
        granted: list[Item] = []
        for permit in permits:
            self._judge(permit, errors, granted)
        cache.forget(granted)  # the runs are about to write these records
        for ask in asks:
            if ask.open and not isinstance(ask, Read) and self._pace.over:
                ask.answer(Again())
            elif isinstance(ask, Turn) and not (
                self._window.line if ask.reads is None else forecast.hides_from(ask.reads)
            ):
                ask.answer(None)
        _drop_closed(asks)
        return len(asks) < count

    def _is_due(self, ask: Permit, heads: set[Work]) -> bool:
        """Whether to judge this permit now. If waiting could not help, the run is ended."""
        window, ahead = self._window, order.ahead_of(ask.task, heads)
        ask.behind = {
            other: item
            for other, item in ask.behind.items()
            if other.state is not DONE
            and (other in window.line or other in window.reservations.plans)
        }
        if self._steps_aside(ask, ahead):
            return False
        if ahead or ask.behind or self._pace.over:
            return False
        readable = self._cache.in_flight.isdisjoint(self._to_read(ask))
        return readable and (self._pace.take_permit() if ask.paced else self._pace.may_run())

    def _steps_aside(self, ask: Permit, ahead: Sequence[Work]) -> bool:
        """A handler waits only for plans that are in line to commit.

        Another handler may need a lock that this one holds, or its thread. So if one of those is in
        the way, this run ends, and starts again when the way is clear.
        """
        task, line = ask.task, self._window.line
        in_line = all(other in line for other in (*ahead, *ask.behind))
        if in_line and not self._groups.is_held(task.message):
            return False
        items = (item for other, item in ask.behind.items() if other not in line)
        task.contested = next(items, None)
        ask.answer(Again())
        return True

    def _to_read(self, ask: Permit) -> list[Item]:
        """What to read again before a call.

        An item that is being committed cannot be read until that is over. If the plan needs no
        more than that it exists, we go by what we knew, so that the call need not wait.
        """
        cache, items = self._cache, list(ask.records)
        for item, (guard, _) in ask.plan.changes.items():
            plain = not (guard.can_decline or guard.equal or guard.kinds or item in ask.plan.read)
            if not (plain and item in cache.in_flight and cache.known.get(item)):
                items.append(item)
        return items

    def _judge(self, ask: Permit, errors: Errors, granted: list[Item]) -> None:
        task, plan, window, known = ask.task, ask.plan, self._window, self._cache.known
        assert task.receipt is not None
        if error := next(filter(None, map(errors.get, (*plan.changes, *ask.records))), None):
            return ask.answer(Failed(error))
        if receipts.is_live(known.get(task.receipt)):
            return ask.answer(Again())  # a duplicate makes no call
        if plan.outside and window.read_too_early(task, plan):
            return ask.answer(Again())
        staged = window.forecast.staged
        ask.behind = window.reservations.in_the_way(task, plan, staged, calling=True)
        if ask.behind:
            self._steps_aside(ask, ())
            return None
        for item in plan.changes:
            if not plan.holds(item, known[item]):
                task.contested = item
                return ask.answer(Again())
        window.reservations.reserve(task, plan)
        granted += [task.receipt, *ask.records]
        return ask.answer({item.key["id"]: known[item] for item in ask.records})


def _drop_closed(asks: list[Ask]) -> None:
    """One thread can end a run while its others wait here, and the run waits for those."""
    for ask in asks:
        if ask.watch.gate.ending:
            ask.reply.put((None,))
    asks[:] = [ask for ask in asks if ask.open]
