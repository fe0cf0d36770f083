"""What goes over the wire, seen by a relay that stands between the client and the server."""

import asyncio
import threading

import grpc
import pytest
from opentelemetry import trace

import semel
from semel import Outcome, State
from tests.client.relay import Relay
from tests.support.waiting import eventually, eventually_async


@pytest.fixture
def relay(service, monkeypatch):
    # A try that a stall made late would be sent again, and counted twice.
    monkeypatch.setattr("semel._transport.call.Call.try_seconds", 60)
    with Relay(service.address) as relay:
        yield relay


def test_lone_calls_go_at_once_on_one_stream(make_side, relay, key):
    side = make_side(relay.address)
    side.complete(key, side.claim(key, scope="", fingerprint="f", wait=5).token)
    assert [entry.operation.WhichOneof("operation") for entry in relay.operations] == [
        "claim",
        "complete",
    ]
    assert (len(relay.requests), relay.streams) == (2, 1)


def test_a_closed_client_leaves_no_thread_and_can_be_used_again(service, key):
    before, client = set(threading.enumerate()), semel.Client(service.address)
    for _ in range(2):
        with client:
            assert client.lookup(key).state is State.ABSENT
        eventually(
            lambda: not [t for t in set(threading.enumerate()) - before if "semel" in t.name]
        )


def test_overlapping_calls_keep_their_own_errors(make_side, relay, key, threads):
    side = make_side(relay.address, timeout=60)
    barrier = threading.Barrier(64, action=relay.open.clear)

    def claim(number):
        barrier.wait()
        return side.claim(f"{key}-{number}" + "\n" * (number == 40), scope="", fingerprint="f")

    calls = [threads.submit(claim, number) for number in range(64)]
    eventually(lambda: len(relay.operations) >= 64)
    relay.open.set()
    assert isinstance(calls.pop(40).exception(), semel.InvalidArgumentError)
    assert {call.result().outcome for call in calls} == {Outcome.ACQUIRED}


async def test_one_turn_of_the_loop_makes_requests_of_1000_at_most(relay, key):
    async with semel.AsyncClient(relay.address, timeout=60) as client:
        records = await asyncio.gather(*(client.lookup(n, scope=key) for n in range(2300)))
    assert {record.state for record in records} == {State.ABSENT}
    assert max(len(request.operations) for request in relay.requests) == 1000


async def test_a_flood_queues_in_the_client_where_an_owner_passes_it(relay, key):
    async with semel.AsyncClient(relay.address, timeout=60) as client:
        grant = await client.claim(key, scope="", fingerprint="f")
        relay.open.clear()
        flood = asyncio.gather(*(client.lookup(n, scope=key) for n in range(3000)))
        await eventually_async(lambda: len(relay.operations) == 1001)
        completing = asyncio.ensure_future(client.complete(key, grant.token))
        await eventually_async(lambda: len(relay.operations) > 1001)
        assert [entry.operation.HasField("complete") for entry in relay.operations[1001:]] == [True]
        relay.open.set()
        await asyncio.gather(flood, completing)


async def test_each_call_keeps_its_own_deadline(relay, key):
    relay.open.clear()
    async with semel.AsyncClient(relay.address, timeout=60) as client:
        patient = asyncio.ensure_future(client.claim(key, scope="", fingerprint="f"))
        hurried = asyncio.ensure_future(client.lookup(key, timeout=0.2))
        with pytest.raises(semel.UnavailableError, match=r"0\.2 s"):
            await hurried
        assert not patient.done()
        relay.open.set()
        assert (await patient).outcome is Outcome.ACQUIRED


async def test_waiting_claims_hold_up_nobody_and_take_no_threads(service, key):
    async with semel.AsyncClient(service.address) as client:
        grant = await client.claim(key, scope="", fingerprint="f")
        threads_before = threading.active_count()
        waiting = asyncio.gather(
            *(client.claim(key, scope="", fingerprint="f", wait=50) for _ in range(200))
        )
        for number in range(50):
            await client.claim(number, scope=key, fingerprint="f")
        assert not waiting.done()
        assert threading.active_count() < threads_before + 3
        await client.complete(key, grant.token)
        assert {claim.outcome for claim in await waiting} == {Outcome.REPLAY}


def test_shed_calls_are_sent_again(make_side, relay, key):
    codes = grpc.StatusCode
    relay.refusals = [codes.CANCELLED, codes.RESOURCE_EXHAUSTED, codes.UNAVAILABLE]
    assert (
        make_side(relay.address).claim(key, scope="", fingerprint="f").outcome is Outcome.ACQUIRED
    )
    assert len(relay.requests) == 4
    assert len({entry.operation.claim.attempt_id for entry in relay.operations}) == 1


async def test_a_grant_for_a_cancelled_caller_is_given_back(relay, key):
    async with semel.AsyncClient(relay.address) as client:

        @client.idempotent("charge", key=lambda key: key, scope="", on_unknown="hold")
        async def charge(key: str) -> int:
            return semel.current().attempt

        async def released():
            return (await client.lookup(key, operation="charge")).state is State.FAILED

        relay.open.clear()
        task = asyncio.ensure_future(charge(key))
        await eventually_async(lambda: relay.requests)
        task.cancel()
        await asyncio.wait([task])
        relay.open.set()
        await eventually_async(released)
        assert await charge(key) == 2


async def test_each_call_carries_its_own_span(relay, key):
    async def lookup(span_id):
        state = trace.TraceState([("vendor", f"v{span_id}")])
        context = trace.SpanContext(0xAB, span_id, False, trace.TraceFlags(1), state)
        with trace.use_span(trace.NonRecordingSpan(context)):
            await client.lookup(key)

    async with semel.AsyncClient(relay.address) as client:
        await asyncio.gather(client.lookup(key), lookup(1), lookup(2))
    assert [(entry.traceparent, entry.tracestate) for entry in relay.operations] == [
        ("", ""),
        *[(f"00-{0xAB:032x}-{n:016x}-01", f"vendor=v{n}") for n in (1, 2)],
    ]


def test_a_proxy_that_resets_streams_loses_no_call(make_side, relay, key, threads):
    side = make_side(relay.address, timeout=60)
    token = side.claim(key, scope="", fingerprint="f").token
    relay.reset_streams()
    waiter = threads.submit(side.claim, key, scope="", fingerprint="f", wait=60)
    eventually(lambda: any(entry.operation.claim.wait.seconds for entry in relay.operations))
    relay.reset_streams()
    side.complete(key, token)
    assert waiter.result().outcome is Outcome.REPLAY
    assert relay.streams >= 3
