"""Two empty RPCs, which is the least that a first call could cost through unary grpcio."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from benchmarks.drivers import Driver
from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from semel_server.loadgen import Ledger


@asynccontextmanager
async def tasks(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    async with grpc.aio.insecure_channel(address) as channel:
        stub = IdempotencyServiceStub(channel)

        async def step() -> None:
            await stub.Claim(pb.ClaimRequest())
            await stub.Complete(pb.CompleteRequest())

        yield Driver(step, units=2, protected=False)


@asynccontextmanager
async def threads(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    with grpc.insecure_channel(address) as channel:
        stub = IdempotencyServiceStub(channel)

        def step() -> None:
            stub.Claim(pb.ClaimRequest())
            stub.Complete(pb.CompleteRequest())

        yield Driver(step, units=2, protected=False)
