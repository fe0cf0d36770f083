"""Loads that once took a server's memory or its processor, each against a server of its own.

Run as a script, it reports the server's peak memory at full size, and at ten times the callers.
`test_memory.py` runs small versions.
"""

import argparse
import asyncio
import os
import re
import sys
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import uvloop

import semel
from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.faults.flood import call_headers, connect
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.server import SemelServer
from tests.support.waiting import eventually_async

# The limit is the one that the manifests give a container.
CONFIG = 'memory_limit = "512Mi"\n[namespaces.quiet]\n'
MIB = 1024 * 1024
MOST_MEMORY = 400 * MIB
# More large replies than one connection is ever given at once.
_MOST_HELD = 64
_RESULT = semel.Result(body=bytes(MIB))
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def peak_memory(server: SemelServer) -> int:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


def _gauge(server: SemelServer, name: str) -> float:
    return float(re.findall(rf"^{name} (\S+)$", server.get("/metrics")[1], re.MULTILINE)[0])


async def _until_parked(server: SemelServer, calls: Callable[[], int]) -> None:
    async def parked() -> bool:
        return await asyncio.to_thread(_gauge, server, "semel_parked") >= calls()

    await eventually_async(parked, 120)


@asynccontextmanager
async def _large_result(server: SemelServer) -> AsyncIterator[pb.ClaimRequest]:
    """A Claim that replays 1 MiB. Afterwards, another caller must still be able to get it."""
    key = uuid.uuid4().hex
    async with semel.AsyncClient(server.address, timeout=60) as client:
        await client.complete(
            key, (await client.claim(key, scope="", fingerprint="f")).token, _RESULT
        )
        yield pb.ClaimRequest(key=key, fingerprint="f")
        assert (await client.claim(key, scope="", fingerprint="f")).result == _RESULT


async def waiters(server: SemelServer, callers: int) -> Counter[str]:
    """Calls of their own wait for a result of 1 MiB, and read it."""
    key, endings = uuid.uuid4().hex, Counter[str]()
    request = pb.ClaimRequest(key=key, fingerprint="f", wait={"seconds": 60}).SerializeToString()
    connections = [await connect(server.address) for _ in range(10)]

    def note(reply: bytes | str) -> None:
        endings[reply if isinstance(reply, str) else "replay" if len(reply) > MIB else "busy"] += 1

    async with semel.AsyncClient(server.address, timeout=60) as client:
        token = (await client.claim(key, scope="", fingerprint="f", lease=600)).token
        for sent in range(1, callers + 1):
            connections[sent % 10].call(call_headers("Claim", 120), request, note)
            if sent % 1000 == 0 or sent == callers:
                await eventually_async(
                    lambda n=sent: _gauge(server, "semel_parked") + endings.total() >= n, 60
                )
        await client.complete(key, token, _RESULT)
    await eventually_async(lambda: endings.total() == callers, 120)
    for connection in connections:
        connection.close()
    return endings


async def replays(server: SemelServer, callers: int, rounds: int = 5) -> Counter[str]:
    """Callers, each with a result of 1 MB of its own, ask for it at the same moment."""
    results = {uuid.uuid4().hex: os.urandom(1_000_000) for _ in range(callers)}
    endings = Counter[str]()
    async with semel.AsyncClient(server.address, timeout=120) as client:

        async def replay(key: str) -> None:
            found = (await client.claim(key, scope="", fingerprint="f")).result
            endings["replay" if found and found.body == results[key] else "wrong"] += 1

        for key, body in results.items():
            grant = await client.claim(key, scope="", fingerprint="f")
            await client.complete(key, grant.token, semel.Result(body=body))
        for _ in range(rounds):
            await asyncio.gather(*map(replay, results))
    return endings


async def unread_calls(server: SemelServer, callers: int) -> Counter[str]:
    """One connection asks for a result of 1 MiB again and again, and reads nothing."""
    async with _large_result(server) as claim:
        connection = await connect(server.address)
        connection.stop_reading()
        endings = Counter[bytes | str]()
        for _ in range(callers):
            headers = call_headers("Claim", 120)
            connection.call(headers, claim.SerializeToString(), lambda r: endings.update([r]))
        await _until_parked(server, lambda: callers - endings.total() - _MOST_HELD)
    connection.close()
    return Counter(unread=callers - endings.total()) + Counter(map(str, endings.elements()))


