"""One invocation, from its records to their results."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from onceward._aws import responses, telemetry
from onceward._concurrency import jobs
from onceward._core.deadlines import Deadlines
from onceward._core.deliveries import Delivery
from onceward._core.loop import Loop
from onceward._core.outcomes.history import History
from onceward._core.outcomes.report import Report
from onceward._core.outcomes.settling import Settler
from onceward._core.rounds import DEADLY, SLOW, rounds
from onceward._core.settings import Settings
from onceward._core.stored import receipts
from onceward._sources.sqs.queue import Policies
from onceward.outcomes import Result


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """A batch keeps thousands of small objects alive until its commit, and then frees them all.

    By default Python would look through them for garbage many times on the way, and find none.
    The zeros let each of the fewer collections reach older objects too. Without them, what
    earlier batches left behind would wait many times longer to be freed.
    """
    usual = gc.get_threshold()
    fewer = (usual[0] and max(usual[0], 20_000), 0, 0)
    with ExitStack() as afterwards:
        if usual != fewer:  # otherwise an overlapping invocation has set them, and will reset them
            gc.set_threshold(*fewer)
            afterwards.callback(gc.set_threshold, *usual)
        yield


@_fewer_collections()
def process(
    settings: Settings,
    records: list[dict[str, Any]],
    context: Any,
    refusal: Exception | None = None,
) -> list[Result]:
    """One result for each record, in the same order. With a `refusal`, all fail without running."""
    remaining = context.get_remaining_time_in_millis() / 1000
    deadlines = Deadlines.of(time.monotonic(), remaining, len(records))
    now = time.time()
    messages = [Delivery.of(record, now) for record in records]
    history, policies = History(settings), Policies()
    settler = Settler(settings, messages, history, policies)
    loop = Loop(settings, context, deadlines, history, settler)
    report = Report(settings, history, policies, deadlines, loop.pace)

    unreported: list[Delivery] = []
    with (
        telemetry.invocation(context),
        jobs.deadline(deadlines.commit_by),
        receipts.always_enabled(),
        loop.running(),
    ):
        history.read(messages)
        planned = rounds(messages, policies.is_last)
        for index, (current, members) in enumerate(planned):
            last = index == len(planned) - 1
            risky = index and (
                current.kind == DEADLY or current.spare != planned[index - 1][0].spare
            )
            if risky and time.monotonic() < deadlines.run_by:
                # If the process dies, Lambda gets no response. So finish with these first.
                with jobs.deadline(time.monotonic() + jobs.time_left() / 3):
                    settler.prepare_dead_letters()
                    report.tell_sqs(unreported, delete=True)
                unreported = []
            # These timed out on an earlier receive, so let them use the rest of the invocation.
            # Do not if they are on their last receive: one of them could take all the others' time.
            patient = last and current.kind == SLOW and current.spare
            if refusal is None:
                loop.process(members, last=last, patient=patient)
            else:
                settler.abandon_unopened(members, refusal)
            unreported += members
    results = [message.result for message in messages]
    # If the consumer is going to raise, Lambda will delete nothing, so we delete what is finished.
    raises = not (responses.may_be_partial() or all(each.outcome.acknowledged for each in results))
    with telemetry.invocation(context), jobs.deadline(deadlines.report_by):
        report.summarise(messages, loop.troubles, settler.publishing)
        settler.prepare_dead_letters()
        report.tell_sqs(unreported, delete=raises)
    settings.recent.fade()
    for message in messages:
        message.tasks.clear()  # they refer back to their message, and so would not be freed
    return results
