"""Decides which call goes out on which stream, and what each answer, ending or silence means.

It does no I/O and starts no thread. `sender.Transport` calls it under a lock, and then carries out
what it has left in `finished`, `to_open`, `to_write` and `to_cancel`.
"""

import copy
import math
from typing import Any

import grpc

from semel._transport.call import TRY_SECONDS, Call, may_have_applied
from semel._transport.endpoint import Endpoint, error_from_status
from semel._transport.outbox import Outbox
from semel._transport.replicas import LazyChannel, Replica, Replicas
from semel._transport.stream import Answer, Stream
from semel.errors import SemelError, UnavailableError
from semel.v1 import idempotency_pb2 as pb

# In seconds. A try that was given less than this says nothing about its replica.
_SHORTEST_SILENCE = TRY_SECONDS / 8
# A stream younger than this is not replaced in the hope of a better server.
_SHORTEST_LIFE = 1.0
# Times are checked no more often than this, since a check looks at every call.
_CHECK_SPACING = 0.01
# Fewer calls than this gain less from going as two requests than the second one costs.
_FEWEST_TO_HALVE = 48


class Scheduler:
    """Every call that is not done is in the outbox or out on one stream."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.paused = False
        # When `check_times` is next needed.
        self.check_at = math.inf
        # Those whose thread has not ended.
        self.streams: dict[Stream, Replica] = {}
        self.finished: list[Call[Any]] = []
        self.to_open: list[tuple[Stream, LazyChannel]] = []
        self.to_write: list[tuple[Stream, bytes]] = []
        self.to_cancel: list[Stream] = []
        # Once this many calls have gathered, they leave without waiting for more.
        self.enough_to_send = math.inf
        self._outbox = Outbox()
        self._replicas = Replicas(endpoint)

    @property
    def load(self) -> int:
        return sum([stream.load for stream in self.streams])

    @property
    def has_ready(self) -> bool:
        return self._outbox.has_ready

    def add(self, call: Call[Any], now: float) -> None:
        self._outbox.put(call)
        if call.deadline < self.check_at or now + call.try_seconds < self.check_at:
            self.check_at = min(call.deadline, now + call.try_seconds)

    def send(self, now: float) -> None:
        """Puts what is ready on streams that can take it. Calls that overlap so share a request."""
        while self._outbox.has_ready and not self.paused and self._send_one(now):
            pass

    def connected(self, stream: Stream) -> None:
        """The stream has reached a server, and so may every request that was put on it."""
        stream.connected = True
        for call in stream.unsent:
            call.unheard = True
            if call.done:
                self.finished.append(call)
        stream.unsent.clear()

    def received(self, stream: Stream, response: pb.StreamResponse, now: float) -> None:
        stream.heard_at, stream.accepted = now, True
        load = stream.load if len(self.streams) == 1 else self.load
        self.enough_to_send = _enough_to_send(len(response.replies), load + len(self._outbox))
        failed = overloaded = False
        for call, answer in stream.answers(response):
            if isinstance(answer, SemelError):
                call.unheard |= may_have_applied(answer)
                if isinstance(answer, UnavailableError):
                    failed, overloaded = True, answer.reason == "OVERLOADED"
            self.settle(call, answer, now)
        if (replica := self.streams.get(stream)) is None:
            return
        if not failed:
            replica.answered(now)
        else:
            replica.failed(now)
            # Behind a name or a proxy, the next stream reaches another server.
            if not overloaded and now - stream.opened_at > _SHORTEST_LIFE:
                self._retire(stream)
        if stream.retired and not stream.calls:
            self.to_cancel.append(stream)

    def ended(self, stream: Stream, error: SemelError | None, now: float) -> None:
        """The stream's thread is about to end. None means that the server ended it with OK."""
        if stream not in self.streams:
            return
        if error is None and not stream.heard_at and now - stream.opened_at < _SHORTEST_LIFE:
            error = _unavailable("the server is shutting down")
        if error is not None and not stream.retired:
            self.streams[stream].failed(now)
        self._retire(stream)
        del self.streams[stream]
        for call in stream.take_all():
            call.unheard |= stream.connected and (error is None or may_have_applied(error))
            if error is None:
                self.add(call, now)
            else:
                # Each caller raises its own error, and may attach its own value to it.
                self.settle(call, copy.copy(error), now)

    def check_times(self, now: float) -> None:
        """Ends the tries and the pauses that are over."""
        outbox = self._outbox
        for stream, replica in list(self.streams.items()):
            silent = False
            for number, call in list(stream.calls.items()):
                if call.overdue_at <= now:
                    stream.take(number)
                    _unanswered(stream, call)
                    allowed = call.overdue_at - call.sent_at
                    silent |= stream.heard_at < call.sent_at and allowed > _SHORTEST_SILENCE
                    self.settle(call, _timed_out(), now)
            if silent:
                replica.fell_silent(now)
            if silent or (stream.retired and not stream.calls):
                self._give_up(stream, now)
        for call in outbox.take_rested(now):
            self.add(call, now)
        for call in outbox.take_expired(now):
            self.settle(call, _timed_out(), now)
        tries = [call.overdue_at for stream in self.streams for call in stream.calls.values()]
        self.check_at = max(min([outbox.next_due(), *tries]), now + _CHECK_SPACING)

    def settle(self, call: Call[Any], answer: Answer, now: float) -> None:
        """Takes the end of a try."""
        if isinstance(answer, SemelError):
            due = call.refused(answer, now)
        else:
            due = call.answered(answer, now)
        if due is None:
            self.finish(call)
        elif due <= now:
            self.add(call, now)
        else:
            self.put_off(call, due)

    def put_off(self, call: Call[Any], due: float) -> None:
        self._outbox.put_later(call, due)
        self.check_at = min(self.check_at, due)

    def finish(self, call: Call[Any]) -> None:
        call.done = True
        self.finished.append(call)

    def give_up_streams(self, now: float, *, disconnect: bool) -> None:
        """The calls on them are sent again."""
        for stream in list(self.streams):
            self._give_up(stream, now)
        for replica in self._replicas.all if disconnect else ():
            replica.disconnect()

    def give_up_background(self) -> None:
        """Ends the client's own calls. Call it once no stream is left."""
        for call in self._outbox.take_background():
            call.give_up()
            self.finish(call)

    def _send_one(self, now: float) -> bool:
        replicas = self._replicas.in_order(now)
        # While one stream is known to work, no call waits for another to connect.
        proven = len(replicas) > 1 and any(r.stream and r.stream.accepted for r in replicas)
        for replica in replicas:
            stream = replica.stream or self._open(replica, now)
            if stream.writing or (proven and not stream.accepted):
                continue
            if calls := self._outbox.take(stream.load):
                return self._put(calls, stream, replica, now)
        return False

    def _put(self, calls: list[Call[Any]], stream: Stream, replica: Replica, now: float) -> bool:
        timely = [call for call in calls if call.deadline > now]
        if len(timely) < len(calls):
            for call in calls:
                if call.deadline <= now:
                    self.settle(call, _timed_out(), now)
        if timely:
            self.to_write.append((stream, stream.put(timely, now)))
            self.check_at = min(self.check_at, *[call.overdue_at for call in timely])
            self._replicas.used(replica)
            self.enough_to_send = math.inf
        return True

    def _open(self, replica: Replica, now: float) -> Stream:
        stream = replica.stream = Stream(now)
        self.streams[stream] = replica
        self.to_open.append((stream, replica.connection(now)))
        return stream

    def _retire(self, stream: Stream) -> None:
        if not stream.retired:
            stream.retired = True
            self.streams[stream].stream = None

    def _give_up(self, stream: Stream, now: float) -> None:
        self._retire(stream)
        self.to_cancel.append(stream)
        for call in stream.take_all():
            _unanswered(stream, call)
            self.add(call, now)


def _unanswered(stream: Stream, call: Call[Any]) -> None:
    """The client stops waiting for a try, while its stream has not ended."""
    if stream.connected:
        call.unheard = True
    elif call.if_unheard:
        stream.unsent.append(call)


def _enough_to_send(answered: int, outstanding: int) -> float:
    """How many calls should leave without waiting for the other callers that were just answered.

    Callers that are all answered at once leave the server idle until they call again. So a lone
    one does not wait, and half of a crowd goes ahead: the server then works on one half while
    the client works on the other.
    """
    if answered < outstanding:
        return math.inf
    if answered >= _FEWEST_TO_HALVE:
        return answered // 2
    return 1 if answered == 1 else math.inf


def _unavailable(cause: str) -> SemelError:
    return error_from_status(grpc.StatusCode.UNAVAILABLE.value[0], "", cause)


def _timed_out() -> SemelError:
    return error_from_status(grpc.StatusCode.DEADLINE_EXCEEDED.value[0], "", "no reply came")
