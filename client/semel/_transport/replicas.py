"""The ways to a service, and which one the next request takes."""

import random
import sys
import threading

import grpc
from grpc.experimental.gevent import init_gevent

from semel._transport.endpoint import Endpoint
from semel._transport.grpc_stream import open_channel
from semel._transport.stream import Stream

# In seconds: how long a replica is passed over after a failure. Each further one doubles it.
_FIRST_REST = 1.0
_LONGEST_REST = 30.0
# A lone caller sends this many requests to one replica, which remembers its grants and so saves a
# read for each.
_REQUESTS_IN_A_TURN = 8


class LazyChannel:
    """A channel, which the first stream to need it opens. gRPC closes it when it is let go."""

    def __init__(self, endpoint: Endpoint, target: str, now: float) -> None:
        self.made_at = now
        self._endpoint = endpoint
        self._target = target
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None

    def channel(self) -> grpc.Channel:
        with self._lock:
            if self._channel is None:
                # Where threads are greenlets, one that blocked in gRPC would stop them all.
                monkey = sys.modules.get("gevent.monkey")
                if monkey and monkey.is_module_patched("threading"):
                    init_gevent()
                self._channel = open_channel(self._endpoint, self._target)
            return self._channel


class Replica:
    """One address, and the stream that is open to it. Behind a name there may be many servers."""

    def __init__(self, endpoint: Endpoint, target: str) -> None:
        self.stream: Stream | None = None
        self.rests_until = 0.0
        self._endpoint = endpoint
        self._target = target
        self._rest = 0.0
        self._connection: LazyChannel | None = None

    def connection(self, now: float) -> LazyChannel:
        if self._connection is None:
            self._connection = LazyChannel(self._endpoint, self._target, now)
        return self._connection

    def disconnect(self) -> None:
        self._connection = None

    def answered(self, now: float) -> None:
        if self._rest and now >= self.rests_until:
            self._rest = 0.0

    def failed(self, now: float) -> None:
        if self.rests_until <= now:
            self._rest = min(self._rest * 2 or _FIRST_REST, _LONGEST_REST)
            self.rests_until = now + self._rest
        # A new channel reads rotated certificates.
        connection = self._connection
        if self._endpoint.secure and connection and now - connection.made_at > _LONGEST_REST:
            self.disconnect()

    def fell_silent(self, now: float) -> None:
        self._rest = _LONGEST_REST
        self.rests_until = now + _LONGEST_REST
        # round_robin keeps using a frozen server until keepalive notices. A new channel uses only
        # those that complete a handshake.
        self.disconnect()


class Replicas:
    """Takes the replicas in turn, passing over those that failed lately."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.all = [Replica(endpoint, target) for target in endpoint.stream_targets]
        self._turn = random.randrange(len(self.all))
        self._requests = 0

    def in_order(self, now: float) -> list[Replica]:
        """The replicas that the next request may take, best first."""
        replicas = self.all
        if len(replicas) == 1:
            return replicas
        stream = replicas[self._turn].stream
        stays = stream and not stream.load and self._requests < _REQUESTS_IN_A_TURN
        start = self._turn + (0 if stays else 1)
        ordered = replicas[start:] + replicas[:start]
        return [replica for replica in ordered if replica.rests_until <= now] or ordered

    def used(self, replica: Replica) -> None:
        turn = self.all.index(replica)
        self._requests = self._requests + 1 if turn == self._turn else 1
        self._turn = turn
