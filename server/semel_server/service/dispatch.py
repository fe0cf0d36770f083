"""Takes a call's jobs through admission, validation and routing to their outcomes."""

import asyncio
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from semel_server.core.commands import Answer
from semel_server.core.errors import Reason, Refusal
from semel_server.core.limits import KIB
from semel_server.core.observer import Observer
from semel_server.core.timings import Timings
from semel_server.engine.waiters import POLL_INTERVAL
from semel_server.service import fields
from semel_server.service.admission import Admission
from semel_server.service.call import Call
from semel_server.service.decode import OPERATIONS
from semel_server.service.jobs import Job
from semel_server.service.regions import Regions
from semel_server.service.routes import Route, find_route

# More JSON than this in one call is fingerprinted off the event loop.
_INLINE_JSON = 64 * KIB
# A forwarded call waits this many seconds at a time, so that this server can drain.
_REMOTE_WAIT = 2.0


class Dispatcher:
    def __init__(
        self, routes: Mapping[str, Route], regions: Regions, observer: Observer, timings: Timings
    ) -> None:
        self.admission = Admission(timings)
        self._routes = routes
        self._regions = regions
        self._observer = observer
        self._json_thread = ThreadPoolExecutor(1, "semel-json")

    def close(self) -> None:
        self._json_thread.shutdown(wait=False, cancel_futures=True)

    async def run(
        self, jobs: list[Job], call: Call, *, may_wait: bool, relayed: bool = False
    ) -> None:
        """Give every job its outcome. Only a lone job may wait. `relayed` ones must end here."""
        if not jobs:
            return
        taken = self.admission.enter(jobs, call.size)
        try:
            try:
                await self._decide_all(jobs, call, may_wait, relayed)
            finally:
                self.admission.leave(taken)
            if jobs[0].wait:
                await self._wait(jobs[0], call)
        finally:
            self._report(jobs, call)

    async def _decide_all(self, jobs: list[Job], call: Call, may_wait: bool, relayed: bool) -> None:
        if call.size > _INLINE_JSON and _json_size(jobs) > _INLINE_JSON:
            by_route = await asyncio.get_running_loop().run_in_executor(
                self._json_thread, self._decode, jobs, call, may_wait
            )
        else:
            by_route = self._decode(jobs, call, may_wait)
        if len(by_route) == 1:
            await self._decide(*by_route.popitem(), call, relayed)
        elif by_route:
            await asyncio.gather(*(self._decide(*it, call, relayed) for it in by_route.items()))

    def _decode(self, jobs: list[Job], call: Call, may_wait: bool) -> dict[Route, list[Job]]:
        by_route: dict[Route, list[Job]] = {}
        for job in jobs:
            if job.outcome is not None:
                continue
            role, decode = OPERATIONS[job.kind]
            try:
                call.caller.require(role)
                route = find_route(self._routes, job.namespace, call.caller)
                if job.kind in ("claim", "lookup") and job.request.HasField("wait"):
                    job.wait = fields.wait(job.request.wait)
                    if job.wait and not may_wait:
                        raise fields.invalid("wait must be unset inside a Batch")
                job.command = decode(job.request, route.policy, call.actor)
            except Refusal as refusal:
                job.outcome = refusal.with_traceback(None)
            else:
                by_route.setdefault(route, []).append(job)
        return by_route

    async def _decide(self, route: Route, jobs: list[Job], call: Call, relayed: bool) -> None:
        refusal = route.blocked and await self._regions.await_agreement(route)
        if relayed and route.decider != f"home {self._regions.name}":
            refusal = Refusal(
                Reason.PLACEMENT_CONFLICT,
                f"region {self._regions.name} is not the home of {route.policy.namespace}",
            )
        if refusal:
            for job in jobs:
                job.outcome = refusal
        elif route.remote:
            # A call that may wait is forwarded later, once it counts as parked.
            if not jobs[0].wait:
                await self._regions.forward(route, jobs, call)
        else:
            outcomes = await route.engine.execute([job.command for job in jobs if job.command])
            for job, outcome in zip(jobs, outcomes, strict=True):
                job.outcome = outcome

    async def _wait(self, job: Job, call: Call) -> None:
        if job.command is None or isinstance(job.outcome, Refusal):
            return
        route = self._routes[job.namespace]
        with self.admission.parking(call.size) as allowed:
            job.wait = min(job.wait, _time_to_wait(call)) if allowed else 0.0
            if isinstance(job.outcome, Answer):
                job.outcome = await route.engine.wait(job.command, job.outcome, job.wait)
            else:
                await self._wait_at_home(route, job, call)

    async def _wait_at_home(self, route: Route, job: Job, call: Call) -> None:
        deadline = time.monotonic() + job.wait
        while True:
            left = max(deadline - time.monotonic(), 0.0)
            job.wait, job.outcome = min(left, _REMOTE_WAIT), None
            await self._regions.forward(route, [job], call)
            if left <= _REMOTE_WAIT or route.engine.waiters.released or not job.in_progress_at_home:
                return
            # A home that is draining, or has too many waiters, answers at once.
            await asyncio.sleep(POLL_INTERVAL)

    def _report(self, jobs: list[Job], call: Call) -> None:
        """A cancelled call may have jobs without an outcome. The engine reports those."""
        observer = self._observer
        for job in jobs:
            if isinstance(job.outcome, Refusal):
                observer.refused(job.outcome, job.command)
            elif job.command is not None:
                if isinstance(job.outcome, Answer):
                    observer.decided(job.command, job.outcome)
                elif job.outcome is not None:
                    observer.forwarded(job.command, self._routes[job.namespace].remote or "")
        call.outcomes = [job.outcome for job in jobs]


def _json_size(jobs: list[Job]) -> int:
    return sum([len(job.request.json_payload) for job in jobs if job.kind == "claim"])


def _time_to_wait(call: Call) -> float:
    """Leaves time for a last decision, and for the reply, before the call's deadline."""
    left = call.time_remaining()
    return float("inf") if left is None else max(0.0, left - min(max(left / 5, 0.1), 1.0))
