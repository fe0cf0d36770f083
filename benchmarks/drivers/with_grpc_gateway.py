"""The gateway in front of servers/grpc_handler.py, with the order that the HTTP one is sent."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from google.protobuf.struct_pb2 import Struct
from google.protobuf.wrappers_pb2 import StringValue

from benchmarks.drivers import AMOUNT, Driver
from semel_server.loadgen import Ledger


@asynccontextmanager
async def tasks(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    async with grpc.aio.insecure_channel(address) as channel:
        charge, count = (
            channel.unary_unary(
                f"/Payments/{name}", Struct.SerializeToString, StringValue.FromString
            )
            for name in ("Charge", "Runs")
        )

        async def step() -> None:
            key, _ = ledger.pick()
            order = Struct()
            order.update({"key": key, "amount": AMOUNT})
            ledger.check(key, (await charge(order, metadata=[("idempotency-key", key)])).value)

        async def runs() -> int:
            return int((await count(Struct())).value)

        yield Driver(step, runs=runs)
