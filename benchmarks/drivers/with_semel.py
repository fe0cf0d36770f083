"""Semel, through each way of calling it."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc

import semel
from benchmarks.drivers import AMOUNT, Driver, with_bare
from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from semel_server.loadgen import Ledger

BATCH = 500
_FINGERPRINT = "5e" * 32


@asynccontextmanager
async def tasks(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    async with semel.AsyncClient(address) as client:

        @client.idempotent("charge", key=lambda key: key, scope="", on_unknown="retry")
        async def charge(key: str, amount: int) -> str:
            return ledger.work(key)

        async def step() -> bool:
            key, retry = ledger.pick()
            ledger.check(key, await charge(key, AMOUNT))
            return retry

        yield Driver(step)


@asynccontextmanager
async def threads(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    with semel.Client(address) as client:

        @client.idempotent("charge", key=lambda key: key, scope="", on_unknown="retry")
        def charge(key: str, amount: int) -> str:
            return ledger.work(key)

        def step() -> None:
            key, _ = ledger.pick()
            ledger.check(key, charge(key, AMOUNT))

        yield Driver(step)


@asynccontextmanager
async def batches(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    async with semel.AsyncClient(address) as client:

        async def step() -> None:
            keys = [ledger.pick()[0] for _ in range(BATCH)]
            batch = client.batch()
            for key in keys:
                batch.claim(key, scope="charge", fingerprint=_FINGERPRINT)
            for key, claim in zip(keys, await batch.send(), strict=True):
                if isinstance(claim, semel.SemelError):
                    raise claim
                if claim.outcome is semel.Outcome.ACQUIRED:
                    result = semel.Result(body=f'"{ledger.work(key)}"'.encode())
                    batch.complete(key, claim.token, result, scope="charge")
                else:
                    ledger.check(key, claim.result.body[1:-1].decode())
            for answer in await batch.send():
                if isinstance(answer, semel.SemelError):
                    raise answer

        yield Driver(step, units=BATCH)


@asynccontextmanager
async def stubs(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    async with grpc.aio.insecure_channel(address) as channel:
        stub = IdempotencyServiceStub(channel)

        async def step() -> None:
            key, _ = ledger.pick()
            claim = await stub.Claim(
                pb.ClaimRequest(
                    scope="charge",
                    key=key,
                    fingerprint=_FINGERPRINT,
                    attempt_id=os.urandom(16).hex(),
                )
            )
            if claim.outcome == pb.OUTCOME_ACQUIRED:
                result = pb.Result(body=f'"{ledger.work(key)}"'.encode())
                await stub.Complete(
                    pb.CompleteRequest(scope="charge", key=key, token=claim.token, result=result)
                )
            else:
                ledger.check(key, claim.result.body[1:-1].decode())

        yield Driver(step, units=2)


@asynccontextmanager
async def http(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    async with with_bare.http(address, ledger) as driver:
        yield replace(driver, protected=True)
