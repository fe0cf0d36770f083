"""Sends a namespace's operations to its home region, and keeps the finished records."""

from collections import OrderedDict

import grpc
from grpc import StatusCode

from semel.v1 import idempotency_pb2 as pb
from semel.v1 import peer_pb2
from semel_server.core.commands import Answer, Claim, Finish, Lookup, Verdict
from semel_server.core.errors import Reason, Refusal
from semel_server.core.limits import BATCH_BYTES, FOREVER, KIB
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
_MAX_GRANTS = 20_000
# The most that one operation's expected fingerprints can add to a request.
_EXPECTED_BYTES = 3 * KIB

# A fingerprint, and the strict one.
_Fingerprints = tuple[str, str]


class Forwarder:
    """Forwards operations to one home region, and caches the finished records in Redis.

    No reply holds a fingerprint, so a copy gets those of a Claim that passed through here, once the
    home has confirmed that they are the record's.
    """

    def __init__(self, region: str, home: Peer, copies: Copies | None) -> None:
        self._region = region
        self._home = home
        self._copies = copies
        # By record id, the fingerprints of the grants that have not finished yet.
        self._granted: OrderedDict[bytes, _Fingerprints] = OrderedDict()

    async def run(self, jobs: list[Job], call: Call) -> None:
        if self._copies is not None:
            commands = [job.command for job in jobs if job.command]
            for position, answer in (await self._copies.answer(commands)).items():
                jobs[position].outcome = answer
            jobs = [job for job in jobs if job.outcome is None]
        if not jobs:
            return
        expected = self._expected(jobs, call) if self._copies is not None else {}
        try:
            response = await self._send(jobs, expected, call)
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
                self._track(job, reply)
        if self._copies is not None:
            answered = [
                (command, _answer(command.policy.namespace, finished, expected[finished.position]))
                for finished in response.finished
                if finished.confirmed and (command := jobs[finished.position].command)
            ]
            self._copies.keep(answered)
            if answered:
                await self._copies.write()

    def _expected(self, jobs: list[Job], call: Call) -> dict[int, _Fingerprints]:
        """The fingerprints for the home to confirm, by each job's position.

        They are left out where they could take the request past its limit.
        """
        expected = {}
        room = max(BATCH_BYTES - call.size, 0) // _EXPECTED_BYTES
        for position, job in enumerate(jobs[:room]):
            command = job.command
            if isinstance(command, Claim | Lookup) and command.fingerprint:
                expected[position] = command.fingerprint, command.strict_fingerprint
            elif isinstance(command, Finish) and command.id in self._granted:
                expected[position] = self._granted[command.id]
        return expected

    def _track(self, job: Job, reply: pb.Reply) -> None:
        command = job.command
        if isinstance(command, Claim) and reply.claim.token:
            self._granted[command.id] = command.fingerprint, command.strict_fingerprint
            if len(self._granted) > _MAX_GRANTS:
                self._granted.popitem(last=False)
        elif isinstance(command, Finish):
            self._granted.pop(command.id, None)

    async def _send(
        self, jobs: list[Job], expected: dict[int, _Fingerprints], call: Call
    ) -> peer_pb2.ForwardResponse:
        request = peer_pb2.ForwardRequest(region=self._region)
        for job in jobs:
            if job.kind in ("claim", "lookup") and job.request.HasField("wait"):
                job.request.wait.FromMicroseconds(int(job.wait * 1e6))
            getattr(request.operations.add(), job.kind).CopyFrom(job.request)
        for position, (basic, strict) in expected.items():
            request.expected.add(position=position, fingerprint=basic, strict_fingerprint=strict)
        timeout = jobs[0].wait + _PATIENCE
        if (time_left := call.time_remaining()) is not None:
            timeout = min(timeout, max(time_left - _REPLY_MARGIN, time_left / 2))
        return await self._home.forward(request, timeout, call.relayed_metadata)

    def _refusal(self, error: grpc.RpcError) -> Refusal:
        home = f"the home region, {self._home.name},"
        if reason := _PASSED_ON.get(error.code()):
            return Refusal(reason, f"{home} says {error.details()}")
        return Refusal(Reason.HOME_UNAVAILABLE, f"{home} did not answer ({error.code().name})")


def _answer(namespace: str, finished: peer_pb2.FinishedRecord, confirmed: _Fingerprints) -> Answer:
    found: pb.LookupResponse = finished.record
    record = Record(
        namespace,
        "",
        "",
        confirmed[0],
        Status.FINISHED,
        found.attempt,
        found.created_at.ToMicroseconds(),
        found.updated_at.ToMicroseconds(),
        found.expires_at.ToMicroseconds() or FOREVER,
        found.forgotten_at.ToMicroseconds() or FOREVER,
        result=fields.result(found.result),
        message=found.message,
        strict_fingerprint=confirmed[1],
        labels=tuple(sorted(found.labels.items())),
    )
    return Answer(Verdict.LOOKUP, record, finished.read_at.ToMicroseconds())
