"""The operations of one stream, from the requests that bring them to the replies that leave."""

import asyncio
import logging
from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.errors import INTERNAL, Refusal
from semel_server.core.limits import BATCH_BYTES, BATCH_OPERATIONS
from semel_server.core.observer import Observer
from semel_server.engine.waiters import wake
from semel_server.service.call import Call
from semel_server.service.dispatch import Dispatcher, Submission
from semel_server.service.jobs import Job, check_count, job_in
from semel_server.service.reply_budget import SMALL_REPLY, ReplyAccount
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


class ServedStream:
    """`rpc.streams` makes one for each stream, gives it requests and writes its responses.

    Every operation that it takes gets one reply, and counts as a call of its own method.
    """

    def __init__(self, dispatcher: Dispatcher, observer: Observer, replies: ReplyAccount) -> None:
        self.replies = replies
        # What the writer waits on, until there is something to write or nothing is left to do.
        self._writer: asyncio.Future[None] | None = None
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
        # Serialised responses, each with its number of replies and the bytes that it holds of the
        # reply budget. Joined, they are one response.
        self._outbox: deque[tuple[bytes, int, int]] = deque()
        self._held_by_response = 0
        self._unwritten = 0
        self._taking = True

    @property
    def finished(self) -> bool:
        return not (self._taking or self._unanswered or self._unwritten)

    @property
    def full(self) -> bool:
        """Whether the next request must wait for `until_ready`."""
        return (
            self._undecided + self._unwritten >= MOST_OPERATIONS
            or self._undecided_bytes >= BATCH_BYTES
            or (self._unwritten > 0 and self.replies.backed_up)
        )

    def until_writable(self) -> asyncio.Future[None]:
        self._writer = asyncio.get_running_loop().create_future()
        return self._writer

    async def until_ready(self) -> None:
        while self.full:
            self._progress.clear()
            self._reader_waits = True
            await self._progress.wait()
            self._reader_waits = False

    async def take(self, request: pb.StreamRequest, call: Call) -> None:
        """Begin on a request, or raise a Refusal if it is past the limits."""
        operations = request.operations
        check_count(operations)
        if not operations:
            self._outbox.append((b"", 1, 0))
            self._unwritten += 1
            self._wake_writer()
            return
        now = call.machine.monotonic()
        await self._dispatcher.admission.await_room(operations, call.size)
        size, deciding = call.size // len(operations), self._deciding
        jobs, ready = [], []
        for operation in operations:
            job = job_in(operation.operation)
            job.id, job.size, job.taken_at = operation.id, size, now
            job.key = key = (job.namespace, job.request.scope, job.request.key)
            if timeout := operation.timeout_ms:
                job.deadline = now + timeout / 1000
            if parent := operation.traceparent:
                job.trace_headers = {"traceparent": parent, "tracestate": operation.tracestate}
            jobs.append(job)
            if key in deciding:
                job.size = job.detach() + _FRAMING
                self._undecided_bytes += job.size - size
                self._behind.setdefault(key, deque()).append((job, call))
            else:
                ready.append(job)
        self._unanswered.update(jobs)
        self._undecided += len(jobs)
        self._undecided_bytes += size * len(jobs)
        if ready:
            self._start(ready, call)

    def next_response(self) -> bytes | None:
        """What is ready to be written, if anything. Call `sent` afterwards."""
        if self._gathered_count:
            self._serialise()
        outbox, parts, size = self._outbox, [], 0
        while outbox and (size := size + len(outbox[0][0])) <= BATCH_BYTES:
            data, count, held = outbox.popleft()
            self._held_by_response += held
            parts.append(data)
            self._unwritten -= count
        return b"".join(parts) if parts else None

    def sent(self) -> None:
        if held := self._held_by_response:
            self._held_by_response = 0
            self.replies.adjust(-held)
        if self._reader_waits:
            self._progress.set()

    def stop_taking(self, *, hurry: bool) -> None:
        """With `hurry`, operations that wait are answered as they stand."""
        self._taking = False
        self._wake_writer()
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

    def _wake_writer(self) -> None:
        if self._writer is not None:
            wake(self._writer)

    def _start(self, jobs: list[Job], call: Call) -> None:
        deciding, deadline = self._deciding, 0.0
        for job in jobs:
            deciding[job.key] = deciding.get(job.key, 0) + 1
            if job.deadline > deadline:
                deadline = job.deadline
        call.deadline, call.trace_headers = deadline, jobs[0].trace_headers or _UNTRACED
        try:
            self._dispatcher.start(jobs, Submission(call, self._answered, self._decided))
        except Refusal as refusal:
            report(self._observer, None, refusal)
            for job in jobs:
                job.outcome = refusal.with_traceback(None)
            self._answered(jobs)
            self._decided(jobs)

    def _decided(self, jobs: list[Job]) -> None:
        deciding, behind = self._deciding, self._behind
        self._undecided -= len(jobs)
        for job in jobs:
            self._undecided_bytes -= job.size
            if (left := deciding.pop(job.key) - 1) or (behind and job.key in behind):
                deciding[job.key] = left
                if not left:
                    # Not from inside the dispatcher, where refusals could recurse without end.
                    asyncio.get_running_loop().call_soon(self._start_next, job.key)
        if self._reader_waits:
            self._progress.set()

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
        self._start(jobs, replace(call, size=size))

    def _answered(self, jobs: list[Job]) -> None:
        unanswered, finished = self._unanswered, self._observer.rpc_finished
        now = jobs[0].machine.monotonic()
        for job in jobs:
            # The status that the job's own call would have had.
            status = "CANCELLED"
            if job in unanswered:
                unanswered.remove(job)
                if job.held and self._gathered_count:
                    self._serialise()
                reply = self._gathered.replies.add(id=job.id).reply
                try:
                    refusal = job.fill(getattr(reply, job.kind))
                except Exception:
                    log.exception("operation_failed")
                    refusal = INTERNAL
                status = "OK"
                if refusal is not None:
                    status = CODES[refusal.reason].name
                    fill_error(reply.error, refusal)
                self._gathered_count += 1
                self._unwritten += 1
                if job.held or self._gathered_count == _REPLIES_IN_A_PART:
                    self._serialise(job.held)
            headers, seconds = job.trace_headers or _UNTRACED, now - job.taken_at
            finished(_METHODS[job.kind], status, seconds, headers, (job.outcome,), job.command)
        self._wake_writer()

    def _serialise(self, already_held: int = 0) -> None:
        data = self._gathered.SerializeToString()
        held = len(data) if len(data) > SMALL_REPLY else 0
        self._outbox.append((data, self._gathered_count, held))
        self._gathered, self._gathered_count = pb.StreamResponse(), 0
        if held != already_held:
            self.replies.adjust(held - already_held)
