"""Takes a call's jobs through admission, validation and routing to their outcomes."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from semel_server.core.commands import Answer
from semel_server.core.errors import INTERNAL, Reason, Refusal
from semel_server.core.limits import BATCH_BYTES, KIB
from semel_server.core.observer import Observer
from semel_server.core.timings import Timings
from semel_server.engine.waiters import POLL_INTERVAL, wake
from semel_server.service import fields
from semel_server.service.admission import OVERLOADED, PARKED_CALL, PARKED_ON_STREAM, Admission
from semel_server.service.call import Call
from semel_server.service.decode import OPERATIONS
from semel_server.service.jobs import REPLY_TOO_LARGE, Job
from semel_server.service.json_worker import JsonWorker
from semel_server.service.kept_endings import KeptEndings
from semel_server.service.regions import Regions
from semel_server.service.reply_budget import NO_ROOM, SMALL_REPLY
from semel_server.service.reporting import report
from semel_server.service.routes import Home, Route, Shard, find_route

log = logging.getLogger(__name__)

# More JSON than this in one call is fingerprinted off the event loop.
_INLINE_JSON = 4 * KIB
# A forwarded call waits this many seconds at a time, so that this server can drain.
_REMOTE_WAIT = 2.0
# In seconds: how long a large reply queues for room before its call is refused.
_ROOM_WAIT = 10.0


class Submission(Struct):
    """Jobs that are dispatched together, and who hears of them."""

    call: Call
    # Takes jobs once their outcomes are final.
    answered: Callable[[list[Job]], None]
    # On a stream, takes jobs once they are first decided. A job that waits is answered later.
    decided: Callable[[list[Job]], None] | None = None
    # Whether a job may wait, on its key or for room for its reply. In a Batch none may.
    may_wait: bool = True
    # The jobs came from another region, and must end here.
    relayed: bool = False
    # The dispatcher fills in the rest.
    admitted: dict[str, int] = {}
    undecided: int = 0
    reply_bytes: int = 0


class Dispatcher:
    """The idempotency and peer services give it every operation, however it came.

    No job runs in its caller's task, so a caller's leaving never interrupts one. Each job gets an
    outcome, which is reported once, and holds its admission until then.
    """

    def __init__(
        self, routes: Mapping[str, Route], regions: Regions, observer: Observer, timings: Timings
    ) -> None:
        self.admission = Admission(timings)
        self.kept = KeptEndings(routes, observer)
        self.timings = timings
        self._routes = routes
        self._regions = regions
        self._observer = observer
        self._json = JsonWorker()
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        self._json.close()
        for task in self._tasks:
            task.cancel()

    async def run(
        self, jobs: list[Job], call: Call, *, may_wait: bool, relayed: bool = False
    ) -> None:
        """Give every job of a unary call its outcome, or raise a Refusal for them all."""
        if not jobs:
            return
        done: asyncio.Future[None] = self._loop.create_future()
        unanswered = len(jobs)

        def answered(some: list[Job]) -> None:
            nonlocal unanswered
            unanswered -= len(some)
            if not unanswered:
                wake(done)

        if len(jobs) > 1 and call.replies.backed_up:
            raise Refusal(NO_ROOM.reason, NO_ROOM.message)
        for job in jobs:
            job.deadline = call.deadline
        self.start(jobs, Submission(call, answered, None, may_wait, relayed), from_backlog=True)
        try:
            await done
        except asyncio.CancelledError:
            for job in jobs:
                job.abandon()
            raise
        call.outcomes = [job.outcome for job in jobs]
        call.command = jobs[0].command if len(jobs) == 1 else None

    def start(self, jobs: list[Job], submission: Submission, *, from_backlog: bool = False) -> None:
        """Begin on one or more jobs, or raise a Refusal for them all."""
        size = submission.call.size
        json_size = sum([job.json_size for job in jobs]) if size > _INLINE_JSON else 0
        submission.admitted = self.admission.enter(jobs, size, json_size, from_backlog=from_backlog)
        submission.undecided = len(jobs)
        if json_size > _INLINE_JSON:
            self._spawn(self._decode_on_thread(jobs, submission))
            return
        self._decode(submission, jobs)
        self._route(jobs, submission)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _decode_on_thread(self, jobs: list[Job], submission: Submission) -> None:
        def decode(job: Job) -> None:
            if job.outcome is None and job.kind in ("claim", "lookup") and not job.wanted():
                job.outcome = OVERLOADED
            self._decode(submission, [job])

        # Callers make names up, so only one that this caller may use gets a line of its own.
        name = max(jobs, key=lambda job: job.json_size).namespace
        known = name in self._routes and submission.call.caller.may_use(name)
        await self._json.run(name if known else "", jobs, decode)
        self._route(jobs, submission)

    def _decode(self, submission: Submission, jobs: list[Job]) -> None:
        """Give each job its route and its command, or else a refusal as its outcome."""
        call = submission.call
        # Most of a call's jobs are alike, so rights are checked once for each run of them.
        checked = None
        for job in jobs:
            if job.outcome is not None:
                continue
            job.machine = call.machine
            try:
                if checked != (job.kind, job.namespace):
                    checked = None
                    role, decode = OPERATIONS[job.kind]
                    call.caller.require(role)
                    route = find_route(self._routes, job.namespace, call.caller)
                    checked, reads = (job.kind, job.namespace), job.kind in ("claim", "lookup")
                job.route = route
                if reads and job.request.HasField("wait"):
                    if (wait := fields.wait(job.request.wait)) and not submission.may_wait:
                        raise fields.invalid("wait must be unset inside a Batch")
                    job.allow_wait(wait)
                job.command = decode(job.request, route.policy, call)
            except Refusal as refusal:
                job.outcome = refusal.with_traceback(None)
            except Exception:
                log.exception("operation_failed")
                job.outcome = INTERNAL

    def _route(self, jobs: list[Job], submission: Submission) -> None:
        by_route: dict[Route | None, list[Job]] = {}
        for job in jobs:
            by_route.setdefault(job.route if job.outcome is None else None, []).append(job)
        for route, routed in by_route.items():
            if route is None:
                self._settle(submission, routed)
                continue
            for shard, some in route.split(routed):
                if shard.blocked or route.remote or submission.relayed:
                    self._spawn(self._decide_among_regions(route, shard, some, submission))
                else:
                    self._submit(route, shard, some, submission)

    def _submit(self, route: Route, shard: Shard, jobs: list[Job], submission: Submission) -> None:
        if self.kept.count:
            self.kept.submit_ahead_of(route, [job.command for job in jobs if job.kind == "claim"])
        shard.engine.submit(jobs, partial(self._settle, submission))

    async def _decide_among_regions(
        self, route: Route, shard: Shard, jobs: list[Job], submission: Submission
    ) -> None:
        refusal = shard.blocked and await self._regions.await_agreement(shard)
        if submission.relayed and route.placement != Home(self._regions.name):
            refusal = Refusal(
                Reason.PLACEMENT_CONFLICT,
                f"region {self._regions.name} is not the home of {route.policy.namespace}",
            )
        if not (refusal or route.remote):
            return self._submit(route, shard, jobs, submission)
        if not refusal:
            await self._forward(route, jobs, submission.call)
        for job in jobs:
            job.outcome = refusal or job.outcome or INTERNAL
        self._settle(submission, jobs)

    async def _forward(self, route: Route, jobs: list[Job], call: Call) -> None:
        try:
            await self._regions.forward(route, jobs, call)
        except Exception:
            log.exception("operation_failed")

    def _settle(self, submission: Submission, jobs: list[Job]) -> None:
        """Take jobs that have their first outcomes."""
        submission.undecided -= len(jobs)
        if not submission.undecided:
            self.admission.leave(submission.admitted)
        final = []
        for job in jobs:
            outcome = job.outcome
            if type(outcome) is Refusal and outcome.reason is Reason.STORE_UNAVAILABLE:
                self.kept.keep(job.command)
            size = job.reply_size()
            wanting = size and self._hold_reply(submission, job, size)
            if submission.may_wait and (wanting or (job.wait_until and job.in_progress)):
                self._spawn(self._wait(submission, job, wanting))
            else:
                final.append(job)
        self._answer(submission, final)
        if submission.decided is not None:
            submission.decided(jobs)

    def _answer(self, submission: Submission, jobs: list[Job]) -> None:
        observer = self._observer
        for job in jobs:
            report(observer, job.command, job.outcome, job.route.remote if job.route else None)
        if jobs:
            submission.answered(jobs)

    def _hold_reply(self, submission: Submission, job: Job, size: int) -> int:
        """Charge a large reply to the budget. If it cannot be, drop it and return its size."""
        if size <= SMALL_REPLY or (size <= job.held and not isinstance(job.outcome, Refusal)):
            return 0
        replies = submission.call.replies
        if not job.repeatable:
            replies.adjust(size - job.held)
        elif isinstance(job.outcome, Refusal):
            return size
        elif not submission.may_wait and submission.reply_bytes + size > BATCH_BYTES:
            job.outcome = REPLY_TOO_LARGE
            return size
        elif not replies.take(size - job.held):
            job.outcome = NO_ROOM
            return size
        job.held = size
        submission.reply_bytes += size
        return 0

    async def _wait(self, submission: Submission, job: Job, wanting: int) -> None:
        """Decide a job again, until it has an answer to give and room for it."""
        replies = submission.call.replies
        size = job.detach() + (PARKED_CALL if submission.decided is None else PARKED_ON_STREAM)
        with self.admission.parking(size) as allowed:
            while allowed and not job.hurried:
                if wanting:
                    replies.adjust(-job.held)
                    job.held = 0
                    seconds = min(_ROOM_WAIT, job.time_to_answer())
                    if not await replies.wait_for(wanting, job.new_wakeup(), seconds):
                        break
                    job.held = wanting
                elif not await self._wait_on_key(job):
                    break
                await self._decide_again(job, submission.call, may_wait=not wanting)
                wanting = self._hold_reply(submission, job, job.reply_size())
        self._answer(submission, [job])

    async def _wait_on_key(self, job: Job) -> bool:
        """Whether the job should be decided again."""
        assert job.route is not None
        assert job.command is not None
        waiters = job.route.shard_of(job.command.id).engine.waiters
        left = job.wait_until - job.machine.monotonic()
        if left <= 0 or waiters.released or not job.in_progress:
            return False
        if isinstance(job.outcome, Answer):
            await waiters.park(job.command.id, job.outcome, job.new_wakeup(), left)
        else:
            # A home that is draining, or has too many waiters, answers at once.
            await asyncio.sleep(POLL_INTERVAL)
        return not job.hurried

    async def _decide_again(self, job: Job, call: Call, *, may_wait: bool) -> None:
        route = job.route
        assert route is not None
        assert job.command is not None
        if not route.remote:
            self.kept.submit_ahead_of(route, [job.command])
            await route.shard_of(job.command.id).engine.decide([job])
            return
        left = job.wait_until - job.machine.monotonic() if may_wait else 0.0
        job.wait, job.outcome = min(max(left, 0.0), _REMOTE_WAIT), None
        trace_headers = job.trace_headers or call.trace_headers
        own = replace(call, deadline=job.deadline, trace_headers=trace_headers)
        forwarding = asyncio.create_task(self._forward(route, [job], own))
        # A caller that has gone must not be granted the key at its home.
        job.new_wakeup().add_done_callback(lambda _: job.wanted() or forwarding.cancel())
        await asyncio.wait([forwarding])
        job.outcome = job.outcome or OVERLOADED
