"""What goes over the wire, seen by a relay that stands between the client and the server."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.sdk.trace import TracerProvider

import semel
from semel import Outcome, State
from semel._transport.endpoint import Endpoint
from semel.v1.idempotency_pb2 import BatchRequest
from tests.support.waiting import eventually, eventually_async


class Relay(grpc.GenericRpcHandler):
    def __init__(self, upstream):
        self.upstream = upstream
        self.sizes = []  # (method, operations)
        self.metadata = []
        self.open = threading.Event()
        self.open.set()
        self.refusals = []

    def service(self, details):
        def relay(request, context):
            method = details.method.rpartition("/")[2]
            size = len(BatchRequest.FromString(request).operations) if method == "Batch" else 1
            self.sizes.append((method, size))
            self.metadata.append(dict(details.invocation_metadata))
            self.open.wait()
            if self.refusals:
                context.abort(self.refusals.pop(), "not now")
            return self.upstream.unary_unary(details.method)(request)

        return grpc.unary_unary_rpc_method_handler(relay)


@pytest.fixture
def relay(service, monkeypatch):
    # A try that a stall made late would be sent again, and counted twice.
    monkeypatch.setattr("semel._transport.call.Call.try_seconds", 60)
    with Endpoint(service.address).open() as upstream:
        relay = Relay(upstream)
        server = grpc.server(ThreadPoolExecutor(64), [relay])
        relay.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield relay
        relay.open.set()
        server.stop(0).wait()


def test_lone_calls_are_unary(make_side, relay, key):
    side = make_side(relay.address)
    side.complete(key, side.claim(key, fingerprint="f", wait=5).token)
    assert relay.sizes == [("Claim", 1), ("Complete", 1)]


def test_a_lone_blocking_call_needs_no_other_thread(relay, key):
    before = set(threading.enumerate())
    with semel.Client(relay.address) as client:
        client.lookup(key)
        assert not [t for t in set(threading.enumerate()) - before if "semel" in t.name]


def test_overlapping_calls_share_rpcs_and_keep_their_own_errors(make_side, relay, key, threads):
    side = make_side(relay.address, timeout=60)
    barrier = threading.Barrier(64, action=relay.open.clear)

    def claim(number):
        barrier.wait()
        return side.claim(f"{key}-{number}" + "\n" * (number == 40), fingerprint="f")

    calls = [threads.submit(claim, number) for number in range(64)]
    eventually(lambda: sum(size for _, size in relay.sizes) >= 64)
    relay.open.set()
    assert isinstance(calls.pop(40).exception(), semel.InvalidArgumentError)
    assert {call.result().outcome for call in calls} == {Outcome.ACQUIRED}
    assert len(relay.sizes) < 48


async def test_one_turn_of_the_loop_makes_batches_of_1000_at_most(relay, key):
    async with semel.AsyncClient(relay.address, timeout=60) as client:
        records = await asyncio.gather(*(client.lookup(n, scope=key) for n in range(2300)))
    assert {record.state for record in records} == {State.ABSENT}
    assert max(size for _, size in relay.sizes) == 1000


async def test_each_call_keeps_its_own_deadline(relay, key):
    relay.open.clear()
    async with semel.AsyncClient(relay.address, timeout=60) as client:
        patient = asyncio.ensure_future(client.claim(key, fingerprint="f"))
        hurried = asyncio.ensure_future(client.lookup(key, timeout=0.2))
        with pytest.raises(semel.UnavailableError, match=r"0\.2 s"):
            await hurried
        assert not patient.done()
        relay.open.set()
        assert (await patient).outcome is Outcome.ACQUIRED


async def test_waiting_claims_hold_up_nobody_and_take_no_threads(service, key):
    async with semel.AsyncClient(service.address) as client:
        grant = await client.claim(key, fingerprint="f")
        threads_before = threading.active_count()
        waiting = asyncio.gather(*(client.claim(key, fingerprint="f", wait=50) for _ in range(200)))
        for number in range(50):
            await client.claim(number, scope=key, fingerprint="f")
        assert not waiting.done()
        assert threading.active_count() < threads_before + 25
        await client.complete(key, grant.token)
        assert {claim.outcome for claim in await waiting} == {Outcome.REPLAY}


def test_shed_calls_are_sent_again(make_side, relay, key):
    codes = grpc.StatusCode
    relay.refusals = [codes.CANCELLED, codes.RESOURCE_EXHAUSTED, codes.UNAVAILABLE]
    assert make_side(relay.address).claim(key, fingerprint="f").outcome is Outcome.ACQUIRED
    assert len(relay.sizes) == 4


async def test_a_grant_for_a_cancelled_caller_is_given_back(relay, key):
    async with semel.AsyncClient(relay.address) as client:

        @client.idempotent("charge", key=lambda key: key, on_unknown="hold")
        async def charge(key: str) -> int:
            return semel.current().attempt

        async def released():
            return (await client.lookup(key, operation="charge")).state is State.FAILED

        relay.open.clear()
        task = asyncio.ensure_future(charge(key))
        await eventually_async(lambda: relay.sizes)
        task.cancel()
        await asyncio.wait([task])
        relay.open.set()
        await eventually_async(released)
        assert await charge(key) == 2


async def test_the_active_span_is_sent(relay, key):
    async with semel.AsyncClient(relay.address) as client:
        await client.lookup(key)
        with TracerProvider().get_tracer("test").start_as_current_span("pay") as span:
            await client.lookup(key)
    ids = span.get_span_context()
    assert "traceparent" not in relay.metadata[0]
    assert relay.metadata[1]["traceparent"].startswith(
        f"00-{ids.trace_id:032x}-{ids.span_id:016x}-"
    )


async def test_mixed_deadlines_still_share_rpcs(relay, key):
    async with semel.AsyncClient(relay.address) as client:
        calls = [client.lookup(n, scope=key, timeout=20 if n % 2 else 60) for n in range(200)]
        await asyncio.gather(*calls)
    assert 2 <= len(relay.sizes) < 50
