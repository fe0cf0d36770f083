"""A server with more work than it can do. Speed is measured by `tests.faults.overload`."""

import asyncio
import gc
import sys
import threading
import uuid
from collections import Counter

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from semel_server.app.server import Server
from semel_server.config import Config
from semel_server.core.limits import MIB, SECOND
from semel_server.service import admission as limits
from semel_server.service.jobs import Job
from semel_server.stores.sqlite import SqliteStore
from tests.faults.flood import call_headers, connect
from tests.support.patient import patient_timings
from tests.support.server import http_get
from tests.support.waiting import eventually_async

OPTIONS = [("grpc.enable_http_proxy", 0)]
SHARE = limits.CAPACITY // 2


class GatedStore(SqliteStore):
    """Its writes wait while the gate is shut."""

    def __init__(self, path, timings):
        super().__init__(path, timings)
        self.gate = asyncio.Event()
        self.gate.set()

    async def write(self, *arguments):
        await self.gate.wait()
        return await super().write(*arguments)


def config(path, **settings):
    return Config(
        listen="127.0.0.1:0",
        ops_listen="127.0.0.1:0",
        store=f"sqlite:///{path}/semel.db",
        namespaces={"loud": {"lease": "1h"}, "quiet": {}},
        **settings,
    )


@pytest.fixture
async def store(tmp_path):
    return GatedStore(str(tmp_path / "semel.db"), patient_timings())


@pytest.fixture
async def server(tmp_path, store):
    settings = config(tmp_path)
    async with Server(settings, patient_timings(), {settings.store: store}) as server:
        yield server
        store.gate.set()


@pytest.fixture
async def channel(server):
    async with grpc.aio.insecure_channel(server.address, OPTIONS) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return IdempotencyServiceStub(channel)


def claim(namespace="loud", **fields):
    fields = {"key": uuid.uuid4().hex, "fingerprint": "f", **fields}
    return pb.ClaimRequest(namespace=namespace, **fields)


def claims(count, **fields):
    return pb.BatchRequest(operations=[pb.Operation(claim=claim(**fields)) for _ in range(count)])


async def own(stub):
    """The fields that name a new key and prove its ownership."""
    request = claim()
    return {"namespace": "loud", "key": request.key, "token": (await stub.Claim(request)).token}


async def in_flight(server, units):
    admission = server.dispatcher.admission
    await eventually_async(lambda: admission.in_flight == units, 120, what=f"{units} in flight")


async def fill_share(server, store, stub):
    """Stall the store with all the Claims that one namespace may have. Returns their calls."""
    store.gate.clear()
    calls = [stub.Batch(claims(512)) for _ in range(SHARE // 512)]
    await in_flight(server, SHARE)
    return calls


async def assert_shed(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert caught.value.details().startswith("OVERLOADED: ")


async def test_too_many_claims_are_shed_and_leave_no_record(server, store, stub):
    admitted = await fill_share(server, store, stub)
    surplus = claim()

    await assert_shed(stub.Claim(surplus))
    await assert_shed(stub.Batch(claims(10)))

    store.gate.set()
    replies = [reply for response in await asyncio.gather(*admitted) for reply in response.replies]
    assert Counter(reply.claim.outcome for reply in replies) == {pb.OUTCOME_ACQUIRED: SHARE}
    again = await stub.Claim(surplus)
    assert (again.outcome, again.attempt) == (pb.OUTCOME_ACQUIRED, 1)


async def test_too_many_bytes_are_shed(server, store, stub):
    cost = 1 + MIB // limits.BYTES_PER_UNIT
    fitting = -(-limits.CAPACITY // cost)
    result = pb.Result(body=bytes(MIB))
    completes = [pb.CompleteRequest(**await own(stub), result=result) for _ in range(fitting + 1)]
    store.gate.clear()
    admitted = [stub.Complete(request) for request in completes[:-1]]
    await in_flight(server, fitting * cost)

    await assert_shed(stub.Complete(completes[-1]))

    store.gate.set()
    await asyncio.gather(*admitted)
    await stub.Complete(completes[-1])


async def test_owners_are_served_while_claims_are_shed(server, store, stub):
    renewing, completing, batching = [await own(stub) for _ in range(3)]
    admitted = await fill_share(server, store, stub)
    mixed = claims(1)
    mixed.operations.add(complete=pb.CompleteRequest(**batching))

    admitted += [
        stub.Renew(pb.RenewRequest(**renewing)),
        stub.Complete(pb.CompleteRequest(**completing)),
        stub.Batch(mixed),
    ]
    await in_flight(server, SHARE + 3)

    store.gate.set()
    shed, served = (await asyncio.gather(*admitted))[-1].replies
    assert (shed.error.code, shed.error.reason) == (8, "OVERLOADED")
    assert served.HasField("complete")


async def test_one_namespace_cannot_starve_another(server, store, stub):
    admitted = await fill_share(server, store, stub)
    await assert_shed(stub.Claim(claim("loud")))

    admitted.append(stub.Batch(claims(1000, namespace="quiet")))
    await in_flight(server, SHARE + 1000)

    store.gate.set()
    quiet = (await asyncio.gather(*admitted))[-1]
    assert {reply.claim.outcome for reply in quiet.replies} == {pb.OUTCOME_ACQUIRED}


async def test_probes_are_answered_while_shedding(server, store, stub, channel):
    admitted = await fill_share(server, store, stub)

    for path in ("/healthz", "/readyz"):
        assert (await asyncio.to_thread(http_get, server.ops_address, path))[0] == 200
    health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING

    store.gate.set()
    await asyncio.gather(*admitted)


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "mutual TLS"])
async def test_a_queue_inside_grpc_is_shed(tmp_path, certificates, timings, tls):
    """Invalid Claims are never in progress, so only the queue can be the cause."""
    timings.backlog_delay = 0
    files = {
        "tls_cert": certificates.server.cert,
        "tls_key": certificates.server.key,
        "tls_client_ca": certificates.ca,
    }
    keys = (certificates.ca, certificates.client.key, certificates.client.cert)
    credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in keys))
    flood = claims(1000, key="")

    async with (
        Server(config(tmp_path, **(files if tls else {})), timings) as server,
        grpc.aio.secure_channel(server.address, credentials, OPTIONS)
        if tls
        else grpc.aio.insecure_channel(server.address, OPTIONS) as channel,
    ):
        stub = IdempotencyServiceStub(channel)

        async def sheds():
            codes = [await call.code() for call in [stub.Batch(flood) for _ in range(60)]]
            return grpc.StatusCode.RESOURCE_EXHAUSTED in codes

        await eventually_async(sheds, 120)
        grant = await eventually_async(lambda: stub.Claim(claim()), ignoring=grpc.RpcError)
        assert grant.outcome == pb.OUTCOME_ACQUIRED


