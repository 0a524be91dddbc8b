"""A failure stands only if the message has no receipt, and what its run relied on is still true."""

from __future__ import annotations

from onceward._core.outcomes.settling import Settler
from onceward._core.stored import call_records, receipts
from onceward._core.tasks import RUNNING, WAITING, Task
from onceward._stores.dynamodb.algebra.items import Item
from onceward._stores.dynamodb.api.cache import ItemCache
from onceward._stores.dynamodb.batching.window import Window
from onceward.errors import HandlerTimeout, Retry, StoreError

MAX_DOUBTS = 5


def confirm(window: Window, cache: ItemCache, settler: Settler) -> bool:
    """Settle each failure that stands, and send the others back to run. True if there were any."""
    due = {task: _to_read(task) for task in window.failing() if not settler.is_held(task)}
    doubtful = [task for task in due if task.failure.in_doubt and not task.tries.repeated]
    repeat = _holding_on(window, doubtful) if doubtful else {}
    due = {task: items for task, items in due.items() if repeat.get(task, True)}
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
        stored, calls = known.get(task.subject.receipt), task.subject.calls
        earlier = call_records.time_in(stored, calls.fingerprint)
        if receipts.is_live(stored):
            task.move(WAITING)  # the next walk judges the receipt
        elif earlier not in (None, calls.time) and calls.learn(stored):
            task.move(WAITING)  # it was redriven, and has run with the date of that as `tx.time`
        elif not holds and task.tries.doubts < MAX_DOUBTS:
            task.tries.doubts += 1
            task.move(WAITING)
        elif _is_refused_for_good(task) and call_records.calls_in(stored):
            task.tries.refusal, task.tries.error = task.failure, task.failure.error
            task.move(WAITING)  # its next run only undoes its calls
        elif task in repeat:
            task.tries.repeated, task.tries.error = True, task.failure.error
            task.move(WAITING)
        else:
            settler.fail(task, confirmed=holds and unread.keys().isdisjoint(items))
    return bool(due)


def _is_refused_for_good(task: Task) -> bool:
    """`process` has no redrive, so nothing will bring this message back to complete its calls.

    The errors that are left out tell its caller to send the same message again.
    """
    passing = isinstance(task.failure.error, Retry | StoreError | HandlerTimeout)
    return bool(task.message.given) and not (passing or task.tries.unanswered)


def _holding_on(window: Window, doubtful: list[Task]) -> dict[Task, bool]:
    """Those of these tasks that keep their reservation, each with whether to run it again now.

    A batch-mate must not take a unit for which the card may have been charged. So a task runs once
    more if another wants what it has reserved, and holds on while another may yet turn out to.
    """
    reservations, heads = window.reservations, window.heads()
    contested = {task.tries.contested for task in heads if task.state is WAITING}
    # Of the tasks that have one key, only the first can start.
    firsts = {task.subject.receipt: task for task in reversed(window.tasks) if task.subject}
    free = (task for task in heads.intersection(firsts.values()) if not task.tries.contested)
    more = any(task.state is WAITING for task in free) or any(t.state is RUNNING for t in heads)
    found = {}
    for task in doubtful:
        reserved = reservations.plans[task].changes if task in reservations.plans else {}
        if (wanted := reservations.is_awaited(task) or not contested.isdisjoint(reserved)) or more:
            found[task] = wanted
    return found


def _to_read(task: Task) -> list[Item]:
    failure = task.failure
    if task.subject is None or failure.certain:
        return []
    return [task.subject.receipt, *(failure.relied_on.changes if failure.relied_on else ())]
