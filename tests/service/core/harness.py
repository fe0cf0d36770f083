"""One key's calls over gRPC, and a store whose clock and timing a test can steer."""

import asyncio
import threading
import uuid
from concurrent.futures import Future
from contextlib import contextmanager

import grpc
import pytest
from google.protobuf.duration_pb2 import Duration
from google.rpc import error_details_pb2, status_pb2

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from semel_server.app.background import BackgroundServer
from semel_server.app.stores import store_urls
from semel_server.config import Config
from semel_server.core.errors import StoreError
from semel_server.core.record import record_id
from semel_server.engine.committer import MAX_GROUPS
from semel_server.stores import store_for
from tests.conftest import BACKENDS
from tests.support.patient import patient_timings
from tests.support.waiting import eventually

MINUTE, HOUR, DAY = 60, 3600, 86400
KIB, MIB = 1024, 1024 * 1024
DEADLINE = 60

RETRYABLE, FINAL = pb.FAILURE_KIND_RETRYABLE, pb.FAILURE_KIND_FINAL
UNKNOWN = pb.FAILURE_KIND_UNKNOWN

NAMESPACES = {
    "other": {},
    "holding": {"on_unknown": "hold"},
    "entities": {"retention": "forever"},
    "events": {"retention": "1h", "tombstone": "0s"},
    "sealed": {"retention": "1h", "tombstone": "forever"},
    "slow": {"lease": "5m"},
    "uncached": {"cache": "0s"},
}

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Refused(Exception):
    def __init__(self, code, reason, message):
        super().__init__(f"{code.name} {reason}: {message}")
        self.code, self.reason, self.message = code, reason, message

    @classmethod
    def of_rpc(cls, error):
        """Reads the ErrorInfo, which every error of the server's own must carry."""
        details = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin")
        if details is None:
            return error
        status = status_pb2.Status.FromString(details)
        info = error_details_pb2.ErrorInfo()
        assert status.details[0].Unpack(info)
        assert (info.domain, _CODES[status.code]) == ("semel", error.code())
        assert error.details().startswith(f"{info.reason}: ")
        return cls(error.code(), info.reason, error.details().removeprefix(f"{info.reason}: "))

    @classmethod
    def of_reply(cls, reply):
        return cls(_CODES[reply.error.code], reply.error.reason, reply.error.message)


@contextmanager
def refused(reason):
    with pytest.raises(Refused) as caught:
        yield caught
    assert caught.value.reason == reason, caught.value


def span(seconds):
    duration = Duration()
    duration.FromNanoseconds(round(seconds * 1e9))
    return duration


def seconds(message):
    """A Duration or a Timestamp."""
    return message.ToMicroseconds() / 1e6


def attempt_id():
    return uuid.uuid4().hex


def connect(address):
    # Without a pool of its own, a new channel would inherit an old one's reconnection backoff.
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, options)


def send(stub, operation, timeout=DEADLINE):
    """Send an Operation by itself, in the stub's way."""
    try:
        return begin(stub, operation, timeout).result()
    except grpc.RpcError as error:
        raise Refused.of_rpc(error) from None


def begin(stub, operation, timeout=DEADLINE):
    """As `send`, but returns a future."""
    kind = operation.WhichOneof("operation")
    request, way = getattr(operation, kind), getattr(stub, "way", "unary")
    if way == "stream":
        sent = pb.StreamOperation(id=7, operation=operation, timeout_ms=round(timeout * 1000))
        call = stub.Stream(iter([pb.StreamRequest(operations=[sent])]), timeout=timeout)
        return _Reply(call, lambda: next(call).replies[0].reply)
    if way == "batch" and not (kind in ("claim", "lookup") and request.HasField("wait")):
        call = stub.Batch.future(pb.BatchRequest(operations=[operation]), timeout=timeout)
        return _Reply(call, lambda: call.result().replies[0])
    return getattr(stub, kind.title()).future(request, timeout=timeout)


class _Reply(Future):
    """The one reply of a Batch or a stream, as a call of its own would have given it."""

    def __init__(self, call, read):
        super().__init__()
        self.cancel = call.cancel
        threading.Thread(target=self._await, args=[read], daemon=True).start()

    def _await(self, read):
        try:
            reply = read()
        except Exception as error:
            self.set_exception(error)
        else:
            if reply.HasField("error"):
                self.set_exception(Refused.of_reply(reply))
            else:
                self.set_result(getattr(reply, reply.WhichOneof("reply")))


def batch(stub, *operations):
    try:
        return list(stub.Batch(pb.BatchRequest(operations=operations), timeout=DEADLINE).replies)
    except grpc.RpcError as error:
        raise Refused.of_rpc(error) from None


class Operations:
    """Makes one key's operations. Spans may be given in seconds."""

    def __init__(self, namespace="", scope="", key=None):
        self.triple = {"namespace": namespace, "scope": scope, "key": key or uuid.uuid4().hex}
        self.id = record_id(namespace or "default", scope, self.triple["key"])

    def claim(self, **fields):
        payload = {} if "json_payload" in fields else {"fingerprint": "amount=10"}
        return self.make("claim", **(payload | fields))

    def complete(self, token, body=b"charged", **fields):
        return self.make("complete", **({"token": token, "result": {"body": body}} | fields))

    def fail(self, token, kind, **fields):
        return self.make("fail", token=token, kind=kind, **fields)

    def renew(self, token, **fields):
        return self.make("renew", token=token, **fields)

    def lookup(self, **fields):
        return self.make("lookup", **fields)

    def make(self, operation, /, **fields):
        for name in ("lease", "wait"):
            if isinstance(fields.get(name), int | float):
                fields[name] = span(fields[name])
        return pb.Operation(**{operation: self.triple | fields})


