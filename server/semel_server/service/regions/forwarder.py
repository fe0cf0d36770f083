"""Sends a namespace's operations to its home region, and keeps the finished records."""

import asyncio

import grpc
from grpc import StatusCode

from semel.v1 import idempotency_pb2 as pb
from semel.v1 import peer_pb2
from semel_server.core.commands import Answer, Verdict
from semel_server.core.errors import Reason, Refusal
from semel_server.core.limits import FOREVER
from semel_server.core.record import Record, Status
from semel_server.engine.copies import Copies
from semel_server.service import fields
from semel_server.service.call import Call
from semel_server.service.jobs import Job
from semel_server.service.regions.peer import Peer

# In seconds. A silent home is UNAVAILABLE after this long, even if the caller would wait longer.
_PATIENCE = 5.0
_REPLY_MARGIN = 0.05
_PASSED_ON = {
    StatusCode.UNAUTHENTICATED: Reason.UNAUTHENTICATED,
    StatusCode.PERMISSION_DENIED: Reason.PERMISSION_DENIED,
    StatusCode.INVALID_ARGUMENT: Reason.INVALID_ARGUMENT,
    StatusCode.RESOURCE_EXHAUSTED: Reason.OVERLOADED,
}


class Forwarder:
    def __init__(self, region: str, home: Peer, copies: Copies | None) -> None:
        self._region = region
        self._home = home
        self._copies = copies
        self._sending: set[asyncio.Task[None]] = set()

    async def run(self, jobs: list[Job], call: Call) -> None:
        if all(job.kind in ("claim", "lookup") for job in jobs):
            await self._run(jobs, call, call.time_remaining())
            return
        # An owner's write goes on even if its caller does not.
        sending = asyncio.create_task(self._run(jobs, call, call.time_remaining()))
        self._sending.add(sending)
        sending.add_done_callback(self._sending.discard)
        await asyncio.shield(sending)

    async def _run(self, jobs: list[Job], call: Call, time_left: float | None) -> None:
        if self._copies is not None:
            commands = [job.command for job in jobs if job.command]
            for position, answer in (await self._copies.answer(commands)).items():
                jobs[position].outcome = answer
            jobs = [job for job in jobs if job.outcome is None]
        if not jobs:
            return
        try:
            response = await self._send(jobs, call, time_left)
        except grpc.RpcError as error:
            for job in jobs:
                job.outcome = self._refusal(error)
            return
        for job, reply in zip(jobs, response.replies, strict=True):
            if reply.HasField("error"):
                reason = Reason.__members__.get(reply.error.reason, Reason.HOME_UNAVAILABLE)
                job.outcome = Refusal(reason, reply.error.message)
            else:
                job.outcome = getattr(reply, job.kind)
        if self._copies is not None:
            answered = [
                (command, _answer(command.policy.namespace, finished))
                for finished in response.finished
                if (command := jobs[finished.position].command)
            ]
            if copied := self._copies.keep(answered):
                await copied

    async def _send(
        self, jobs: list[Job], call: Call, time_left: float | None
    ) -> peer_pb2.ForwardResponse:
        request = peer_pb2.ForwardRequest(region=self._region)
        for job in jobs:
            if job.kind in ("claim", "lookup") and job.request.HasField("wait"):
                job.request.wait.FromMicroseconds(int(job.wait * 1e6))
            getattr(request.operations.add(), job.kind).CopyFrom(job.request)
        timeout = jobs[0].wait + _PATIENCE
        if time_left is not None:
            timeout = min(timeout, max(time_left - _REPLY_MARGIN, time_left / 2))
        headers = (("authorization", call.authorization), ("traceparent", call.traceparent))
        return await self._home.forward(request, timeout, [pair for pair in headers if pair[1]])

    def _refusal(self, error: grpc.RpcError) -> Refusal:
        home = f"the home region, {self._home.name},"
        if reason := _PASSED_ON.get(error.code()):
            return Refusal(reason, f"{home} says {error.details()}")
        return Refusal(Reason.HOME_UNAVAILABLE, f"{home} did not answer ({error.code().name})")


def _answer(namespace: str, finished: peer_pb2.FinishedRecord) -> Answer:
    found: pb.LookupResponse = finished.record
    record = Record(
        namespace,
        "",
        "",
        found.fingerprint,
        Status.FINISHED,
        found.attempt,
        found.created_at.ToMicroseconds(),
        found.updated_at.ToMicroseconds(),
        found.expires_at.ToMicroseconds() or FOREVER,
        found.forgotten_at.ToMicroseconds() or FOREVER,
        result=fields.result(found.result),
        message=found.message,
    )
    return Answer(Verdict.LOOKUP, record, finished.read_at.ToMicroseconds())
