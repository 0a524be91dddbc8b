"""Simulated time, threads and processes, so that a run repeats exactly.

The threads are real, but only one runs at a time. When it waits, a seeded choice picks the next
among those that can go on. Time jumps forward only when none can.
"""

import asyncio
import gc
import math
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from random import Random
from unittest.mock import patch

import time_machine

from onceward._concurrency import event_loop, jobs
from tests.simulation import stand_ins

START = 1_800_000_000


@dataclass(eq=False)
class _Waiter:
    until: float
    is_ready: object
    woken: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


@dataclass(eq=False)
class Process:
    """As on Lambda, its threads stand still between its invocations."""

    now: float = 0.0  # what time.monotonic() returns
    main: object = field(default_factory=threading.current_thread)
    waiters: list = field(default_factory=list)
    users_threads: set = field(default_factory=set)  # those that the layer did not start
    alarm: tuple = (math.inf, 0)  # when it next rings, and the seconds between rings
    on_alarm: object = None
    deadlocked: bool = False
    loops: list = field(default_factory=list)
    layers_loops: list = field(default_factory=list)  # the layer's own record of those


@contextmanager
def no_collections():
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Clockwork:
    """Stands in for both clocks, the alarm signal, and every way to start or await a thread."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.process = Process()
        self._wall = 0.0
        self._idle, self._dead = [], []  # the other processes
        self.errors = []

    @contextmanager
    def installed(self):
        replacements = [
            *stand_ins.replacements(self),
            (event_loop, "_loops", self.process.layers_loops),
        ]
        with ExitStack() as undo:
            self._traveller = undo.enter_context(time_machine.travel(START, tick=False))
            for replacement in replacements:
                undo.enter_context(patch.object(*replacement))
            # The layer asks whether `tx` has been freed, so the collector must not pick its moment.
            undo.enter_context(no_collections())
            yield

    def drive(self, clock):
        """Takes the place of a local stack's clock."""
        clock.advance, clock.skipping_pauses = self.skip, nullcontext

    def start(self, job, *, by_user=False):
        def work():
            waiter.woken.acquire()
            try:
                pending.pop()()  # nothing of it may be held once another thread has its turn
            except BaseException as error:
                self.errors.append(error)
            self.process.users_threads.discard(threading.current_thread())
            self._next().woken.release()

        waiter, pending = _Waiter(0, bool), [partial(copy_context().run, job)]
        thread = threading.Thread(target=work, daemon=True)
        self.process.waiters.append(waiter)
        if by_user:
            self.process.users_threads.add(thread)
        thread.start()

    def wait(self, seconds=0, is_ready=bool):
        """Lets other threads run, until the time is up or `is_ready()`. The alarm can ring."""
        process = self.process
        end, on_main = process.now + max(seconds, 0), threading.current_thread() is process.main
        while True:
            waiter = _Waiter(min(end, process.alarm[0]) if on_main else end, is_ready)
            process.waiters.append(waiter)
            self._next().woken.release()
            waiter.woken.acquire()
            assert not process.deadlocked, "every thread waits for another"
            if not (on_main and process.alarm[0] <= process.now):
                return
            self.set_alarm(signal.ITIMER_REAL, process.alarm[1], process.alarm[1])
            process.on_alarm(signal.SIGALRM, sys._getframe())

    def _next(self):
        process = self.process
        waiters = process.waiters
        while not (ready := [w for w in waiters if w.until <= process.now or w.is_ready()]):
            until = min(waiter.until for waiter in waiters)
            if until == math.inf:
                process.deadlocked = True
                return waiters.pop()
            self.spend(until - process.now + 1e-9)
        chosen = self.random.choice(ready)
        waiters.remove(chosen)
        return chosen

    def aside(self, job):
        """Runs the job in another process, while this one stands still."""

        def main():
            self.process.main = threading.current_thread()
            job()

        waiting = self._switch(self._idle.pop() if self._idle else Process())
        try:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(Context().run, main).result()
        finally:
            self._idle.append(self._switch(waiting))

    def restart(self):
        """A new process takes the place of this one."""
        self._dead.append(self._switch(Process(self.process.now)))

    def _switch(self, process):
        previous, self.process = self.process, process
        event_loop._loops = process.layers_loops
        return previous

    def finish(self):
        """Lets the threads and tasks that have outlived their invocations run to their ends."""
        self.restart()
        others, self._idle, self._dead = self._dead + self._idle, [], []
        fresh = self.process
        for process in others:
            self._switch(process)
            self._wind_down(process)
        self._switch(fresh)
        assert not self.errors, f"a thread ends with {self.errors}"

    def _wind_down(self, process):
        def at_rest():
            idle = sum(loop.is_idle() for loop in process.loops)
            return len(process.waiters) == idle + 1

        process.main = threading.current_thread()
        self.wait(3600, at_rest)
        stuck = [task for loop in process.loops for task in asyncio.all_tasks(loop)]
        for loop in process.loops:
            loop.call_soon_threadsafe(loop.stop)
        self.wait(1, lambda: len(process.waiters) == 1)
        assert not process.waiters, "a thread never ends"
        assert not stuck, f"a task never ends: {stuck}"
        for loop in process.loops:
            loop.close()

    def pause(self, seconds):
        self.wait(min(seconds, jobs.time_left()))

    def spend(self, seconds):
        """Time passes, and no other thread gets a turn."""
        self.process.now += seconds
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

    def monotonic(self):
        self.spend(1e-5)  # so that even a loop that makes no request meets its deadline
        return self.process.now

    def set_alarm(self, which, seconds, interval=0):
        self.process.alarm = (self.process.now + seconds if seconds else math.inf, interval)
        return 0, 0

    def handle_signal(self, which, handler):
        previous = self.process.on_alarm
        if which == signal.SIGALRM:
            self.process.on_alarm = handler
        return previous
