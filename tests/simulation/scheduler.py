"""Virtual time, and an event loop for each simulated process."""

import asyncio
import itertools
from collections import deque
from contextlib import suppress
from heapq import heappop, heappush

# More callbacks than this at one instant are a loop that never waits.
_MOST_AT_ONCE = 200_000


class Handle:
    __slots__ = ("arguments", "callback", "loop")

    def __init__(self, loop, callback, arguments):
        self.loop, self.callback, self.arguments = loop, callback, arguments

    def cancel(self):
        self.callback = None


class Scheduler:
    """Runs the callbacks of all processes in one fixed order, and skips the time between them."""

    def __init__(self):
        self.now = 0.0
        self.ready = deque()
        self.timers = []
        self.order = itertools.count()
        # Every task is kept, so that the garbage collector never runs a dead process's `finally`.
        self.tasks = []
        self.errors = []

    def run(self, task):
        """Until the task is done. Returns its result."""
        ready, timers, current, at_once = self.ready, self.timers, None, 0
        outer = asyncio._get_running_loop()
        try:
            while not task.done():
                if ready:
                    handle = ready.popleft()
                    if (at_once := at_once + 1) > _MOST_AT_ONCE:
                        raise RuntimeError(f"{handle.loop.name} never waits: {handle.callback}")
                else:
                    when, _, handle = heappop(timers)
                    if when > self.now:
                        self.now, at_once = when, 0
                loop = handle.loop
                if handle.callback is None:
                    continue
                if loop.parked is not None:
                    loop.parked.append(handle)
                    continue
                if loop is not current:
                    asyncio._set_running_loop(current := loop)
                handle.callback(*handle.arguments)
        finally:
            asyncio._set_running_loop(outer)
        return task.result()

    def close(self):
        for task in self.tasks:
            task._log_destroy_pending = False
            if not task.done():
                with suppress(BaseException):
                    task.get_coro().close()
            elif not task.cancelled():
                task.exception()
        self.tasks.clear()


class Loop(asyncio.AbstractEventLoop):
    """One process. A frozen one runs nothing until it is thawed, and a killed one never is."""

    def __init__(self, scheduler, name):
        self.name = name
        self.parked = None
        self._scheduler = scheduler

    def freeze(self):
        if self.parked is None:
            self.parked = []

    def thaw(self):
        parked, self.parked = self.parked, None
        self._scheduler.ready.extend(parked or ())

    def time(self):
        return self._scheduler.now

    def call_soon(self, callback, *arguments, context=None):
        handle = Handle(self, callback, arguments)
        self._scheduler.ready.append(handle)
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self._scheduler.now + delay, callback, *arguments)

    def call_at(self, when, callback, *arguments, context=None):
        handle, scheduler = Handle(self, callback, arguments), self._scheduler
        heappush(scheduler.timers, (when, next(scheduler.order), handle))
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        task = asyncio.Task(coro, loop=self, name="")
        self._scheduler.tasks.append(task)
        return task

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self._scheduler.errors.append(f"{self.name}: {context}")
