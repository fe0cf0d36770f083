"""One operation of a call, from its request to its reply."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer as Repeated
from google.protobuf.message import Message
from msgspec import Struct

from semel.v1 import idempotency_pb2 as pb
from semel_server.config.model import DEFAULT_NAMESPACE
from semel_server.core import limits
from semel_server.core.commands import Answer, Command
from semel_server.core.errors import Refusal
from semel_server.engine.submission import REPLY_TOO_LARGE
from semel_server.service.encode import FILLERS, REFUSALS
from semel_server.service.fields import invalid
from semel_server.service.statuses import fill_error

# Enough for a reply's framing, or for the error that replaces it.
_REPLY_OVERHEAD = 100


class Job(Struct, gc=False):
    # The operation's name in a Batch, such as "claim", and its request.
    kind: str
    request: Any
    namespace: str
    command: Command | None = None
    wait: float = 0.0
    # A Message is a response that the home region made.
    outcome: Answer | Refusal | Message | None = None

    @property
    def in_progress_at_home(self) -> bool:
        answer = self.outcome
        if isinstance(answer, pb.ClaimResponse):
            return answer.outcome == pb.OUTCOME_IN_PROGRESS
        return isinstance(answer, pb.LookupResponse) and answer.state == pb.STATE_STARTED

    def fill(self, response: Message) -> Refusal | None:
        """Write the outcome into this kind's response, unless it is an error."""
        outcome = self.outcome
        if isinstance(outcome, Answer):
            refusal = REFUSALS.get(outcome.verdict)
            if refusal is None:
                FILLERS[self.kind](response, self.command, outcome)
            return refusal
        if isinstance(outcome, Message):
            response.SetInParent()
            response.MergeFrom(outcome)
            return None
        assert outcome is not None
        return outcome


def job_for(kind: str, request: Any) -> Job:
    return Job(kind, request, request.namespace or DEFAULT_NAMESPACE)


def jobs_for(operations: Sequence[pb.Operation], size: int) -> list[Job]:
    if len(operations) > limits.BATCH_OPERATIONS:
        raise invalid(
            f"operations must be at most {limits.BATCH_OPERATIONS}, not {len(operations)}"
        )
    if size > limits.BATCH_BYTES:
        raise invalid(
            f"operations must take at most 4 MiB ({limits.BATCH_BYTES} bytes), not {size}"
        )
    jobs = []
    for operation in operations:
        if kind := operation.WhichOneof("operation"):
            jobs.append(job_for(kind, getattr(operation, kind)))
        else:
            empty = invalid("operation must be one of claim, complete, fail, lookup or renew")
            jobs.append(Job("lookup", pb.LookupRequest(), DEFAULT_NAMESPACE, outcome=empty))
    return jobs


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
