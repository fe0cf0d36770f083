"""Sends calls until they are answered, coalescing those that overlap.

A call that finds the line free goes at once. Calls that arrive while it is busy leave together
in the next Batch. Sender threads do the sending and the resending, so a call goes on when its
caller is cancelled.

Both clients use this one transport over gRPC's blocking API. grpc.aio also hands each reply
over from a thread, at the same cost, but its channels are tied to one event loop and hang in a
forked child.
"""

import asyncio
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from semel._transport.call import Call
from semel._transport.coalescer import Coalescer, Flight
from semel._transport.rpc import Answer, Exchange
from semel.errors import SemelError, UnavailableError

_IDLE_SECONDS = 30.0

# Closing or freeing a parent's channel in a child would disturb the parent's connections.
_inherited: list[Exchange] = []


class Transport:
    def __init__(self, new_exchange: Callable[[], Exchange]) -> None:
        self._new_exchange = new_exchange
        self._reset()

    def _reset(self) -> None:
        self._exchange = self._new_exchange()
        # Reentrant, because the garbage collector can end an abandoned attempt at any point.
        self._lock = threading.RLock()
        self._work = threading.Condition(self._lock)
        self._quiet = threading.Condition(self._lock)
        self._lanes = Coalescer()
        self._to_park: list[Call[Any]] = []
        self._parking = False
        self._delayed: list[tuple[float, int, Call[Any]]] = []
        self._order = itertools.count()
        self._parks = 0
        self._unfinished = 0
        self._senders = 0
        self._idle_senders = 0
        self._sender_coming = False
        self._watchers = 0
        self._parks_paused = self._paused = False
        self._flushing: asyncio.AbstractEventLoop | None = None

    def run(self, call: Call[Any]) -> None:
        """Blocks until the call is done. A lone call is sent on this thread."""
        with self._lock:
            self._unfinished += 1
            lanes = self._lanes
            flight = None
            alone = not (lanes.flights or lanes.queue or self._paused)
            lanes.queue.append(call)
            if alone:
                flight = lanes.take(time.monotonic())
            # A loop that is yet to flush its calls may be the one that this call blocks.
            elif self._flushing or len(lanes.queue) in (1, lanes.worth_sending()):
                self._wake()
        if flight is not None:
            self._fly_alone(flight)
        if not call.done:
            self.wait(call)

    def run_async(self, call: Call[Any]) -> asyncio.Future[None]:
        """Returns a future for the call's end. Cancelling it does not stop the call."""
        loop = asyncio.get_running_loop()
        future = call.future = loop.create_future()
        with self._lock:
            self._unfinished += 1
            self._lanes.queue.append(call)
        # Calls made in one turn of the loop leave together at the start of the next.
        if self._flushing is not loop:
            self._flushing = loop
            loop.call_soon(self._flush)
        return future

    def start(self, calls: Sequence[Call[Any]]) -> None:
        """Sends the calls in the background."""
        with self._lock:
            self._unfinished += len(calls)
            self._lanes.queue.extend(calls)
            self._wake()

    def wait(self, call: Call[Any]) -> None:
        """Blocks until a call that has started is done."""
        signal = threading.Lock()
        signal.acquire()
        self.when_done(call, signal.release)
        signal.acquire()

    async def wait_async(self, call: Call[Any]) -> None:
        with self._lock:
            if call.done:
                return
            future = call.future = asyncio.get_running_loop().create_future()
        await future

    def when_done(self, call: Call[Any], then: Callable[[], object]) -> None:
        with self._lock:
            if not call.done:
                call.then += (then,)
                return
        then()

    def drain(self, timeout: float) -> None:
        with self._lock:
            self._wake()
            self._watch(lambda: not self._unfinished, timeout)

    def close(self) -> None:
        """Closes the channels and lets idle threads go. A later call opens them again."""
        self._exchange.close()
        with self._lock:
            self._work.notify_all()

    def pause_waits(self, timeout: float) -> None:
        with self._lock:
            self._parks_paused = True
            self._watch(lambda: not self._parks, timeout)

    def pause(self, timeout: float) -> None:
        with self._lock:
            self._paused = True
            self._watch(lambda: not self._lanes.flights, timeout)

    def resume(self) -> None:
        with self._lock:
            self._parks_paused = self._paused = False
            self._wake()

    def forked(self) -> None:
        _inherited.append(self._exchange)
        self._reset()

    def _flush(self) -> None:
        self._flushing = None
        with self._lock:
            self._wake()

    def _watch(self, condition: Callable[[], bool], timeout: float) -> None:
        self._watchers += 1
        try:
            self._quiet.wait_for(condition, timeout)
        finally:
            self._watchers -= 1

    def _wake(self) -> None:
        """Makes sure that a sender will look at what is waiting. The lock is held."""
        if not (self._lanes.queue or self._to_park or self._delayed) or self._sender_coming:
            return
        if self._idle_senders:
            self._work.notify()
        elif _start_sender(self._serve):
            self._sender_coming = True
        elif not (self._senders or self._lanes.flights):
            self._fail_waiting()

    def _fail_waiting(self) -> None:
        """Nobody would send these calls, so their callers would wait for ever."""
        calls = [*self._lanes.queue, *self._to_park, *(entry[2] for entry in self._delayed)]
        for waiting in (self._lanes.queue, self._to_park, self._delayed):
            waiting.clear()
        for call in calls:
            call.error = UnavailableError(f"no thread could be started to send the {call.method}")
            call.sent_at = time.monotonic()
            call.done = True
        self._finish(calls)

    def _serve(self) -> None:
        with self._lock:
            self._senders += 1
            self._sender_coming = False
        while job := self._next_job():
            job()

    def _next_job(self) -> Callable[[], None] | None:
        with self._lock:
            rested = False
            while True:
                now = time.monotonic()
                while self._delayed and self._delayed[0][0] <= now:
                    call = heapq.heappop(self._delayed)[2]
                    (self._to_park if call.parked else self._lanes.queue).append(call)
                due = self._delayed[0][0] if self._delayed else now + _IDLE_SECONDS
                if self._paused:
                    due = now + _IDLE_SECONDS
                elif self._lanes.queue and (lane := self._lanes.next_opening()) <= now:
                    flight = self._lanes.take(now)
                    self._wake()
                    return partial(self._fly_for_others, flight)
                elif self._to_park and not (self._parking or self._parks_paused):
                    calls, self._to_park = self._to_park, []
                    self._parks += len(calls)
                    self._parking = True
                    self._wake()
                    return partial(self._park_all, calls)
                elif self._lanes.queue:
                    due = min(due, lane)
                elif rested and not self._delayed:
                    self._senders -= 1
                    return None
                self._idle_senders += 1
                woken = self._work.wait(due - now)
                self._idle_senders -= 1
                rested = self._exchange.closed or (not woken and due - now > _IDLE_SECONDS / 2)

    def _fly_alone(self, flight: Flight) -> None:
        try:
            answers = self._exchange.send(flight.calls, flight.timeout)
        except BaseException:
            # A signal handler has interrupted the caller. Its Complete must still go out.
            with self._lock:
                self._lanes.flights.remove(flight)
                self._lanes.queue.extend(flight.calls)
                self._wake()
                self._quiet.notify_all()
            raise
        self._settle(flight.calls, answers, flight)

    def _fly_for_others(self, flight: Flight) -> None:
        try:
            answers = self._exchange.send(flight.calls, flight.timeout)
        except Exception as error:
            answers = [_unexpected(error) for _ in flight.calls]
        self._settle(flight.calls, answers, flight)

    def _park_all(self, calls: list[Call[Any]]) -> None:
        for call in calls:
            self._park(call, time.monotonic())
        with self._lock:
            self._parking = False

    def _park(self, call: Call[Any], now: float) -> None:
        def landed(answer: Answer) -> None:
            self._settle([call], [answer], None)

        call.sent_at = now
        try:
            self._exchange.park(call, call.begin_park(now), landed)
        except Exception as error:
            landed(_unexpected(error))

    def _settle(self, calls: list[Call[Any]], answers: list[Answer], flight: Flight | None) -> None:
        now = time.monotonic()
        finished = []
        with self._lock:
            if flight is None:
                self._parks -= 1
            else:
                self._lanes.flights.remove(flight)
            for call, answer in zip(calls, answers, strict=True):
                refused = isinstance(answer, SemelError)
                due = call.refused(answer, now) if refused else call.answered(answer, now)
                if due is None:
                    call.done = True
                    finished.append(call)
                else:
                    heapq.heappush(self._delayed, (due, next(self._order), call))
            self._wake()
        self._finish(finished)

    def _finish(self, finished: list[Call[Any]]) -> None:
        # Before the count drops, since a callback may start a call that a drain must wait for.
        _announce(finished)
        with self._lock:
            self._unfinished -= len(finished)
            if self._watchers:
                self._quiet.notify_all()


def _start_sender(serve: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=serve, name="semel-sender", daemon=True).start()
    except RuntimeError:  # The process is out of threads, or exiting.
        return False
    return True


def _unexpected(error: BaseException) -> SemelError:
    if isinstance(error, SemelError):
        return type(error)(*error.args)
    wrapped = SemelError(f"the call could not be made: {error!r}")
    wrapped.__cause__ = error
    return wrapped


def _announce(calls: list[Call[Any]]) -> None:
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for call in calls:
        if call.future is not None:
            by_loop.setdefault(call.future.get_loop(), []).append(call.future)
        callbacks, call.then = call.then, ()
        for then in callbacks:
            then()
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
