"""One invocation: the order in which its messages run, and its deadline."""

from __future__ import annotations

import time
from itertools import groupby
from typing import Any, NamedTuple

from onceward._aws import sdk
from onceward._aws.source_queue import Policies
from onceward._engine.aftermath import Aftermath
from onceward._engine.history import History
from onceward._engine.runner import Runner
from onceward._engine.settings import Settings
from onceward._engine.settling import Settler
from onceward._engine.timing import Budget
from onceward._engine.waves import Waves
from onceward._engine.work import Delivery, Unit
from onceward.outcomes import Outcome, Result

ORDINARY, SLOW, DEADLY = range(3)


class Round(NamedTuple):
    """Messages that run together. Rounds run in the order in which these sort."""

    spare: bool  # they have another receive, so those on their last one go before them
    kind: int  # ordinary ones, then those that overran, then suspected killers
    deaths: int = 0
    suspect: int = 0  # each suspect has a round of its own


def process(
    settings: Settings,
    records: list[dict[str, Any]],
    context: Any,
    refusal: Exception | None = None,
) -> list[Result]:
    """One result for each record, in the same order. A `refusal` fails them all, unrun."""
    remaining = context.get_remaining_time_in_millis() / 1000
    budget = Budget.of(time.monotonic(), remaining, len(records))
    deliveries = [Delivery.of(record) for record in records]
    history, policies = History(settings), Policies()
    runner = Runner(settings, context, budget, history, policies)
    settler = Settler(settings, deliveries, history, policies)
    waves = Waves(settings, budget, runner, settler, history)
    aftermath = Aftermath(settings, history, policies)

    unreported: list[Delivery] = []
    with sdk.deadline(budget.commit_by), runner.alarm.installed():
        history.read(deliveries)
        rounds = [] if refusal else _rounds(deliveries, policies)
        for delivery in deliveries if refusal else ():
            delivery.units = [Unit(delivery)]
            settler.settle(delivery.units[0], Outcome.FAILED, refusal)
            unreported.append(delivery)
        for index, (current, members) in enumerate(rounds):
            last = index == len(rounds) - 1
            risky = index and (
                current.kind == DEADLY or current.spare != rounds[index - 1][0].spare
            )
            if risky and time.monotonic() < budget.run_by:
                # If the process dies, nothing gets reported: finish with these first.
                with sdk.deadline(time.monotonic() + sdk.time_left() / 3):
                    aftermath.report(unreported, delete=True)
                unreported = []
            # What overran before gets all the time, unless that could cost a mate its last receive.
            patient = last and current.kind == SLOW and current.spare
            waves.process(members, last=last, patient=patient)
            unreported += members
    with sdk.deadline(budget.report_by):
        aftermath.summarise(deliveries, waves.troubles, time.monotonic() - budget.start)
        aftermath.report(unreported, delete=False)
    settings.duplicates.fade()
    settings.declines.fade()
    return [delivery.result for delivery in deliveries]


def _rounds(deliveries: list[Delivery], policies: Policies) -> list[tuple[Round, list[Delivery]]]:
    """Within a round the most received go first. None passes one of its own FIFO group."""
    places: dict[Delivery, tuple[Round, int]] = {}
    ahead: dict[str, tuple[Round, int]] = {}
    for index, delivery in enumerate(deliveries):
        count = delivery.receive_count
        spare = count == 1 or not policies.is_last(delivery.queue, count)
        if delivery.deaths and not delivery.verdict:
            place = Round(spare, DEADLY, delivery.deaths, index), 0
        elif delivery.overruns:
            place = Round(spare, SLOW), delivery.overruns
        else:
            place = Round(spare, ORDINARY), -count
        if delivery.lane is not None:
            place = ahead[delivery.lane] = max(place, ahead.get(delivery.lane, place))
        places[delivery] = place
    ordered = sorted(deliveries, key=places.__getitem__)
    return [(key, list(members)) for key, members in groupby(ordered, lambda d: places[d][0])]
