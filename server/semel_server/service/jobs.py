"""One operation of a call, from its request to its reply."""

import asyncio
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer as Repeated
from google.protobuf.message import Message

from semel.v1 import idempotency_pb2 as pb
from semel_server.config.model import DEFAULT_NAMESPACE
from semel_server.core import limits
from semel_server.core.commands import Answer, Verdict
from semel_server.core.errors import Reason, Refusal
from semel_server.core.machine import THIS_MACHINE, Machine
from semel_server.engine.step import Step
from semel_server.engine.waiters import wake
from semel_server.service.encode import FILLERS, REFUSALS
from semel_server.service.fields import invalid
from semel_server.service.routes import Route
from semel_server.service.statuses import fill_error

# Enough for a reply's framing, or for the error that replaces it.
_REPLY_OVERHEAD = 100

REPLY_TOO_LARGE = Refusal(
    Reason.REPLY_TOO_LARGE, "the response would pass 4 MiB; send this operation again"
)

_READS = (Verdict.HIT, Verdict.LOOKUP)
_GRANTS = (Verdict.RETRY, Verdict.TAKEOVER, Verdict.RESENT)


class Job(Step):
    """One operation. A handler makes it, the dispatcher decides it, and the handler replies.

    Its `outcome` is an Answer, a Refusal, or the response message that its home region made.
    """

    # The operation's name in a Batch, such as "claim", and its request.
    kind: str
    request: Any
    namespace: str
    route: Route | None = None
    # When its wait on a key ends, by the monotonic clock.
    wait_until: float = 0.0
    # The seconds that the home region may wait, when the job is next forwarded.
    wait: float = 0.0
    # It must be answered as it stands, without waiting any longer.
    hurried: bool = False
    wakeup: asyncio.Future[None] | None = None
    # The bytes of the reply budget that it holds.
    held: int = 0
    # What a stream notes: the caller's id, the job's share of its request, when that was read,
    # the names of the record, and the caller's span.
    id: int = 0
    size: int = 0
    taken_at: float = 0.0
    key: tuple[str, str, str] = ("", "", "")
    trace_headers: Mapping[str, str] | None = None
    # Its call's, from when it is decoded.
    machine: Machine = THIS_MACHINE

    @property
    def json_size(self) -> int:
        return len(self.request.json_payload) if self.kind in ("claim", "lookup") else 0

    @property
    def in_progress(self) -> bool:
        answer = self.outcome
        if isinstance(answer, Answer):
            return answer.pending_for > 0
        if isinstance(answer, pb.ClaimResponse):
            return answer.outcome == pb.OUTCOME_IN_PROGRESS
        return isinstance(answer, pb.LookupResponse) and answer.state == pb.STATE_STARTED

    @property
    def repeatable(self) -> bool:
        """Whether the outcome can be dropped and asked for again. A grant might be lost."""
        answer = self.outcome
        if isinstance(answer, Answer):
            return answer.verdict in _READS
        return not (isinstance(answer, pb.ClaimResponse) and answer.token)

    def reply_size(self) -> int:
        """About how many bytes of result or checkpoint the reply carries."""
        answer = self.outcome
        if type(answer) is Answer:
            record = answer.record
            if record is None or (record.result is None and record.checkpoint is None):
                return 0
            if answer.verdict in _READS and record.result is not None:
                return record.result.size
            carries = answer.verdict in _READS or answer.verdict in _GRANTS
            return len(record.checkpoint.data) if carries and record.checkpoint else 0
        if isinstance(answer, Refusal):
            # The home region had no room for it beside the others.
            return limits.RESULT_BYTES if answer.reason is Reason.REPLY_TOO_LARGE else 0
        return int(answer.ByteSize()) if answer is not None else 0

    def wanted(self) -> bool:
        return self.machine.monotonic() < self.deadline

    def time_to_answer(self) -> float:
        """How long it may wait, leaving time for a last decision and for the reply."""
        left = self.deadline - self.machine.monotonic()
        return max(0.0, left - min(max(left / 5, 0.1), 1.0))

    def allow_wait(self, seconds: float) -> None:
        if seconds:
            self.wait_until = self.machine.monotonic() + min(seconds, self.time_to_answer())

    def new_wakeup(self) -> asyncio.Future[None]:
        """A future for the job to wait on, which `hurry` sets."""
        self.wakeup = asyncio.get_running_loop().create_future()
        return self.wakeup

    def hurry(self) -> None:
        self.hurried = True
        if self.wakeup is not None:
            wake(self.wakeup)

    def abandon(self) -> None:
        """The caller has gone."""
        self.deadline = 0.0
        self.hurry()

    def detach(self) -> int:
        """Let go of the message that the request came in. Returns the request's own size."""
        data = self.request.SerializeToString()
        self.request = self.request.FromString(data)
        return len(data)

    def fill(self, response: Message) -> Refusal | None:
        """Write the outcome into this kind's response, unless it is an error."""
        outcome = self.outcome
        if type(outcome) is Answer:
            refusal = REFUSALS.get(outcome.verdict)
            if refusal is None:
                FILLERS[self.kind](response, self.command, outcome)
            return refusal
        if isinstance(outcome, Message):
            response.SetInParent()
            response.MergeFrom(outcome)
            return None
        assert isinstance(outcome, Refusal)
        return outcome


def job_for(kind: str, request: Any) -> Job:
    return Job(kind, request, request.namespace or DEFAULT_NAMESPACE)


def job_in(operation: pb.Operation) -> Job:
    if kind := operation.WhichOneof("operation"):
        request = getattr(operation, kind)
        return Job(kind, request, request.namespace or DEFAULT_NAMESPACE)
    empty = invalid("operation must be one of claim, complete, fail, lookup or renew")
    return Job("lookup", pb.LookupRequest(), DEFAULT_NAMESPACE, outcome=empty)


def jobs_for(operations: Sequence[pb.Operation], size: int) -> list[Job]:
    check_count(operations)
    check_size(size)
    return [job_in(operation) for operation in operations]


def check_count(operations: Sized) -> None:
    if len(operations) > limits.BATCH_OPERATIONS:
        raise invalid(
            f"operations must be at most {limits.BATCH_OPERATIONS}, not {len(operations)}"
        )


def check_size(size: int) -> None:
    if size > limits.BATCH_BYTES:
        raise invalid(
            f"operations must take at most 4 MiB ({limits.BATCH_BYTES} bytes), not {size}"
        )


def fill_replies(replies: Repeated[pb.Reply], jobs: list[Job]) -> None:
    for job in jobs:
        reply = replies.add()
        if refusal := job.fill(getattr(reply, job.kind)):
            fill_error(reply.error, refusal)


def trim_replies(replies: Repeated[pb.Reply]) -> None:
    """Replace replies with REPLY_TOO_LARGE until the rest fit in 4 MiB."""
    room = limits.BATCH_BYTES - _REPLY_OVERHEAD * len(replies)
    # Replays and lookups give way first. They can be asked for again; a grant may be lost.
    for reply in sorted(replies, key=lambda r: r.HasField("lookup") or r.claim.HasField("result")):
        size = reply.ByteSize()
        if size <= room:
            room -= size
        elif size > _REPLY_OVERHEAD - 4:
            fill_error(reply.error, REPLY_TOO_LARGE)
