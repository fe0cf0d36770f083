"""Sends requests over plain gRPC, alone or in a Batch, and records every one."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import grpc

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.faults.history import NO_ANSWER, Answer, Kind, Recorder, Request, Status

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

_FAILURES = {
    Kind.FAIL_FINAL: pb.FAILURE_KIND_FINAL,
    Kind.FAIL_RETRYABLE: pb.FAILURE_KIND_RETRYABLE,
    Kind.FAIL_UNKNOWN: pb.FAILURE_KIND_UNKNOWN,
}
_OUTCOMES = {n: Status[name.removeprefix("OUTCOME_")] for name, n in pb.Outcome.items() if n}
_STATES = {n: Status[name.removeprefix("STATE_")] for name, n in pb.State.items() if n}
_REFUSALS = {
    "LEASE_LOST": Answer(Status.LEASE_LOST),
    "ALREADY_FINISHED": Answer(Status.ALREADY_FINISHED),
    "OVERLOADED": Answer(Status.OVERLOADED),
    "STORE_UNAVAILABLE": NO_ANSWER,
}
_OK = Answer(Status.OK)


class Sender:
    def __init__(self, addresses: Sequence[str], recorder: Recorder) -> None:
        self.servers = len(addresses)
        self._channels = [grpc.aio.insecure_channel(a, CHANNEL_OPTIONS) for a in addresses]
        self._stubs: list[Any] = [IdempotencyServiceStub(channel) for channel in self._channels]
        self._recorder = recorder
        self._batch_room = [asyncio.Semaphore(_BATCHES_IN_FLIGHT) for _ in addresses]
        self._unary_room = [asyncio.Semaphore(_UNARY_IN_FLIGHT) for _ in addresses]
        self._collecting: dict[int, tuple[list[Request], asyncio.Task[list[Answer]]]] = {}

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close(None)

    async def alone(self, server: int, request: Request, timeout: float) -> Answer:
        name, message = _encode(request)
        method = getattr(self._stubs[server], name.title())
        async with self._unary_room[server]:
            call = self._recorder.sending(server, [request])
            try:
                answer = _decode(await method(message, timeout=timeout + request.wait))
            except grpc.aio.AioRpcError as error:
                answer = _decode_status(error)
        self._recorder.received(call, [answer])
        return answer

    async def together(self, server: int, requests: list[Request], timeout: float) -> list[Answer]:
        batch = pb.BatchRequest()
        for name, message in map(_encode, requests):
            batch.operations.add(**{name: message})
        call = self._recorder.sending(server, requests)
        try:
            response = await self._stubs[server].Batch(batch, timeout=timeout)
            answers = [_decode(getattr(r, r.WhichOneof("reply"))) for r in response.replies]
        except grpc.aio.AioRpcError as error:
            answers = [_decode_status(error)] * len(requests)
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


def _encode(request: Request) -> tuple[str, Any]:
    kind, key = request.kind, request.key
    fields: dict[str, Any] = {"namespace": key.namespace, "scope": key.scope, "key": key.key}
    if request.lease:
        fields["lease"] = timedelta(seconds=request.lease)
    if request.wait:
        fields["wait"] = timedelta(seconds=request.wait)
    if request.result:
        fields["result"] = pb.Result(body=request.result.encode())
    if request.checkpoint:
        fields["checkpoint"] = pb.Checkpoint(sequence=request.checkpoint, data=b"step")
    if kind is Kind.CLAIM:
        return "claim", pb.ClaimRequest(
            fingerprint=request.fingerprint,
            attempt_id=request.attempt_id,
            on_unknown=f"ON_UNKNOWN_{request.on_unknown.upper()}",
            **fields,
        )
    if kind is Kind.LOOKUP:
        return "lookup", pb.LookupRequest(**fields)
    if kind is Kind.COMPLETE:
        return "complete", pb.CompleteRequest(token=request.token, **fields)
    if kind is Kind.RENEW:
        return "renew", pb.RenewRequest(token=request.token, **fields)
    return "fail", pb.FailRequest(token=request.token, kind=_FAILURES[kind], **fields)


def _decode(reply: object) -> Answer:
    if isinstance(reply, pb.Error):
        return _refusal(reply.reason)
    if isinstance(reply, pb.ClaimResponse):
        status, token = _OUTCOMES[reply.outcome], reply.token
    elif isinstance(reply, pb.LookupResponse):
        status, token = _STATES[reply.state], ""
    else:
        return _OK
    return Answer(
        status,
        reply.attempt,
        reply.result.body.decode(),
        token,
        reply.previous_unknown,
        reply.checkpoint.sequence,
    )


def _decode_status(error: grpc.aio.AioRpcError) -> Answer:
    """Only the server's own errors carry details. The rest come from a broken connection."""
    if "grpc-status-details-bin" not in error.trailing_metadata():
        return NO_ANSWER
    return _refusal((error.details() or "").partition(":")[0])


def _refusal(reason: str) -> Answer:
    return _REFUSALS.get(reason) or Answer(Status.ERROR, result=reason)
