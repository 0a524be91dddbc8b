"""A failure stands only if the message has no receipt, and what its run relied on is still true."""

from __future__ import annotations

from onceward._data.items import Item
from onceward._dynamodb import receipts
from onceward._dynamodb.cache import ItemCache
from onceward._engine.outcomes.settling import Settler
from onceward._engine.states import WAITING, Task
from onceward._engine.window import Window

MAX_DOUBTS = 5


def confirm(window: Window, cache: ItemCache, settler: Settler) -> bool:
    """Settle each failure that stands, and send the others back to run. True if there were any."""
    due = {task: _to_read(task) for task in window.failing() if not settler.is_held(task)}
    # A run that saw another message's staged write is judged once that write has had its answer.
    pending = window.pending_writes() if due else set()
    due = {task: items for task, items in due.items() if pending.isdisjoint(items)}
    unread = cache.refresh(item for items in due.values() for item in items)
    for task, items in due.items():
        if task.subject is None or task.failure.certain:
            settler.fail(task, confirmed=True)
            continue
        relied, known = task.failure.relied_on, cache.known
        holds = relied is None or all(
            relied.holds(item, known[item]) for item in relied.changes if item in known
        )
        if receipts.is_live(known.get(task.subject.receipt)):
            task.move(WAITING)  # the next walk judges the receipt
        elif not holds and task.tries.doubts < MAX_DOUBTS:
            task.tries.doubts += 1
            task.move(WAITING)
        else:
            settler.fail(task, confirmed=holds and unread.keys().isdisjoint(items))
    return bool(due)


def _to_read(task: Task) -> list[Item]:
    failure = task.failure
    if task.subject is None or failure.certain:
        return []
    return [task.subject.receipt, *(failure.relied_on.changes if failure.relied_on else ())]
