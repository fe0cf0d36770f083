"""Faults on the way from a client to the sandbox's server."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from semel._for_server import Endpoint
from semel._for_server.testing import Call, Scheduler, wire
from semel.errors import LeaseLostError, UnavailableError
from semel.v1 import idempotency_pb2 as pb

# In seconds: how often an ending that waits looks whether it may go.
_POLL = 0.01
_LONGEST_WITHHELD = 600.0


@dataclass
class Faults:
    """The faults that a sandbox is injecting now."""

    outage: bool = False
    lose_results: bool = False
    withhold_endings: bool = False
    """Callers are told that their endings have landed, while Semel still sees the work running."""
    withheld: set[Call[Any]] = field(default_factory=set)
    claims: int = 0
    """Grows with each try of a Claim."""

    @contextmanager
    def results_lost(self) -> Iterator[None]:
        before, self.lose_results = self.lose_results, True
        try:
            yield
        finally:
            self.lose_results = before

    @contextmanager
    def endings_withheld(self) -> Iterator[None]:
        """Hold back Complete and Fail calls from the server.

        They go when the block ends, or when a duplicate has found its key in progress and waits.
        """
        self.withhold_endings = True
        try:
            yield
        finally:
            self.withhold_endings = False


class FaultyScheduler(Scheduler):
    """A client's `Scheduler` that injects the sandbox's faults.

    A caller's call fails at once, since a test should not sit through the retries.
    """

    def __init__(self, endpoint: Endpoint, faults: Faults) -> None:
        super().__init__(endpoint)
        self._faults = faults
        # Each call whose result is being lost, by the call that goes in its place.
        self._losing: dict[Call[Any], Call[Any]] = {}
        self._lost_tokens: set[str] = set()

    def add(self, call: Call[Any], now: float) -> None:
        faults = self._faults
        if call.method == "claim":
            faults.claims += 1
            faults.withhold_endings &= not call.waiting
        if faults.withhold_endings and call.method in ("complete", "fail"):
            self._withhold(call, now)
        elif call.persistent and call.request.token in self._lost_tokens:
            self.settle(call, LeaseLostError("the sandbox lost the result"), now)
        elif call.persistent and self._faults.outage:
            self.put_off(call, now + _POLL)
        elif self._faults.outage and call not in self._losing:
            self._fail(call, "the sandbox is in an outage", now)
        elif self._faults.lose_results and not call.persistent and _carries_result(call):
            stand_in = _as_unknown(call)
            self._losing[stand_in] = call
            self._lost_tokens.add(call.request.token)
            super().add(stand_in, now)
        else:
            super().add(call, now)

    def finish(self, call: Call[Any]) -> None:
        self._faults.withheld.discard(call)
        if lost := self._losing.pop(call, None):
            self._fail(lost, "the sandbox lost the result", call.sent_at)
        else:
            super().finish(call)

    def _withhold(self, call: Call[Any], now: float) -> None:
        if call not in self._faults.withheld:
            call.response = (
                pb.CompleteResponse() if call.method == "complete" else pb.FailResponse()
            )
            self.finish(call)
            call = Call(call.method, call.request, wire.read_nothing, _LONGEST_WITHHELD)
            self._faults.withheld.add(call)
        self.put_off(call, now + _POLL)

    def _fail(self, call: Call[Any], cause: str, now: float) -> None:
        call.sent_at, call.deadline = now, 0.0
        self.settle(call, UnavailableError(cause), now)


def _carries_result(call: Call[Any]) -> bool:
    return call.method in ("complete", "fail") and call.request.HasField("result")


def _as_unknown(call: Call[Any]) -> Call[None]:
    """Make a Fail as unknown, to send in place of a result.

    It leaves the record as a crash would, without the wait for the lease to lapse.
    """
    lost = call.request
    request = wire.fail_request(
        lost.namespace, lost.scope, lost.key, lost.token, "unknown", None, "lost by the sandbox"
    )
    return Call("fail", request, wire.read_nothing, call.timeout)
