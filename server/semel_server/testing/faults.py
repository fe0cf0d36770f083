"""Faults on the way from a client to the sandbox's server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from semel._transport import wire
from semel._transport.call import Call
from semel._transport.endpoint import Endpoint
from semel._transport.rpc import Answer, Exchange
from semel.errors import UnavailableError


@dataclass
class Faults:
    outage: bool = False
    lose_results: bool = False


class FaultyExchange(Exchange):
    def __init__(self, endpoint: Endpoint, faults: Faults) -> None:
        super().__init__(endpoint)
        self._faults = faults

    def send(self, calls: list[Call[Any]], timeout: float) -> list[Answer]:
        if self._faults.outage:
            return [_unanswered(call, "the sandbox is in an outage") for call in calls]
        lost = [call for call in calls if self._faults.lose_results and _carries_result(call)]
        sent = [_as_unknown(call) if call in lost else call for call in calls]
        answers = super().send(sent, timeout)
        return [
            _unanswered(call, "the sandbox lost the result") if call in lost else answer
            for call, answer in zip(calls, answers, strict=True)
        ]

    def park(self, call: Call[Any], timeout: float, then: Callable[[Answer], None]) -> None:
        if self._faults.outage:
            then(_unanswered(call, "the sandbox is in an outage"))
        else:
            super().park(call, timeout, then)


def _unanswered(call: Call[Any], cause: str) -> UnavailableError:
    call.deadline = 0.0  # A test should not sit through the client's retries.
    return UnavailableError(cause)


def _carries_result(call: Call[Any]) -> bool:
    return call.method in ("complete", "fail") and call.request.HasField("result")


def _as_unknown(call: Call[Any]) -> Call[None]:
    """Leaves the record as a crash would, without the wait for the lease to lapse."""
    lost = call.request
    request = wire.fail_request(
        lost.namespace, lost.scope, lost.key, lost.token, "unknown", None, "lost by the sandbox"
    )
    return Call("fail", request, wire.read_nothing, call.timeout)