async def unread_stream(server: SemelServer, callers: int) -> Counter[str]:
    """The same, on a stream."""
    async with (
        grpc.aio.insecure_channel(server.address, _OPTIONS) as channel,
        _large_result(server) as claim,
    ):
        entry = pb.StreamOperation(operation=pb.Operation(claim=claim))
        requests = [pb.StreamRequest(operations=[entry] * 100)] * (callers // 100)
        call = IdempotencyServiceStub(channel).Stream(iter(requests))
        await _until_parked(server, lambda: 50)
        # How much more it takes depends on the server, so there is nothing to wait for.
        await asyncio.sleep(callers / 1000)
    call.cancel()
    return Counter(unread=callers)


async def queued_requests(server: SemelServer, callers: int) -> Counter[str]:
    """Claims that each fill a flow-control window arrive far faster than the server takes them."""
    connections = [await connect(server.address) for _ in range(20)]
    request = pb.ClaimRequest(key="k", json_payload=f'"{"x" * 60_000}"').SerializeToString()
    endings = Counter[str]()

    def note(reply: bytes | str) -> None:
        endings[reply if isinstance(reply, str) else "answer"] += 1

    for sent in range(callers):
        connections[sent % 20].call(call_headers("Claim", 120), request, note)
    await eventually_async(lambda: endings.total() == callers, 120)
    for connection in connections:
        connection.close()
    return endings


async def slowest_beside_json(server: SemelServer, claims: int, size: int) -> float:
    """The seconds that another namespace's slowest Claim takes during a flood of JSON.

    It is unary, and so waits in gRPC's queue behind the whole flood. One on a stream would not.
    """
    payload = "[" + "1.5," * (size // 4 - 1) + "1]"
    own_connection = [*_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
    async with (
        grpc.aio.insecure_channel(server.address, _OPTIONS) as channel,
        grpc.aio.insecure_channel(server.address, own_connection) as quiet,
    ):
        await quiet.channel_ready()
        send = IdempotencyServiceStub(channel).Claim
        calls = [send(pb.ClaimRequest(key=str(n), json_payload=payload)) for n in range(claims)]
        flood, slowest = asyncio.gather(*(call.code() for call in calls)), 0.0
        while not flood.done():
            started = time.monotonic()
            request = {"namespace": "quiet", "key": uuid.uuid4().hex, "json_payload": "[10]"}
            await IdempotencyServiceStub(quiet).Claim(pb.ClaimRequest(**request))
            slowest = max(slowest, time.monotonic() - started)
    return slowest


CASES: dict[str, tuple[Callable[[SemelServer, int], Awaitable[Counter[str]]], int]] = {
    "waiters": (waiters, 3000),
    "replays": (replays, 200),
    "unread-calls": (unread_calls, 1500),
    "unread-stream": (unread_stream, 1500),
    "queued-requests": (queued_requests, 1500),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.faults.memory", description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[*CASES, "json"], choices=[*CASES, "json"])
    parser.add_argument("--factors", nargs="+", type=int, default=[1, 10])
    arguments = parser.parse_args()
    peaks = []
    with Postgres() as postgres, Redis() as redis:
        for name, factor in [(n, f) for n in arguments.cases for f in arguments.factors]:
            with SemelServer(postgres.create_database(), redis.url, config=CONFIG) as server:
                if name == "json":
                    loads = [(30 * factor, MIB), (300 * factor, 64_000)]
                    times = [uvloop.run(slowest_beside_json(server, *load)) for load in loads]
                    outcome = f"the other namespace waited {times[0]:.2f} and {times[1]:.2f} s"
                else:
                    load, callers = CASES[name]
                    outcome = str(dict(uvloop.run(load(server, callers * factor))))
                peaks.append(peak_memory(server))
                print(f"{name} x{factor}: {peaks[-1] / MIB:.0f} MiB at most; {outcome}", flush=True)
    return int(max(peaks) > MOST_MEMORY)


if __name__ == "__main__":
    sys.exit(main())
