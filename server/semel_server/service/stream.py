"""The operations of one stream, from the requests that bring them to the replies that leave."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.errors import INTERNAL, Refusal
from semel_server.core.limits import BATCH_BYTES, BATCH_OPERATIONS
from semel_server.core.observer import Observer
from semel_server.service.call import Call
from semel_server.service.dispatch import Dispatcher, Work
from semel_server.service.jobs import Job, check_count, job_in
from semel_server.service.reply_budget import ReplyAccount
from semel_server.service.reporting import report
from semel_server.service.statuses import CODES, fill_error

log = logging.getLogger(__name__)

# No request is read while this many operations are undecided or unread. Those that wait on a key
# do not count, or they would delay the rest.
MOST_OPERATIONS = BATCH_OPERATIONS

_METHODS = {
    kind: f"semel.v1.IdempotencyService/{kind.title()}"
    for kind in pb.Operation.DESCRIPTOR.fields_by_name
}
_UNTRACED: Mapping[str, str] = {}
# Small replies are serialised together, this many at most, which stays well under 4 MiB.
_REPLIES_IN_A_PART = 250
# The tags and lengths around an operation in a request.
_FRAMING = 12


class Stream:
    """`rpc.streams` makes one for each stream, gives it requests and writes its responses.

    Every operation that it takes gets one reply, and counts as a call of its own method.
    """

    def __init__(self, dispatcher: Dispatcher, observer: Observer, replies: ReplyAccount) -> None:
        self.replies = replies
        # Set when there is something to write, or nothing is left to do.
        self.writable = asyncio.Event()
        self._dispatcher = dispatcher
        self._observer = observer
        self._unanswered: set[Job] = set()
        self._undecided = self._undecided_bytes = 0
        self._progress = asyncio.Event()
        self._reader_waits = False
        # For each key with undecided jobs: how many, and the jobs of later requests.
        self._deciding: dict[tuple[str, str, str], int] = {}
        self._behind: dict[tuple[str, str, str], deque[tuple[Job, Call]]] = {}
        # The replies that are not yet serialised, and how many they are.
        self._gathered = pb.StreamResponse()
        self._gathered_count = 0
        # Serialised responses, each with its number of replies. Joined, they are one response.
        self._outbox: deque[tuple[bytes, int]] = deque()
        self._unwritten = 0
        self._taking = True

    @property
    def finished(self) -> bool:
        return not (self._taking or self._unanswered or self._unwritten)

    async def until_ready(self) -> None:
        """Return once the stream may take another request."""
        while (
            self._undecided + self._unwritten >= MOST_OPERATIONS
            or self._undecided_bytes >= BATCH_BYTES
            or (self._unwritten and self.replies.backed_up)
        ):
            self._progress.clear()
            self._reader_waits = True
            await self._progress.wait()
            self._reader_waits = False

    async def take(self, request: pb.StreamRequest, call: Call) -> None:
        """Begin on a request, or raise a Refusal if it is past the limits."""
        operations = request.operations
        check_count(operations)
        if not operations:
            self._outbox.append((b"", 1))
            self._unwritten += 1
            self.writable.set()
            return
        now = call.machine.monotonic()
        await self._dispatcher.admission.await_room(operations, call.size)
        size = call.size // len(operations)
        jobs, ready = [], []
        for operation in operations:
            job = job_in(operation.operation)
            job.id, job.size, job.taken_at = operation.id, size, now
            job.key = (job.namespace, job.request.scope, job.request.key)
            timeout = operation.timeout_ms
            job.deadline = now + timeout / 1000 if timeout else math.inf
            if parent := operation.traceparent:
                job.trace_headers = {"traceparent": parent, "tracestate": operation.tracestate}
            jobs.append(job)
            if job.key in self._deciding:
                job.size = job.detach() + _FRAMING
                self._behind.setdefault(job.key, deque()).append((job, call))
            else:
                ready.append(job)
        self._unanswered.update(jobs)
        self._undecided += len(jobs)
        self._undecided_bytes += sum([job.size for job in jobs])
        if ready:
            self._start(ready, call, call.size)

    def next_response(self) -> bytes | None:
        """What is ready to be written, if anything. Pass it to `sent` afterwards."""
        if self._gathered_count:
            self._serialise()
        outbox, parts, size = self._outbox, [], 0
        while outbox and (size := size + len(outbox[0][0])) <= BATCH_BYTES:
            data, count = outbox.popleft()
            parts.append(data)
            self._unwritten -= count
        return b"".join(parts) if parts else None

    def sent(self, response: bytes) -> None:
        self.replies.adjust(-len(response))
        self._progress.set()

    def stop_taking(self, *, hurry: bool) -> None:
        """With `hurry`, operations that wait are answered as they stand."""
        self._taking = False
        self.writable.set()
        if hurry:
            for job in self._unanswered:
                job.hurry()

    def close(self) -> None:
        """Nobody listens any more. Owners' operations that were taken still apply."""
        for job in self._unanswered:
            job.abandon()
        self._unanswered.clear()
        self._outbox.clear()
        self.replies.close()

    def _start(self, jobs: list[Job], call: Call, size: int) -> None:
        deciding = self._deciding
        for job in jobs:
            deciding[job.key] = deciding.get(job.key, 0) + 1
        call = replace(
            call,
            size=size,
            deadline=max([job.deadline for job in jobs]),
            trace_headers=jobs[0].trace_headers or _UNTRACED,
        )
        try:
            self._dispatcher.start(jobs, Work(call, self._answered, self._decided))
        except Refusal as refusal:
            report(self._observer, None, refusal)
            for job in jobs:
                job.outcome = refusal.with_traceback(None)
                self._answered(job)
                self._decided(job)

    def _decided(self, job: Job) -> None:
        self._undecided -= 1
        self._undecided_bytes -= job.size
        if self._reader_waits:
            self._progress.set()
        if (left := self._deciding[job.key] - 1) or job.key in self._behind:
            self._deciding[job.key] = left
            if not left:
                # Not from inside the dispatcher, where refusals could recurse without end.
                asyncio.get_running_loop().call_soon(self._start_next, job.key)
        else:
            del self._deciding[job.key]

    def _start_next(self, key: tuple[str, str, str]) -> None:
        """Start the jobs that waited behind others on their key, as many as make one request."""
        line = self._behind[key]
        job, call = line.popleft()
        jobs, size = [job], job.size
        while line and line[0][1].caller == call.caller and len(jobs) < BATCH_OPERATIONS:
            if size + line[0][0].size > BATCH_BYTES:
                break
            size += line[0][0].size
            jobs.append(line.popleft()[0])
        if not line:
            del self._behind[key]
        self._start(jobs, call, size)

    def _answered(self, job: Job) -> None:
        status = "CANCELLED"
        if job in self._unanswered:
            self._unanswered.remove(job)
            if job.held and self._gathered_count:
                self._serialise()
            status = _fill(self._gathered.replies.add(id=job.id).reply, job)
            self._gathered_count += 1
            self._unwritten += 1
            if self._gathered_count == 1:
                self.writable.set()
            if job.held or self._gathered_count == _REPLIES_IN_A_PART:
                self._serialise(job.held)
        self._observer.rpc_finished(
            _METHODS[job.kind],
            status,
            job.machine.monotonic() - job.taken_at,
            job.trace_headers or _UNTRACED,
            (job.outcome,),
            job.command,
        )

    def _serialise(self, already_held: int = 0) -> None:
        data = self._gathered.SerializeToString()
        self._outbox.append((data, self._gathered_count))
        self._gathered, self._gathered_count = pb.StreamResponse(), 0
        self.replies.adjust(len(data) - already_held)


def _fill(reply: pb.Reply, job: Job) -> str:
    """Returns the status that the job's own call would have had."""
    try:
        refusal = job.fill(getattr(reply, job.kind))
    except Exception:
        log.exception("operation_failed")
        refusal = INTERNAL
    if refusal:
        fill_error(reply.error, refusal)
    return CODES[refusal.reason].name if refusal else "OK"
