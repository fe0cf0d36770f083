"""Requests that are still arriving. Each of these stalls before its first byte."""

import asyncio

import grpc
import pytest

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from semel_server.app.server import Server
from semel_server.config import Config
from semel_server.rpc import intake as limits
from semel_server.service.access import token_digest
from tests.support.patient import patient_timings
from tests.support.waiting import eventually_async

OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
TOKEN = [("authorization", "Bearer secret")]


@pytest.fixture
async def server(tmp_path):
    caller = {"token_sha256": [token_digest("secret")], "namespaces": ["default"], "role": "write"}
    config = Config(
        listen="127.0.0.1:0",
        ops_listen="127.0.0.1:0",
        store=f"sqlite:///{tmp_path}/semel.db",
        callers={"shop": caller},
    )
    async with Server(config, patient_timings()) as server:
        yield server


@pytest.fixture
async def channel(server):
    async with grpc.aio.insecure_channel(server.address, OPTIONS) as channel:
        yield channel


def stalled_claim(channel, go, key="k", metadata=TOKEN):
    async def request():
        await go.wait()
        yield pb.ClaimRequest(key=key, fingerprint="f").SerializeToString()

    send = channel.stream_unary("/semel.v1.IdempotencyService/Claim")
    return send(request(), metadata=metadata, timeout=120)


async def test_a_connection_that_stalls_is_bounded_and_holds_up_only_itself(
    server, channel, monkeypatch
):
    monkeypatch.setattr(limits, "MOST_WAITING", 5)
    intake, go = server.intake, asyncio.Event()
    calls = [stalled_claim(channel, go, f"k{n}") for n in range(limits.MOST_READING + 5)]
    await eventually_async(lambda: (intake.reading, intake.waiting) == (limits.MOST_READING, 5))

    assert await stalled_claim(channel, go).code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    async with grpc.aio.insecure_channel(server.address, OPTIONS) as other:
        request = pb.ClaimRequest(key="other", fingerprint="f")
        grant = await IdempotencyServiceStub(other).Claim(request, metadata=TOKEN, timeout=60)
    assert grant.outcome == pb.OUTCOME_ACQUIRED

    go.set()
    outcomes = {pb.ClaimResponse.FromString(await call).outcome for call in calls}
    assert outcomes == {pb.OUTCOME_ACQUIRED}


async def test_calls_that_end_before_their_request_leave_nothing_behind(server, channel):
    intake = server.intake
    calls = [stalled_claim(channel, asyncio.Event()) for _ in range(limits.MOST_READING + 5)]
    await eventually_async(lambda: intake.waiting == 5)
    for call in calls:
        call.cancel()
    await eventually_async(lambda: intake.reading == intake.waiting == 0)
    assert not any(server.recorder.refusals.values())


async def test_a_caller_without_a_token_is_refused_before_its_request_is_read(channel):
    call = stalled_claim(channel, asyncio.Event(), metadata=())
    assert await call.code() is grpc.StatusCode.UNAUTHENTICATED
