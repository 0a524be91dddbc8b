"""Everything that the layer or a handler can wait for, rebuilt on the simulated clock."""

import asyncio
import itertools
import math
import signal
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

from onceward._concurrency import jobs, threads


def replacements(clock):
    """Arguments for `patch.object`."""
    pool, task = Pool(clock, by_user=False), _numbered_tasks()
    own = {"Lock": Lock, "RLock": partial(Lock, reentrant=True), "Event": Event}
    module = SimpleNamespace(
        **vars(threading)
        | {name: partial(kind, clock) for name, kind in own.items()}
        | {"main_thread": lambda: clock.process.main}
        | {"enumerate": lambda: list(clock.process.users_threads)}
    )
    layer = [each for name, each in sys.modules.items() if name.startswith("onceward._")]
    return [
        (time, "monotonic", clock.monotonic),
        (signal, "setitimer", clock.set_alarm),
        (signal, "signal", clock.handle_signal),
        (threads, "start", clock.start),
        (threads, "Mailbox", type("Mailbox", (Mailbox,), {"clock": clock})),
        (jobs, "pause", clock.pause),
        (jobs, "_pool", pool),
        (jobs, "wait", pool.wait),
        (asyncio, "new_event_loop", partial(EventLoop, clock)),
        (asyncio, "Task", task),
        (asyncio.tasks, "Task", task),
        *((each, "threading", module) for each in layer if "threading" in vars(each)),
    ]


class Mailbox:
    clock = None

    def __init__(self):
        self._letters = deque()

    def __class_getitem__(cls, _):
        return cls

    def put(self, letter):
        self._letters.append(letter)
        self.clock.wait()

    def get(self):
        return self.poll(math.inf)

    def poll(self, seconds):
        self.clock.wait(seconds, lambda: self._letters)
        return self._letters.popleft() if self._letters else None


class Lock:
    def __init__(self, clock, reentrant=False):
        self._clock, self._reentrant, self._holders = clock, reentrant, []

    def acquire(self):
        me = threading.current_thread()
        has_it = self._reentrant and me in self._holders
        # Now and then another thread gets in first, even if the lock is free.
        if not has_it and (self._holders or self._clock.random.random() < 0.1):
            self._clock.wait(math.inf, lambda: not self._holders)
        self._holders.append(me)

    def release(self, *_):
        self._holders.pop()

    __enter__, __exit__ = acquire, release


class Event:
    def __init__(self, clock):
        self._clock, self._set = clock, False

    def is_set(self):
        return self._set

    def set(self):
        self._set = True

    def clear(self):
        self._set = False

    def wait(self, timeout=None):
        self._clock.wait(math.inf if timeout is None else timeout, self.is_set)
        return self._set


class Pool:
    def __init__(self, clock, by_user=True):
        self._clock, self._by_user = clock, by_user

    def submit(self, function, *args):
        future = Future()

        def job():
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)

        self._clock.start(job, by_user=self._by_user)
        return future

    def wait(self, futures, timeout):
        seconds = math.inf if timeout is None else timeout
        self._clock.wait(seconds, lambda: all(each.done() for each in futures))
        done = {future for future in futures if future.done()}
        return done, set(futures) - done


class EventLoop(asyncio.BaseEventLoop):
    """asyncio's own scheduling of callbacks and timers, with no sockets."""

    def __init__(self, clock):
        super().__init__()
        self._clock, self._woken, self._asleep = clock, False, False
        self._selector = SimpleNamespace(select=self._sleep)
        clock.process.loops.append(self)

    def is_idle(self):
        return self._asleep and not self._woken

    def _sleep(self, timeout):
        self._asleep = timeout is None
        self._clock.wait(math.inf if timeout is None else timeout, lambda: self._woken)
        self._woken = self._asleep = False

    def call_exception_handler(self, context):
        """A callback that raises is a fault. A task's error that nobody asked for is not."""
        if "handle" in context:
            self._clock.errors.append(context["exception"])

    def _write_to_self(self):
        self._woken = True

    def _process_events(self, events):
        pass


def _numbered_tasks():
    """A TaskGroup cancels its tasks in the order of a set, which would follow their addresses."""
    numbers = itertools.count()

    class Task(asyncio.Task):
        def __init__(self, *args, **kwargs):
            self._number = next(numbers)
            super().__init__(*args, **kwargs)

        def __hash__(self):
            return self._number

    return Task
