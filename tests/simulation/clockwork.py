"""Simulated time and threads, so that a run repeats exactly.

The threads are real, but only one runs at a time. When it waits, a seeded choice picks the next
among those that can go on. Time jumps forward only when none can.
"""

import math
import signal
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass, field
from random import Random
from unittest.mock import patch

import time_machine

from onceward._aws import sdk, threads

START = 1_800_000_000


@dataclass(eq=False)
class _Waiter:
    until: float
    is_ready: object
    woken: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


class Clockwork:
    """Stands in for both clocks, the alarm signal, and every way to start or await a thread."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.now = 0.0  # what time.monotonic() returns
        self._wall = 0.0
        self._waiters = []
        self._alarm = None  # when it rings, and on which thread
        self._on_alarm = None
        self._errors = []

    @contextmanager
    def installed(self):
        replacements = [
            (time, "monotonic", self._tick),
            (signal, "setitimer", self._set_alarm),
            (signal, "signal", self._handle_alarm),
            # A rival invocation starts on whichever thread was making a request.
            (threading, "main_thread", threading.current_thread),
            (threads, "start", self.start),
            (threads, "Mailbox", lambda: _Mailbox(self)),
            (sdk, "pause", self.pause),
            (sdk, "_pool", self),
            (sdk, "wait", self._await_futures),
        ]
        with ExitStack() as undo:
            self._traveller = undo.enter_context(time_machine.travel(START, tick=False))
            for replacement in replacements:
                undo.enter_context(patch.object(*replacement))
            yield

    def drive(self, clock):
        """Takes the place of a local stack's clock."""
        clock.advance, clock.skipping_pauses = self.skip, nullcontext

    def start(self, job):
        def work():
            waiter.woken.acquire()
            try:
                context.run(job)
            except BaseException as error:
                self._errors.append(error)
            self._next().woken.release()

        waiter, context = _Waiter(0, bool), copy_context()
        self._waiters.append(waiter)
        threading.Thread(target=work, daemon=True).start()

    def wait(self, seconds=0, is_ready=bool):
        """Lets other threads run, until the time is up or `is_ready()`."""
        waiter = _Waiter(self.now + max(seconds, 0), is_ready)
        self._waiters.append(waiter)
        self._next().woken.release()
        waiter.woken.acquire()

    def finish(self):
        """Waits for the threads that have outlived their invocations."""
        self.wait(600, lambda: len(self._waiters) == 1)
        assert not self._waiters, "a thread never ends"
        assert not self._errors, f"a thread ends with {self._errors}"

    def _next(self):
        while not (ready := [w for w in self._waiters if w.until <= self.now or w.is_ready()]):
            until = min(waiter.until for waiter in self._waiters)
            assert until < math.inf, "every thread waits for another"
            self.spend(until - self.now + 1e-9)
        chosen = self.random.choice(ready)
        self._waiters.remove(chosen)
        return chosen

    @contextmanager
    def aside(self):
        """Another process runs. This one's threads stand still, and so does its monotonic clock."""
        waiters, saved = self._waiters, (self.now, self._alarm)
        self._waiters, self._alarm = [], None
        try:
            yield
        finally:
            self._waiters += waiters
            self.now, self._alarm = saved

    def pause(self, seconds):
        self.wait(min(seconds, sdk.time_left()))

    def work(self, seconds):
        """A handler takes this long, unless the engine's alarm interrupts it."""
        end = self.now + seconds
        if self._alarm and self._alarm[0] < end and self._alarm[1] == threading.get_ident():
            self.wait(self._alarm[0] - self.now)
            self._on_alarm(signal.SIGALRM, None)
        self.wait(end - self.now)

    def spend(self, seconds):
        """Time passes, and no other thread gets a turn."""
        self.now += seconds
        self._move(seconds)

    def skip(self, seconds=0):
        """Time passes for the queue, and a running invocation does not notice."""
        self._move(max(seconds, 0) + 1 / 8)

    def _move(self, seconds):
        # The wall clock shows eighths of a second. They are exact in binary, whereas rounding can
        # leave a message due and not due for ever.
        shown, self._wall = int(self._wall * 8), self._wall + seconds
        if eighths := int(self._wall * 8) - shown:
            self._traveller.shift(eighths / 8)

    def _tick(self):
        self.spend(1e-5)  # so that even a loop that makes no request meets its deadline
        return self.now

    def _set_alarm(self, which, seconds, interval=0):
        self._alarm = (self.now + seconds, threading.get_ident()) if seconds else None
        return 0, 0

    def _handle_alarm(self, which, handler):
        previous, self._on_alarm = self._on_alarm, handler
        return previous

    def submit(self, function, *args):
        future = Future()

        def job():
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)

        self.start(job)
        return future

    def _await_futures(self, futures, timeout):
        self.wait(math.inf if timeout is None else timeout, lambda: all(f.done() for f in futures))
        done = {future for future in futures if future.done()}
        return done, set(futures) - done


class _Mailbox:
    def __init__(self, clock):
        self._clock, self._letters = clock, deque()

    def put(self, letter):
        self._letters.append(letter)
        self._clock.wait()

    def get(self):
        return self.poll(math.inf)

    def poll(self, seconds):
        self._clock.wait(seconds, lambda: self._letters)
        return self._letters.popleft() if self._letters else None
