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
from semel_server.engine.submission import Step
from semel_server.engine.waiters import POLL_INTERVAL, wake
from semel_server.service import fields
from semel_server.service.admission import OVERLOADED, PARKED_CALL, PARKED_ON_STREAM, Admission
from semel_server.service.call import Call
from semel_server.service.decode import OPERATIONS
from semel_server.service.jobs import REPLY_TOO_LARGE, Job, JobOutcome
from semel_server.service.json_worker import JsonWorker
from semel_server.service.kept_endings import KeptEndings
from semel_server.service.regions import Regions
from semel_server.service.reply_budget import NO_ROOM, SMALL_REPLY
from semel_server.service.reporting import report
from semel_server.service.routes import Home, Route, find_route

log = logging.getLogger(__name__)

# More JSON than this in one call is fingerprinted off the event loop.
_INLINE_JSON = 4 * KIB
# A forwarded call waits this many seconds at a time, so that this server can drain.
_REMOTE_WAIT = 2.0
# In seconds: how long a large reply queues for room before its call is refused.
_ROOM_WAIT = 10.0


class Work(Struct):
    """Jobs that are dispatched together, and who hears of them."""

    call: Call
    # Takes each job once its outcome is final.
    answered: Callable[[Job], None]
    # On a stream, takes each job once it is first decided. A job that waits is answered later.
    decided: Callable[[Job], None] | None = None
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

    It works in tasks of its own. So a caller's leaving never interrupts a job: each one gets an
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

        def answered(_: Job) -> None:
            nonlocal unanswered
            unanswered -= 1
            if not unanswered:
                wake(done)

        if len(jobs) > 1 and call.replies.backed_up:
            raise Refusal(NO_ROOM.reason, NO_ROOM.message)
        for job in jobs:
            job.deadline = call.deadline
        self.start(jobs, Work(call, answered, None, may_wait, relayed), from_backlog=True)
        try:
            await done
        except asyncio.CancelledError:
            for job in jobs:
                job.abandon()
            raise
        call.outcomes = [job.outcome for job in jobs]
        call.command = jobs[0].command if len(jobs) == 1 else None

    def start(self, jobs: list[Job], work: Work, *, from_backlog: bool = False) -> None:
        """Begin on one or more jobs, or raise a Refusal for them all."""
        size = work.call.size
        json_size = sum([job.json_size for job in jobs]) if size > _INLINE_JSON else 0
        work.admitted = self.admission.enter(jobs, size, json_size, from_backlog=from_backlog)
        work.undecided = len(jobs)
        if json_size > _INLINE_JSON:
            self._spawn(self._decode_on_thread(jobs, work))
            return
        for job in jobs:
            self._decode(work, job)
        self._route(jobs, work)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _decode_on_thread(self, jobs: list[Job], work: Work) -> None:
        def decode(job: Job) -> None:
            if job.outcome is None and job.kind in ("claim", "lookup") and not job.wanted():
                job.outcome = OVERLOADED
            self._decode(work, job)

        # Callers make names up, so only one that this caller may use gets a line of its own.
        name = max(jobs, key=lambda job: job.json_size).namespace
        known = name in self._routes and work.call.caller.may_use(name)
        await self._json.run(name if known else "", jobs, decode)
        self._route(jobs, work)

    def _decode(self, work: Work, job: Job) -> None:
        if job.outcome is not None:
            return
        call = work.call
        job.machine = call.machine
        role, decode = OPERATIONS[job.kind]
        try:
            call.caller.require(role)
            route = job.route = find_route(self._routes, job.namespace, call.caller)
            if job.kind in ("claim", "lookup") and job.request.HasField("wait"):
                if (wait := fields.wait(job.request.wait)) and not work.may_wait:
                    raise fields.invalid("wait must be unset inside a Batch")
                job.allow_wait(wait)
            job.command = decode(job.request, route.policy, call)
        except Refusal as refusal:
            job.outcome = refusal.with_traceback(None)
        except Exception:
            log.exception("operation_failed")
            job.outcome = INTERNAL

    def _route(self, jobs: list[Job], work: Work) -> None:
        by_route: dict[Route, list[Job]] = {}
        for job in jobs:
            if job.outcome is not None:
                self._settle(work, job, job.outcome)
            elif job.route is not None:
                by_route.setdefault(job.route, []).append(job)
        for route, routed in by_route.items():
            self._spawn(self._decide(route, routed, work))

    async def _decide(self, route: Route, jobs: list[Job], work: Work) -> None:
        refusal = route.blocked and await self._regions.await_agreement(route)
        if work.relayed and route.placement != Home(self._regions.name):
            refusal = Refusal(
                Reason.PLACEMENT_CONFLICT,
                f"region {self._regions.name} is not the home of {route.policy.namespace}",
            )
        if not (refusal or route.remote):
            settle = self._settle
            steps = [Step(j.command, partial(settle, work, j), j.wanted) for j in jobs if j.command]
            if self.kept.count:
                steps[:0] = self._kept_steps(jobs)
            await route.engine.submit(steps)
            return
        if not refusal:
            await self._forward(route, jobs, work.call)
        for job in jobs:
            self._settle(work, job, refusal or job.outcome or INTERNAL)

    def _kept_steps(self, jobs: list[Job]) -> list[Step]:
        """The kept endings that must be decided before these jobs' Claims."""
        endings = self.kept.ahead_of([job.command for job in jobs if job.kind == "claim"])
        return [Step(e, partial(self.kept.settle, e), lambda: True) for e in endings]

    async def _forward(self, route: Route, jobs: list[Job], call: Call) -> None:
        try:
            await self._regions.forward(route, jobs, call)
        except Exception:
            log.exception("operation_failed")

    def _settle(self, work: Work, job: Job, outcome: JobOutcome) -> None:
        """Take a job's first outcome."""
        job.outcome = outcome
        if isinstance(outcome, Refusal) and outcome.reason is Reason.STORE_UNAVAILABLE:
            self.kept.keep(job.command)
        work.undecided -= 1
        if not work.undecided:
            self.admission.leave(work.admitted)
        wanting = self._hold_reply(work, job)
        if work.may_wait and (wanting or (job.wait_until and job.in_progress)):
            self._spawn(self._wait(work, job, wanting))
        else:
            self._answer(work, job)
        if work.decided is not None:
            work.decided(job)

    def _answer(self, work: Work, job: Job) -> None:
        report(self._observer, job.command, job.outcome, job.route.remote if job.route else None)
        work.answered(job)

    def _hold_reply(self, work: Work, job: Job) -> int:
        """Charge a large reply to the budget. If it cannot be, drop it and return its size."""
        size = job.reply_size()
        if size <= SMALL_REPLY or (size <= job.held and not isinstance(job.outcome, Refusal)):
            return 0
        replies = work.call.replies
        if not job.repeatable:
            replies.adjust(size - job.held)
        elif isinstance(job.outcome, Refusal):
            return size
        elif not work.may_wait and work.reply_bytes + size > BATCH_BYTES:
            job.outcome = REPLY_TOO_LARGE
            return size
        elif not replies.take(size - job.held):
            job.outcome = NO_ROOM
            return size
        job.held = size
        work.reply_bytes += size
        return 0

    async def _wait(self, work: Work, job: Job, wanting: int) -> None:
        """Decide a job again, until it has an answer to give and room for it."""
        replies = work.call.replies
        size = job.detach() + (PARKED_CALL if work.decided is None else PARKED_ON_STREAM)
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
                await self._decide_again(job, work.call, may_wait=not wanting)
                wanting = self._hold_reply(work, job)
        self._answer(work, job)

    async def _wait_on_key(self, job: Job) -> bool:
        """Whether the job should be decided again."""
        assert job.route is not None
        assert job.command is not None
        waiters, left = job.route.engine.waiters, job.wait_until - job.machine.monotonic()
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
            if steps := self._kept_steps([job]):
                await route.engine.submit(steps)
            (job.outcome,) = await route.engine.execute([job.command], job.wanted)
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
