"""Sends calls until they are answered: the locks and threads around `scheduler.Scheduler`.

A call is written by its own caller. Each open stream has a thread that reads its responses, and
one more thread keeps time. They also do the resending, so a call goes on when its caller has gone.
"""

import asyncio
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from semel._transport.call import Call
from semel._transport.endpoint import Endpoint
from semel._transport.grpc_stream import ACCEPTED, WRITTEN, GrpcStream
from semel._transport.replicas import LazyChannel
from semel._transport.scheduler import Scheduler
from semel._transport.stream import Stream
from semel._transport.wake_line import Sleeper, WakeLine
from semel.errors import SemelError, UnavailableError
from semel.v1 import idempotency_pb2 as pb

log = logging.getLogger("semel")

_LONGEST_SLEEP = 30.0
# Fewer threads' calls than this are not worth a request while more are coming.
_FEWEST_TO_SEND = 16

# Closing or freeing a parent's channel in a child would disturb the parent's connections.
_inherited: list[Scheduler] = []


class Transport:
    """One for each client. Every helper and low-level method hands its `Call` to this."""

    def __init__(
        self, endpoint: Endpoint, new_scheduler: Callable[[Endpoint], Scheduler] = Scheduler
    ) -> None:
        self.endpoint = endpoint
        self._new_scheduler = new_scheduler
        self._reset()

    def _reset(self) -> None:
        self._scheduler = self._new_scheduler(self.endpoint)
        # Reentrant, because the garbage collector can end an abandoned attempt at any point.
        self._lock = threading.RLock()
        self._alarm = threading.Condition(self._lock)
        self._quiet = threading.Condition(self._lock)
        self._unfinished: set[Call[Any]] = set()
        # When the timekeeper next wakes, or None if it is not running.
        self._wakes_at: float | None = None
        self._watchers = 0
        # Calls that are kept back, so that a stream's thread cannot send them in scraps.
        self._gathered: list[Call[Any]] = []
        self._wake_line = WakeLine()
        self._flushing: asyncio.AbstractEventLoop | None = None

    def run(self, call: Call[Any]) -> None:
        """Blocks until the call is done.

        A request costs far more than a call in it, so while other threads are about to wake, the
        call waits for theirs. The last of them to wake sends whatever has gathered.
        """
        sleeper, line = Sleeper(), self._wake_line
        waking = line.sleepers
        call.then += (partial(line.wake, sleeper),)
        try:
            if not waking:
                self.start([call])
            elif self._gather(call) >= self._share_of_callers() or not waking:
                self.start([])
            sleeper.signal.acquire()
        finally:
            line.leave(sleeper)
            if self._gathered and not waking:
                self.start([])

    def run_async(self, call: Call[Any]) -> asyncio.Future[None]:
        """Returns a future for the call's end. Cancelling it does not stop the call."""
        loop = asyncio.get_running_loop()
        future = call.future = loop.create_future()
        if self._gather(call) >= self._scheduler.enough_to_send:
            self.start([])
        # Otherwise the calls of one turn of the loop leave together at the start of the next.
        elif self._flushing is not loop:
            self._flushing = loop
            loop.call_soon(self._flush)
        return future

    def start(self, calls: Sequence[Call[Any]]) -> None:
        """Sends the calls, and does not wait for their answers."""
        nested = self._lock._is_owned()  # type: ignore[attr-defined]
        try:
            with self._lock:
                self._unfinished.update(calls)
                self._hand_over(calls)
                # The garbage collector has interrupted this class, so another thread must send.
                if nested:
                    self._alarm.notify()
            if not nested:
                self._advance()
        except BaseException:
            self._start_afresh()
            raise

    def ensure_started(self, call: Call[Any]) -> None:
        """For a caller that a signal handler may have interrupted just before it sent the call."""
        with self._lock:
            started = call.done or call in self._unfinished
        if not started:
            self.start([call])

    def wait(self, call: Call[Any], seconds: float = -1) -> None:
        """Blocks until a call that has started is done, or for `seconds` if they are given."""
        signal = threading.Lock()
        signal.acquire()
        self.when_done(call, signal.release)
        signal.acquire(timeout=seconds)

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
        """Waits for every call that is not a background one."""
        self.start([])
        self._watch(lambda: all(call.background for call in list(self._unfinished)), timeout)

    def close(self, timeout: float) -> None:
        """Closes the channels and lets the threads go. A later call opens them again."""
        self._end_streams(timeout, disconnect=True)
        with self._lock:
            self._scheduler.give_up_background()
        self.resume()

    def pause(self, timeout: float) -> None:
        """Returns once no thread is inside gRPC. Calls that wait on a key are sent again later."""
        with self._lock:
            self._scheduler.paused = True
        self._watch(lambda: not self._scheduler.load, timeout)
        self._end_streams(timeout, disconnect=False)

    def resume(self) -> None:
        with self._lock:
            self._scheduler.paused = False
        self.start([])

    def forked(self) -> None:
        _inherited.append(self._scheduler)
        self._reset()

    def _gather(self, call: Call[Any]) -> int:
        """Keeps a call back for the next `start`, and returns how many are kept."""
        with self._lock:
            self._unfinished.add(call)
            self._gathered.append(call)
            return len(self._gathered)

    def _share_of_callers(self) -> int:
        """A third of the threads: the client, the server and the store then all have work."""
        return max((len(self._unfinished) + len(self._wake_line.sleepers)) // 3, _FEWEST_TO_SEND)

    def _flush(self) -> None:
        self._flushing = None
        self.start([])

    def _hand_over(self, calls: Sequence[Call[Any]]) -> None:
        """Gives the scheduler these calls, after those that have gathered. Needs the lock."""
        gathered, self._gathered = self._gathered, []
        now = time.monotonic()
        for call in (*gathered, *calls):
            self._scheduler.add(call, now)

    def _end_streams(self, timeout: float, *, disconnect: bool) -> None:
        with self._lock:
            self._scheduler.paused = True
            self._scheduler.give_up_streams(time.monotonic(), disconnect=disconnect)
        self.start([])
        self._watch(lambda: not self._scheduler.streams, timeout)

    def _watch(self, condition: Callable[[], bool], timeout: float) -> None:
        with self._lock:
            self._watchers += 1
            try:
                self._quiet.wait_for(condition, timeout)
            finally:
                self._watchers -= 1

    def _advance(self) -> None:
        """Sends what is ready, and carries out all that has been decided."""
        with self._lock:
            scheduler = self._scheduler
            if scheduler.has_ready:
                scheduler.send(time.monotonic())
            finished, scheduler.finished = scheduler.finished, []
            to_open, scheduler.to_open = scheduler.to_open, []
            to_write, scheduler.to_write = scheduler.to_write, []
            to_cancel, scheduler.to_cancel = scheduler.to_cancel, []
            needs_timekeeper = self._wakes_at is None and scheduler.check_at < math.inf
            if needs_timekeeper:
                self._wakes_at = scheduler.check_at
            elif self._wakes_at is not None and scheduler.check_at < self._wakes_at:
                self._wakes_at = scheduler.check_at
                self._alarm.notify()
            if self._watchers:
                self._quiet.notify_all()
        for stream, request in to_write:
            stream.write(request)
        for stream in to_cancel:
            stream.cancel()
        if finished:
            self._announce(finished)
        started = not needs_timekeeper or _spawn("semel-timer", self._keep_time, scheduler)
        for stream, connection in to_open:
            if not (
                started and _spawn("semel-stream", self._read, scheduler, stream, [connection])
            ):
                self._ended(scheduler, stream, _NO_THREAD)
        if not started:
            self._fail_all()

    def _announce(self, finished: list[Call[Any]]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for call in finished:
            callbacks, call.then = call.then, ()
            if call.unheard and call.if_unheard:
                callbacks, call.if_unheard = (partial(call.if_unheard, call), *callbacks), None
            for then in callbacks:
                try:
                    then()
                except Exception:
                    log.exception("a callback for a finished %s failed", call.method)
            if (future := call.future) is not None:
                by_loop.setdefault(future.get_loop(), []).append(future)
        # Only now, since a callback may start a call that a drain must wait for.
        with self._lock:
            self._unfinished.difference_update(finished)
            if self._watchers:
                self._quiet.notify_all()
        for loop, futures in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve, futures)

    def _read(self, scheduler: Scheduler, stream: Stream, held: list[LazyChannel]) -> None:
        """A stream's thread. Letting go of `held` may close it, which a fork must wait for."""
        error: SemelError | None
        grpc_stream = None
        try:
            grpc_stream = GrpcStream(held[0].channel(), self.endpoint.metadata)
            stream.attach(grpc_stream)
            for event in grpc_stream.events():
                self._take_event(scheduler, stream, event)
            error = grpc_stream.error
        except Exception as cause:
            error = cause if isinstance(cause, SemelError) else _unexpected(cause)
            if grpc_stream is not None:
                grpc_stream.abandon()
        held.clear()
        self._ended(scheduler, stream, error)
        self._advance()

    def _take_event(self, scheduler: Scheduler, stream: Stream, event: bytes | str) -> None:
        response = pb.StreamResponse.FromString(event) if isinstance(event, bytes) else None
        with self._lock:
            if scheduler is not self._scheduler:
                return
            if not stream.connected:
                scheduler.connected(stream)
            if response is not None:
                scheduler.received(stream, response, time.monotonic())
            elif event is WRITTEN:
                stream.writing = False
                if not (scheduler.has_ready or scheduler.finished):
                    return
            elif event is ACCEPTED:
                stream.accepted = True
        self._advance()

    def _ended(self, scheduler: Scheduler, stream: Stream, error: SemelError | None) -> None:
        with self._lock:
            if scheduler is self._scheduler:
                scheduler.ended(stream, error, time.monotonic())
                self._alarm.notify()

    def _keep_time(self, scheduler: Scheduler) -> None:
        while True:
            with self._lock:
                if scheduler is not self._scheduler:
                    return
                now = time.monotonic()
                if self._gathered:  # Their loop may be blocked, or have stopped.
                    self._hand_over(())
                elif scheduler.check_at <= now:
                    scheduler.check_times(now)
                    self._wakes_at = scheduler.check_at
                elif self._unfinished or scheduler.streams:
                    self._wakes_at = min(scheduler.check_at, now + _LONGEST_SLEEP)
                    self._alarm.wait(self._wakes_at - now)
                else:
                    self._wakes_at, scheduler.check_at = None, math.inf
                    return
            self._advance()

    def _fail_all(self) -> None:
        """Without the timekeeper, a caller might wait for ever."""
        with self._lock:
            calls = self._replace_scheduler()
            for call in calls:
                call.error = UnavailableError(*_NO_THREAD.args)
                call.sent_at = time.monotonic()
                call.done = True
        self._announce(calls)

    def _start_afresh(self) -> None:
        """A signal handler has raised somewhere in the middle, perhaps with gRPC's lock held.

        So nothing is trusted but the calls themselves. A Complete must still go out.
        """
        with self._lock:
            finished = [call for call in list(self._unfinished) if call.done]
            now = time.monotonic()
            for call in self._replace_scheduler():
                self._scheduler.add(call, now)
        self._announce(finished)
        self._advance()

    def _replace_scheduler(self) -> list[Call[Any]]:
        """Returns the calls that the old one had. Its streams are cancelled, if they can be."""
        old, self._scheduler = self._scheduler, self._new_scheduler(self.endpoint)
        self._scheduler.paused = old.paused
        self._gathered = []
        self._wakes_at = None
        self._alarm.notify()
        for stream in list(old.streams):
            _spawn("semel-cancel", stream.cancel)
        calls = [call for call in list(self._unfinished) if not call.done]
        for call in calls:
            call.unheard |= call.sent_at > 0
        return calls


_NO_THREAD = UnavailableError("no thread could be started to send the call")


def _spawn(name: str, target: Callable[..., None], *args: object) -> bool:
    # A thread that is started while the interpreter dies never runs.
    if sys.is_finalizing():
        return False
    try:
        threading.Thread(target=target, name=name, args=args, daemon=True).start()
    except RuntimeError:  # The process is out of threads, or exiting.
        return False
    return True


def _unexpected(cause: Exception) -> SemelError:
    return UnavailableError(f"the stream broke: {cause!r}")


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
