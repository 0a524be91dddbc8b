"""A local stack that fails the test when a message is unexpectedly dead-lettered or parked."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection
from contextlib import nullcontext
from types import ModuleType
from typing import Any, Self

from onceward._stores.dynamodb.algebra.items import Table
from onceward.consumer import Consumer
from onceward.destinations import Destination
from onceward.local.invocation import Invocation
from onceward.local.names import StackError
from onceward.local.runtime.explanations import from_own_code
from onceward.local.runtime.sandbox import Sandbox
from onceward.local.services import scheduler
from onceward.local.stack import LocalStack
from onceward.local.template.blueprint import QUEUE, Handler
from onceward.testing import orders
from onceward.testing.loader import sandboxes
from onceward.testing.strays import finding_strays
from onceward.testing.sweep import Report, Sweep, Trial
from onceward.testing.unguarded import warning_of_unguarded_reads

SHOWN = 5  # dead letters or parked messages, in one failure's text


class KitStack(LocalStack):
    trial: Trial | None = None  # what the exactly-once check is doing to this run
    # A module from `load` may import or read its environment while it runs, not only at first.
    _sandbox: Sandbox | None = None
    _checking = False

    @classmethod
    def of(
        cls, subject: Handler | ModuleType | os.PathLike[str] | str, *parts: Any, **settings: Any
    ) -> Self:
        """From a template's path, a module that holds one consumer, or a handler and its parts."""
        if isinstance(subject, str | os.PathLike):
            return cls.from_template(subject, *parts, **settings)
        if not isinstance(subject, ModuleType):
            return cls.around(subject, *parts, **settings)
        sandbox = sandboxes.get(subject)
        modules = [subject, *(sandbox.modules.values() if sandbox else ())]
        consumers = {id(v): v for v in vars(subject).values() if isinstance(v, Consumer)}
        if len(consumers) != 1:
            raise StackError(
                f"{subject.__name__} has {len(consumers)} consumers; "
                "pass one, with its tables and destinations"
            )
        found = [
            value
            for module in modules
            for value in vars(module).values()
            if isinstance(value, Table | Destination)
        ]
        (consumer,) = consumers.values()
        stack = cls.around(consumer, *found, *parts, **settings)
        stack._sandbox = sandbox
        return stack

    def reset(self) -> None:
        super().reset()
        self.drained = False

    def send(self, *bodies: object, **where: Any) -> list[str]:
        copies = self.trial.copies if self.trial else 1
        return super().send(*(body for body in bodies for _ in range(copies)), **where)[::copies]

    def poll(self) -> list[Invocation]:
        if self.trial is None or self.trial.order is None:
            return super().poll()
        pollers = [poller for poller in self.pollers if poller.enabled]
        invocation = orders.deliver_next(pollers, self.trial.order)
        return [invocation] if invocation else []

    def _skip(self, seconds: float) -> None:
        """A run with a fault waits for redeliveries, and so takes longer than one without.

        A timer could then fire in only one of the two. During the check, a long delay therefore
        counts only the time that the scenario itself adds.
        """
        if self._checking and seconds > 0:
            with self._cloud.lock:
                scheduler.postpone(seconds)
        super()._skip(seconds)

    def invoke(self, function: object, event: Any) -> Invocation:
        if self.trial and self.trial.crash_at == len(self.invocations):
            self.crash_before_ack(function)
        if self.trial and (rival := self.trial.rival) and rival.invocation == len(self.invocations):
            rival.prepare(self)
        sandbox = self._sandbox.entered() if self._sandbox else nullcontext()
        with warning_of_unguarded_reads(), sandbox:
            invocation = super().invoke(function, event)
        if denied := [f"  {each}" for each in self.denied() if each.has_policy]:
            lines = ["AWS would refuse these requests. Allow them in the template:", *denied]
            raise AssertionError("\n".join(lines))
        return invocation

    def drain(
        self,
        on_invocation: Callable[[Invocation], object] | None = None,
        *,
        dead_letters: int | None = 0,
        parked: int | None = 0,
    ) -> list[Invocation]:
        """Deliver everything, and fail on any other count of these. None allows any number."""
        __tracebackhide__ = True
        invocations = super().drain(on_invocation)
        self.drained = True
        if self.trial:  # the check compares dead letters itself
            return invocations
        for each in self.denied():
            warnings.warn(f"{each}: the template gives it no policy", stacklevel=2)
        if removed := self.filtered():
            queues = ", ".join(sorted({message.queue for message in removed}))
            warnings.warn(
                f"a filter removed {len(removed)} of the messages in {queues}", stacklevel=2
            )
        letters = self.dead_letters()
        if dead_letters not in (None, len(letters)):
            errors = {
                r.message_id: r.error for each in self.invocations for r in each.results if r.error
            }
            lines = [f"expected {dead_letters} dead letters, found {len(letters)}"]
            for letter in letters[:SHOWN]:
                lines.append(f"  {letter.queue}: {letter.body[:200]!r}")
                lines.append(f"    after {letter.receives} receives: {letter.explanation}")
            cause = next((errors[each.id] for each in letters if each.id in errors), None)
            raise AssertionError("\n".join(lines)) from cause and from_own_code(cause)
        if parked not in (None, len(unsent := self.parked())):
            lines = [f"expected {parked} parked messages, found {len(unsent)}"]
            lines += [f"  {str(item)[:400]}" for item in unsent[:SHOWN]]
            raise AssertionError("\n".join([*lines, "Is each destination part of the stack?"]))
        if parked is not None and (stranded := self.stranded()):
            raise AssertionError(
                f"a message for {stranded[0].target} is stored and will never be sent: "
                "no Relay reads the idempotency table's stream"
            )
        return invocations

    def check_exactly_once(
        self,
        scenario: Callable[[KitStack], object],
        *,
        observe: Callable[[KitStack], object] | None = None,
        ignore: Collection[str] = (),
        resend: bool = True,
        lookups: Collection[Callable[..., object]] = (),
    ) -> Report:
        """Raise NotExactlyOnce if batching, a fault or a duplicate changes how `scenario` ends.

        Also raise it if another writer can make a message commit without a call that it has made,
        or if a handler uses a socket, a database or a process outside `tx.call`. `lookups` are
        functions that may do so, because they only read.

        `scenario(stack)` seeds and sends, each time on an empty stack. What `observe(stack)`
        returns counts as part of the end state; attributes and fields named in `ignore` do not.
        Pass `resend=False` if handlers are keyed on the SQS message id.
        """
        __tracebackhide__ = True
        if self._processes:
            raise StackError("the check runs functions in this process; leave out processes=True")
        queues = self.blueprint.of_type(QUEUE)
        if any(self.snapshot().values()) or any(self.waiting(q.logical_id) for q in queues):
            raise StackError("each run starts on an empty stack, so seed and send in the scenario")
        names = {ignore} if isinstance(ignore, str) else set(ignore)
        self._checking = True
        try:
            with finding_strays(lookups) as strays:
                return Sweep(self, scenario, observe, names, resend, strays).check()
        finally:
            self._checking = False
            self.reset()
