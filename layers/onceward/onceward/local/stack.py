"""LocalStack: opens and closes a stack, delivers batches to its functions, and injects faults."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import boto3
from moto.core.model_instances import reset_model_data

from onceward._aws import sdk
from onceward.local.contents import Contents
from onceward.local.faults import BY_NAME, Hook, Injection
from onceward.local.invocation import Invocation
from onceward.local.isolation import FAKE_ENVIRONMENT, environment, isolated
from onceward.local.names import StackError
from onceward.local.postgres import routing, schemas
from onceward.local.postgres.addresses import NOWHERE, VARIABLE
from onceward.local.postgres.schemas import Schema
from onceward.local.protocol import Request, Response
from onceward.local.runtime.child_process import ChildProcess
from onceward.local.runtime.clock import Clock
from onceward.local.runtime.in_process import InProcess
from onceward.local.runtime.interrupts import stopping_at_ctrl_c
from onceward.local.runtime.pollers import Poller, QueuePoller, StreamPoller
from onceward.local.services.access import Denial
from onceward.local.services.cloud import caller, require_alive
from onceward.local.services.messages import Filtered
from onceward.local.services.moto_patches import dynamodb, sns, sqs
from onceward.local.services.scheduler import Waits
from onceward.local.services.server import Server
from onceward.local.template import files, single_handler
from onceward.local.template.blueprint import FUNCTION, QUEUE, Blueprint, Handler

# Without a dead-letter queue a failing record is retried for days, so `drain` gives up here.
MAX_TRIES = 50
# The messages of a failed batch become visible moments apart. `drain` skips this many seconds past
# the first of them, so that they come back in one batch.
_OVERSHOOT = 0.5


class LocalStack(Contents):
    """While it is open, every boto3 client in the process talks to it and to nothing else."""

    _open: ClassVar[bool] = False

    def __init__(
        self,
        blueprint: Blueprint,
        *,
        env: Mapping[str, str] | None = None,
        processes: bool = False,
        schema: Schema | None = None,
        database: str | None = None,
    ) -> None:
        """`schema` and `database`, a server's URL, are for PostgreSQL: see docs/local.md."""
        super().__init__(blueprint)
        self._schema, self._database_server = schema, database
        # These two may be set until the stack opens, and count only if it needs a database.
        self.folder: Path | None = None  # where the search for schema.sql begins
        self.default_database: str | None = None
        self._running: Invocation | None = None
        self.clock = Clock()
        self.pollers: list[Poller] = []
        self._env = dict(env or {})
        self._processes = processes
        self._runners: dict[str, InProcess | ChildProcess] = {}
        self._crashes: list[str | None] = []
        self._server: Server | None = None
        self._undo = ExitStack()

    @classmethod
    def from_template(
        cls,
        path: str | os.PathLike[str] = "template.yaml",
        parameters: Mapping[str, object] | None = None,
        *,
        name: str = "local",
        env: Mapping[str, str] | None = None,
        processes: bool = False,
        schema: Schema | None = None,
        database: str | None = None,
    ) -> Self:
        """`env` is added to every function's variables."""
        from onceward.local.template import sam  # SAM's translator is slow to import

        blueprint = sam.read(Path(path), name, parameters or {})
        stack = cls(blueprint, env=env, processes=processes, schema=schema, database=database)
        stack.folder = files.project_folder(files.find_template(Path(path)))
        return stack

    @classmethod
    def around(
        cls,
        handler: Handler,
        *parts: object,
        schema: Schema | None = None,
        database: str | None = None,
        **settings: Any,
    ) -> Self:
        """A queue, a dead-letter queue and a relay for one handler. See `single_handler.around`."""
        return cls(
            single_handler.around(handler, parts, **settings), schema=schema, database=database
        )

    def __enter__(self) -> Self:
        if LocalStack._open:
            raise StackError("another local stack is open; a process has one at a time")
        with ExitStack() as undo:
            LocalStack._open = True
            undo.callback(setattr, LocalStack, "_open", False)
            undo.enter_context(isolated())
            undo.enter_context(stopping_at_ctrl_c())
            undo.enter_context(self._cloud.intercepting())
            undo.enter_context(self._with_database())
            sdk.reset()  # its clients may have been made with the user's own settings
            undo.callback(sdk.reset)
            undo.callback(self._stop)
            self.reset()
            self._undo = undo.pop_all()
        return self

    @contextmanager
    def _with_database(self) -> Iterator[None]:
        functions = [
            replace(spec, environment=spec.environment | self._env)
            for spec in self.blueprint.functions.values()
        ]
        asked_for = self._schema is not None or self._database_server is not None
        if not (asked_for or any(spec.uses_postgres for spec in functions)):
            with environment({VARIABLE: NOWHERE}), routing.routed(routing.to_loopback):
                yield
            return
        try:
            from onceward.local.postgres.database import Database
        except ModuleNotFoundError as error:
            problem = f"{error.name} is missing: install Onceward's extra 'postgres'"
            raise StackError(problem) from None
        consumers = filter(None, (single_handler.consumer_in(spec.handler) for spec in functions))
        stores: list[Any] = [consumer.store for consumer in consumers if consumer.store]
        own_schema = stores[0].schema if stores else "onceward"
        server = self.default_database if self._database_server is None else self._database_server
        database = Database(server, schemas.recipe(self._schema, self.folder or Path()), own_schema)
        with database.opened(
            lambda trip, send: self._cloud.handle(trip, self._running, send),
            # The code of a function that was killed in this process unwinds when it connects again.
            on_connect=lambda: require_alive(caller.get()),
        ):
            self._database = database
            try:
                yield
            finally:
                self._database = None

    def __exit__(self, *_: object) -> None:
        self._undo.close()
        self._server = None

    def _stop(self) -> None:
        for runner in self._runners.values():
            runner.stop()
        self._runners.clear()
        self.clock.restore()
        sdk.cache.clear()

    def reset(self) -> None:
        """Start again: empty tables and queues, cold functions, no faults, the real time."""
        self._stop()
        if self._database:
            self._database.reset()
        self._cloud.rebuild()
        self.invocations, self._crashes = [], []
        self.pollers = [
            (QueuePoller if spec.source.type == QUEUE else StreamPoller)(
                spec, self._cloud, self._invoke_polled
            )
            for spec in self.blueprint.mappings
        ]

    def forget(self) -> None:
        """Drop the history that tests look at, so that a long run grows only with its data."""
        streams = [each for each in self.pollers if isinstance(each, StreamPoller)]
        with self._cloud.lock:
            self.invocations.clear()
            self.requests.clear()
            for poller in self.pollers:
                poller.filtered.clear()
            for name in {each.spec.source.name for each in streams}:
                read = min(each.position for each in streams if each.spec.source.name == name)
                dynamodb.trim_stream(name, read)
            for queue in sqs.backend().queues.values():
                queue.forget()
            sns.forget()
            reset_model_data()

    def hasten_retries(self, seconds: float) -> None:
        """Make failed messages visible again within this time, without moving the clock."""
        with self._cloud.lock:
            for poller in self.pollers:
                if isinstance(poller, QueuePoller):
                    poller.queue.hasten(seconds)

    @property
    def requests(self) -> list[Request]:
        return self._cloud.requests

    def denied(self) -> list[Denial]:
        """What functions have done that their roles do not allow. AWS would have refused it."""
        with self._cloud.lock:
            return sorted(self._cloud.denials)

    def filtered(self) -> list[Filtered]:
        """The messages that an event filter has removed from their queue."""
        return [message for poller in self.pollers for message in poller.filtered]

    def physical_id(self, resource: object) -> str:
        """A queue's URL, a topic's ARN, a table's name."""
        return self.blueprint.find(resource).ref

    def client(self, service: str) -> Any:
        return boto3.client(service)

    def serve(self, port: int = 0) -> str:
        """Answer other processes on loopback until the stack closes. Returns the endpoint."""
        if self._server is None or port not in (0, self._server.server_port):
            self._server = Server(self._cloud, port)
            self._undo.callback(self._server.close)
        return self._server.url

    def serve_database(self) -> str:
        """An address that may be shown: it names a private file that holds the password."""
        return self._undo.enter_context(self.database.url_without_password())

    def client_environment(self) -> dict[str, str]:
        """The variables that point another process at this stack."""
        return FAKE_ENVIRONMENT | {"AWS_ENDPOINT_URL": self.serve()}

    def _function(self, name: object) -> str:
        return self.blueprint.find(name, FUNCTION).logical_id

    def _runner(self, name: str) -> InProcess | ChildProcess:
        if name not in self._runners:
            spec = self.blueprint.functions[name]
            if problem := self.blueprint.resources[name].problem:
                raise StackError(problem)
            if isinstance(spec.handler, str) and not (spec.code and spec.code.is_dir()):
                raise StackError(f"the code of {name} is not in a folder: {spec.code or 'no path'}")
            local = {VARIABLE: self._database.proxy_url if self._database else NOWHERE}
            spec = replace(spec, environment=spec.environment | self._env | local)
            self._runners[name] = (
                ChildProcess(spec, self._cloud, self.clock, self.serve())
                if self._processes
                else InProcess(spec, self._cloud, self.clock)
            )
        return self._runners[name]

    def invoke(self, function: object, event: Any) -> Invocation:
        """Run one event. Nothing is deleted from any queue."""
        if not LocalStack._open:
            raise StackError("the stack is not open; use it in a `with` block")
        invocation = Invocation(self._function(function), event)
        runner = self._runner(invocation.function)
        self.invocations.append(invocation)
        outer, self._running = self._running, invocation
        try:
            runner.run(invocation)
        finally:
            self._running = outer
        self._cloud.judge_handovers(invocation)
        for crash in (invocation.function, None):
            if crash in self._crashes and not invocation.killed:
                self._crashes.remove(crash)
                invocation.kill("Runtime.ExitError: crashed before the acknowledgement")
                runner.stop()
        if self._database:
            if invocation.killed:
                self._database.proxy.cut(invocation.function)
            self._database.proxy.raise_errors()
        reset_model_data()  # moto keeps every object it ever made
        return invocation

    def _invoke_polled(self, function: object, event: Any) -> Invocation:
        invocation = self.invoke(function, event)
        invocation.polled = True
        return invocation

    def deliver(self, function: object = None) -> Invocation | None:
        """Deliver one batch that is ready now, if there is one."""
        name = None if function is None else self._function(function)
        for poller in self.pollers:
            wanted = poller.enabled and name in (None, poller.spec.function)
            if wanted and (invocation := poller.deliver()):
                return invocation
        return None

    def poll(self) -> list[Invocation]:
        """Deliver one batch from each queue and stream that has one ready now."""
        return [done for each in self.pollers if each.enabled and (done := each.deliver())]

    def drain(
        self, on_invocation: Callable[[Invocation], object] | None = None
    ) -> list[Invocation]:
        """Deliver until no queue or stream has anything left, skipping the waits.

        A message that is delayed by more than 15 minutes waits for `clock.advance`.
        """
        start, waits = len(self.invocations), Waits(self.requests)
        while True:
            batch = self.poll()
            for invocation in batch:
                if on_invocation:
                    on_invocation(invocation)
                self._check_progress(invocation)
            if not batch:
                with self._cloud.lock:
                    dues = [waits.next_at()]
                dues += [poller.due_at() for poller in self.pollers if poller.enabled]
                if all(due is None for due in dues):
                    return self.invocations[start:]
                self._skip(min(d for d in dues if d is not None) + _OVERSHOOT - time.time())

    def _skip(self, seconds: float) -> None:
        self.clock.advance(seconds)

    def _check_progress(self, invocation: Invocation) -> None:
        for poller in self.pollers:
            if poller.spec.function == invocation.function and poller.tries >= MAX_TRIES:
                reasons = (result.reason for result in invocation.results)
                reason = invocation.error or next(filter(None, reasons), "it reports a failure")
                raise StackError(
                    f"{invocation.function} still fails after {poller.tries} tries, and nothing "
                    f"takes the record off {poller.spec.source.logical_id}: {reason}"
                )

    def pause(self, function: object) -> None:
        """Disable the function's mappings."""
        self._cloud.paused.add(self._function(function))

    def resume(self, function: object) -> None:
        self._cloud.paused.discard(self._function(function))

    def crash_before_ack(self, function: object = None, times: int = 1) -> None:
        """The next invocation runs to its end, but Lambda never gets its response."""
        self._crashes += [None if function is None else self._function(function)] * times

    def inject(
        self,
        fault: str | Response | Hook,
        operation: str | None = None,
        *,
        function: object = None,
        nth: int = 1,
        times: int | None = 1,
        when: Callable[[Request], object] | None = None,
        outside: bool = False,
    ) -> Injection:
        """Apply the fault to `times` matching requests (None for all), starting at the `nth`.

        Only requests made by functions match. With `outside`, only the other requests do.
        """
        name = None if function is None else self._function(function)
        if isinstance(fault, str) and fault not in BY_NAME:
            raise StackError(f"no fault is called {fault!r}; there are: {', '.join(BY_NAME)}")

        def matches(request: Request) -> bool:
            return (
                (request.function is None) == outside
                and name in (None, request.function)
                and operation in (None, request.operation)
                and (when is None or bool(when(request)))
            )

        if isinstance(fault, str):
            injection = Injection(fault, BY_NAME[fault], matches, nth, times)
        else:
            hook: Hook = (lambda *_: fault) if isinstance(fault, Response) else fault
            injection = Injection("custom", hook, matches, nth, times)
        self._cloud.injections.append(injection)
        return injection