class Key(Operations):
    """Sends each operation at once. `op` makes them without sending."""

    def __init__(self, stub, namespace="", scope="", key=None):
        super().__init__(namespace, scope, key)
        self.stub = stub
        self.op = Operations(**self.triple)

    def make(self, operation, /, **fields):
        return send(self.stub, super().make(operation, **fields))

    def via(self, stub):
        return Key(stub, **self.triple)

    def acquire(self, **fields):
        grant = self.claim(**fields)
        assert grant.outcome == pb.OUTCOME_ACQUIRED, grant
        return grant.token

    def finish(self, body=b"charged", **fields):
        token = self.acquire(**fields)
        self.complete(token, body)
        return token

    def replay(self, **fields):
        answer = self.claim(**fields)
        assert answer.outcome == pb.OUTCOME_REPLAY, answer
        return answer.result.body


# For a test that counts one store's statements.
unsharded = pytest.mark.parametrize("backend", BACKENDS, indirect=True, scope="module")


class SteeredStore:
    """A real store that can be moved ahead in time, cut off, or paused before a write.

    Its reaper keeps to real time, so what a test sees after a jump was judged on reading.
    """

    __slots__ = ("__dict__", "_store")

    def __init__(self, store):
        self.ahead = 0
        self.down = False
        self.writes = []
        self.reads = []
        self.gate = asyncio.Event()
        self.gate.set()
        self._store = store

    def __getattr__(self, name):
        return getattr(self._store, name)

    def steering_too(self, store):
        """Wraps another store, which is steered together with this one."""
        other = SteeredStore(store)
        other.__dict__ = self.__dict__
        return other

    async def read(self, ids):
        self._check()
        self.reads.append(list(ids))
        page = await self._store.read(ids)
        return page._replace(now=page.now + self.ahead)

    async def write(self, writes, version, deadline, *rest):
        self._check()
        self.writes.append([write.id for write in writes])
        await self.gate.wait()
        now, lost = await self._store.write(writes, version, deadline - self.ahead, *rest)
        return now + self.ahead, lost

    async def due(self, limit):
        self._check()
        page = await self._store.due(limit)
        return page._replace(now=page.now + self.ahead)

    async def notes(self):
        self._check()
        now, notes = await self._store.notes()
        return now + self.ahead, notes

    def _check(self):
        if self.down:
            raise StoreError("cut off by the test")


class SteeredServer(BackgroundServer):
    def __init__(self, store, redis=None, namespaces=NAMESPACES, timings=None, shards=1):
        self.timings = timings or patient_timings()
        self.store = SteeredStore(store_for(store, self.timings))
        addresses = {"listen": "127.0.0.1:0", "ops_listen": "127.0.0.1:0"}
        if shards > 1:
            named = {"default": {}} | namespaces
            namespaces = {name: {**it, "shards": shards} for name, it in named.items()}
        config = Config(**addresses, store=store, redis=redis, namespaces=namespaces)
        stores, pools = {store: self.store}, {}
        for url in store_urls(config).keys() - {store} if shards > 1 else ():
            stores[url] = self.store.steering_too(store_for(url, self.timings, pools))
        super().__init__(config, stores, self.timings)

    def __enter__(self):
        super().__enter__()
        self.engine = self.server.engines[0]
        self.channel = connect(self.address)
        self.stub = IdempotencyServiceStub(self.channel)
        return self

    def __exit__(self, *exception):
        self.channel.close()
        super().__exit__(*exception)

    def advance(self, seconds):
        """Move the store's clock ahead."""

        async def jump():
            await asyncio.gather(*[it.link.refresh() for it in self.server.engines])
            self.store.ahead += round(seconds * 1e6)
            await asyncio.gather(*[it.link.refresh() for it in self.server.engines])

        self.call(jump())

    def run(self, function):
        """Call a function on the server's loop."""

        async def call():
            return function()

        return self.call(call())

    def parked(self):
        return self.run(lambda: sum(len(it.waiters) for it in self.server.engines))

    def in_flight(self):
        return self.server.dispatcher.admission.in_flight

    @contextmanager
    def caller_leaving(self):
        """Returns from the block once the server has noticed that one more caller has gone."""

        def present():
            return self.run(
                lambda: len(self.server.streams) - sum(self.server.recorder.rpcs.values())
            )

        before = present()
        yield
        eventually(lambda: present() < before)

    def engine_of(self, key):
        return self.server.routes[key.triple["namespace"] or "default"].shard_of(key.id).engine

    def row(self, key):
        """The key's stored version and bytes, or None."""
        return self.call(self.engine_of(key).link.store.read([key.id])).rows.get(key.id)

    @contextmanager
    def writes_paused(self):
        self.run(self.store.gate.clear)
        try:
            yield
        finally:
            self.run(self.store.gate.set)

    def occupy_every_group(self):
        """With writes paused, leave no room to start another statement. Returns those calls."""
        self.store.writes.clear()
        calls = []
        room = {shard.engine: MAX_GROUPS for shard in self.server.routes["default"].shards}
        while any(room.values()):
            key = Operations()
            if room[engine := self.engine_of(key)]:
                room[engine] -= 1
                calls.append(begin(self.stub, key.claim()))
                eventually(lambda: len(self.store.writes) == len(calls))
        return calls
