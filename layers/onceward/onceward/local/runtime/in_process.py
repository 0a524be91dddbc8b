"""Runs a function in this process, on the calling thread, as Lambda's runtime would."""

from __future__ import annotations

from onceward._stores.dynamodb.store import DynamoDB
from onceward.consumer import Consumer
from onceward.local.faults import Killed
from onceward.local.invocation import Invocation
from onceward.local.runtime.clock import Clock
from onceward.local.runtime.sandbox import Sandbox, captured
from onceward.local.runtime.worker import call, variables
from onceward.local.services.cloud import Cloud, caller
from onceward.local.template.blueprint import FunctionSpec


class InProcess:
    """Simulates a kill: the code unwinds, its requests are refused, and it is imported again."""

    def __init__(self, spec: FunctionSpec, cloud: Cloud, clock: Clock) -> None:
        self._spec, self._cloud, self._clock = spec, cloud, clock
        self._sandbox = Sandbox(spec.code, variables(spec), spec.layers)

    def run(self, invocation: Invocation) -> None:
        outer, self._cloud.running = self._cloud.running, invocation
        token = caller.set(invocation)
        try:
            with self._sandbox.entered(), captured() as output, self._clock.skipping_pauses():
                call(self._spec, invocation)
        except Killed:
            invocation.kill("Runtime.ExitError: killed")
        except KeyboardInterrupt:
            invocation.kill("Runtime.ExitError: interrupted")  # this stops its threads too
            raise
        finally:
            caller.reset(token)
            self._cloud.running = outer
        invocation.output = output.getvalue()
        if invocation.killed:
            self.stop()

    def stop(self) -> None:
        self._sandbox.modules.clear()
        # A consumer that was passed as an object cannot be imported again, so clear what it has
        # learnt from earlier batches, as a new process would.
        consumer = self._spec.handler
        if isinstance(consumer, Consumer) and isinstance(consumer._store, DynamoDB):
            consumer._store.forget()
