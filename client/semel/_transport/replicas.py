"""The channels to a service, and which one the next try takes."""

import sys
import threading
import time
from typing import Any

import grpc
from grpc.experimental.gevent import init_gevent

from semel._transport.endpoint import Endpoint
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub

_FIRST_REST = 1.0
_LONGEST_REST = 30.0


class ReplicaChannel:
    """An open channel, and the number of calls on it."""

    def __init__(self, endpoint: Endpoint, target: str) -> None:
        # Where threads are greenlets, a call that blocked would stop the renewal of every lease.
        monkey = sys.modules.get("gevent.monkey")
        if monkey and monkey.is_module_patched("threading"):
            init_gevent()
        self.target = target
        self.channel = endpoint.open(target)
        self.opened_at = time.monotonic()
        self.calls = 0
        stub = IdempotencyServiceStub(self.channel)
        self.methods: dict[str, Any] = {
            "claim": stub.Claim,
            "complete": stub.Complete,
            "fail": stub.Fail,
            "lookup": stub.Lookup,
            "renew": stub.Renew,
            "batch": stub.Batch,
        }


class Replicas:
    """Takes the endpoint's targets in turn, passing over those that failed lately."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._targets = endpoint.targets
        self._lock = threading.Lock()
        self._turn = 0
        self._links: dict[str, ReplicaChannel] = {}
        self._retired: list[ReplicaChannel] = []
        self._resting: dict[str, tuple[float, float]] = {}  # target: (until, for how long)

    def acquire(self) -> ReplicaChannel:
        with self._lock:
            if self._retired:
                self._close_retired()
            target = self._next_target()
            link = self._links.get(target)
            if link is None:
                link = self._links[target] = ReplicaChannel(self._endpoint, target)
            link.calls += 1
            return link

    def release(self, link: ReplicaChannel, *, failed: bool, stalled: bool) -> None:
        """`failed`: the try is worth repeating elsewhere. `stalled`: it ran out its full time."""
        with self._lock:
            link.calls -= 1
            if not failed:
                self._resting.pop(link.target, None)
                return
            if self._links.get(link.target) is not link:
                return
            now = time.monotonic()
            until, rest = self._resting.get(link.target, (0.0, _FIRST_REST / 2))
            if until <= now:
                rest = _LONGEST_REST if stalled else min(rest * 2, _LONGEST_REST)
                self._resting[link.target] = (now + rest, rest)
            # round_robin keeps using a frozen replica until keepalive notices. A new channel
            # uses only those that complete a handshake. It also reads rotated certificates.
            if stalled or (self._endpoint.secure and now - link.opened_at > _LONGEST_REST):
                self._retired.append(self._links.pop(link.target))

    def abandon(self, link: ReplicaChannel) -> None:
        """In place of `release`. The link is neither used again nor closed, as either may hang."""
        with self._lock:
            if self._links.get(link.target) is link:
                del self._links[link.target]

    def close(self) -> None:
        with self._lock:
            self._retired.extend(self._links.values())
            self._links.clear()
            self._close_retired()

    @property
    def closed(self) -> bool:
        return not self._links

    def _next_target(self) -> str:
        for _ in self._targets:
            self._turn = (self._turn + 1) % len(self._targets)
            target = self._targets[self._turn]
            if target not in self._resting or self._resting[target][0] <= time.monotonic():
                return target
        self._turn = (self._turn + 1) % len(self._targets)
        return self._targets[self._turn]

    def _close_retired(self) -> None:
        idle: list[grpc.Channel] = [link.channel for link in self._retired if not link.calls]
        self._retired = [link for link in self._retired if link.calls]
        for channel in idle:
            channel.close()