async def test_tls_needs_no_writable_directory(tmp_path, certificates, timings, monkeypatch):
    monkeypatch.setattr("semel_server.rpc.backlog_marker._SHARED_MEMORY", str(tmp_path / "none"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "none"))
    settings = config(tmp_path, tls_cert=certificates.server.cert, tls_key=certificates.server.key)
    credentials = grpc.ssl_channel_credentials(certificates.ca.read_bytes())
    async with (
        Server(settings, timings) as server,
        grpc.aio.secure_channel(server.address, credentials, OPTIONS) as channel,
    ):
        stub = IdempotencyServiceStub(channel)
        grant = await eventually_async(lambda: stub.Claim(claim()), ignoring=grpc.RpcError)
        assert grant.outcome == pb.OUTCOME_ACQUIRED


async def test_an_owner_does_not_queue_behind_a_flood_of_claims(server, stub, monkeypatch):
    complete = pb.CompleteRequest(**await own(stub)).SerializeToString()
    start, order, queued, over = server.dispatcher.start, [], threading.Event(), threading.Event()

    def note(jobs, *arguments, **options):
        order.append(jobs[0].kind)
        start(jobs, *arguments, **options)

    async def flood():
        connection = await connect(server.address)
        for _ in range(2000):
            connection.call(call_headers("Claim", 60), claim().SerializeToString(), len)
        connection.call(call_headers("Complete", 60), complete, len)
        await connection.until_received()
        queued.set()
        await asyncio.to_thread(over.wait, 120)
        connection.close()

    monkeypatch.setattr(server.dispatcher, "start", note)
    flooding = asyncio.get_running_loop().run_in_executor(None, asyncio.run, flood())
    # This blocks the server's loop too, so every call is queued before the first is taken.
    assert queued.wait(60)
    await eventually_async(lambda: "complete" in order, 60)
    over.set()
    await flooding
    assert order.index("complete") < 1000


def traces(server):
    """What a call could leave behind."""
    gc.collect()
    return Counter(
        in_flight=server.dispatcher.admission.in_flight,
        parked=server.dispatcher.admission.parked,
        waiters=len(server.engines[0].waiters),
        tasks=len(asyncio.all_tasks()),
        # The collector does not track jobs, but each one refers to its class.
        jobs=sys.getrefcount(Job),
    )


async def assert_nothing_left(server, before):
    async def clean():
        await asyncio.sleep(0.2)
        assert traces(server) <= before
        return True

    await eventually_async(clean, 60, ignoring=AssertionError)


async def test_thousands_of_waiters_leave_nothing_behind(server, stub, monkeypatch):
    # On a slow machine the first would otherwise give up before the last had arrived.
    monkeypatch.setattr("semel_server.core.limits.MAX_WAIT", 280 * SECOND)
    owner = await own(stub)
    before = traces(server)
    staying, vanishing = await connect(server.address), await connect(server.address)
    admission, replies = server.dispatcher.admission, []
    headers = call_headers("Claim", 300)
    waiter = claim(key=owner["key"], wait={"seconds": 280}).SerializeToString()
    # A few at a time, since gRPC drops a call that has queued for 8 s.
    for parked in range(100, 2001, 100):
        for connection in [staying, vanishing] * 50:
            connection.call(headers, waiter, replies.append)
        await eventually_async(lambda n=parked: admission.parked == n, 60)

    vanishing.close()
    await eventually_async(lambda: admission.parked == 1000, 60)
    await stub.Complete(pb.CompleteRequest(**owner, result=pb.Result(body=b"paid")))
    await eventually_async(lambda: len(replies) == 1000, 60)
    staying.close()

    assert {pb.ClaimResponse.FromString(reply).result.body for reply in replies} == {b"paid"}
    await assert_nothing_left(server, before)


async def test_callers_that_vanish_during_a_commit_leave_nothing_behind(server, store, stub):
    owner = await own(stub)
    before = traces(server)
    async with grpc.aio.insecure_channel(server.address, OPTIONS) as channel:
        leaving = IdempotencyServiceStub(channel)
        calls = await fill_share(server, store, leaving)
        calls.append(leaving.Complete(pb.CompleteRequest(**owner)))
        await in_flight(server, SHARE + 1)
    rpcs = server.recorder.rpcs
    await eventually_async(lambda: sum(n for (_, s), n in rpcs.items() if s != "OK") == len(calls))

    store.gate.set()

    await assert_nothing_left(server, before)
    record = await stub.Lookup(pb.LookupRequest(namespace="loud", key=owner["key"]))
    assert record.state == pb.STATE_COMPLETED
