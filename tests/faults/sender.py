"""Sends requests over plain gRPC, alone, in a Batch or on a stream, and records every one."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc

from semel.v1 import idempotency_pb2 as pb
from semel.v1.admin_pb2_grpc import AdminServiceStub
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.faults.history import NO_ANSWER, Answer, Recorder, Request, Status
from tests.faults.messages import decode, decode_reply, decode_status, encode, encode_admin
from tests.faults.streams import Stream

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
# In seconds: how long a Batch collects operations.
LINGER = 0.025
# For each server. On a slow machine the callers then slow down, and do not bury the servers.
_BATCHES_IN_FLIGHT = 3
_UNARY_IN_FLIGHT = 8


class Sender:
    def __init__(self, addresses: Sequence[str], recorder: Recorder) -> None:
        self.servers = len(addresses)
        self._channels = [grpc.aio.insecure_channel(a, CHANNEL_OPTIONS) for a in addresses]
        self._stubs: list[Any] = [IdempotencyServiceStub(channel) for channel in self._channels]
        self._recorder = recorder
        self._batch_room = [asyncio.Semaphore(_BATCHES_IN_FLIGHT) for _ in addresses]
        self._unary_room = [asyncio.Semaphore(_UNARY_IN_FLIGHT) for _ in addresses]
        self._collecting: dict[int, tuple[list[Request], asyncio.Task[list[Answer]]]] = {}
        self._streams = [Stream(stub) for stub in self._stubs]

    async def close(self) -> None:
        for stream in self._streams:
            await stream.close()
        for channel in self._channels:
            await channel.close(None)

    async def alone(self, server: int, request: Request, timeout: float) -> Answer:
        name, message = encode(request)
        method = getattr(self._stubs[server], name.title())
        async with self._unary_room[server]:
            call = self._recorder.sending(server, [request])
            try:
                answer = decode(await method(message, timeout=timeout + request.wait))
            except grpc.aio.AioRpcError as error:
                answer = decode_status(error)
        self._recorder.received(call, [answer])
        return answer

    async def on_stream(self, server: int, request: Request, timeout: float) -> Answer:
        call = self._recorder.sending(server, [request])
        answer = await self._streams[server].ask(request, timeout + request.wait)
        self._recorder.received(call, [answer])
        return answer

    async def edit(self, server: int, request: Request, timeout: float) -> Answer:
        """Send an operator's request."""
        name, message = encode_admin(request)
        method = getattr(AdminServiceStub(self._channels[server]), name)
        call = self._recorder.sending(server, [request])
        answer = Answer(Status.OK, request.attempt)
        try:
            while token := getattr(await method(message, timeout=timeout), "next_page_token", ""):
                message.page_token = token
        except grpc.aio.AioRpcError:
            answer = NO_ANSWER  # It may have been applied and its copies not yet voided.
        self._recorder.received(call, [answer])
        return answer

    async def together(self, server: int, requests: list[Request], timeout: float) -> list[Answer]:
        batch = pb.BatchRequest()
        for name, message in map(encode, requests):
            batch.operations.add(**{name: message})
        call = self._recorder.sending(server, requests)
        try:
            response = await self._stubs[server].Batch(batch, timeout=timeout)
            answers = [decode_reply(reply) for reply in response.replies]
        except grpc.aio.AioRpcError as error:
            answers = [decode_status(error)] * len(requests)
        self._recorder.received(call, answers)
        return answers

    async def in_next_batch(self, server: int, request: Request, timeout: float) -> Answer:
        if server not in self._collecting:
            self._collecting[server] = [], asyncio.create_task(self._linger(server, timeout))
        requests, answers = self._collecting[server]
        position = len(requests)
        requests.append(request)
        return (await answers)[position]

    async def _linger(self, server: int, timeout: float) -> list[Answer]:
        await asyncio.sleep(LINGER)
        async with self._batch_room[server]:
            requests, _ = self._collecting.pop(server)
            return await self.together(server, requests, timeout)
