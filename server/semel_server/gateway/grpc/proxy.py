"""The unary handler that the guard protects: it asks the service, and gives back its answer."""

import re
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError

from semel._for_server.grpc import Metadata, Reply
from semel_server.gateway.attempts import begin_forwarding, declared_verdict
from semel_server.gateway.grpc.call import GrpcCall
from semel_server.gateway.grpc.metadata import as_metadata, response_metadata
from semel_server.gateway.grpc.upstream import GrpcUpstream, start_unary
from semel_server.gateway.problems import GatewayProblem, instead_of_upstream
from semel_server.gateway.silence import SilenceLimit
from semel_server.gateway.upstream import NotAnswered, NotSent

# The service's own deadline is this many seconds after the gateway's. A handler that runs out of
# time may return anything, and that must not arrive in time to be stored.
_DEADLINE_MARGIN = 1.0
# How the gRPC libraries say that a handler's response was over the service's own limit.
_TOO_LARGE_TO_SEND = re.compile(r"\bsen(t|d|ding) message (larger|exceeds)", re.IGNORECASE)


class GrpcProxy:
    """Forwards one route's unary calls to the service.

    `SilenceLimit` says what `timeout` and `deadline` bound.
    """

    def __init__(self, upstream: GrpcUpstream, timeout: float, deadline: float) -> None:
        self._upstream = upstream
        self._timeout = timeout
        self._deadline = deadline

    async def __call__(self, call: GrpcCall) -> Reply:
        metadata = as_metadata(begin_forwarding(call))
        if call.attempt and call.traffic.too_many_late:
            return _problem(call, GatewayProblem.BUSY, may_have_run=False)
        silence = SilenceLimit(call, self._timeout, self._deadline)
        try:
            reply = await silence.wait(self._ask(call, metadata))
        except NotSent as error:
            call.cause = str(error)
            return _problem(call, GatewayProblem.UPSTREAM_UNREACHABLE, may_have_run=False)
        except NotAnswered as error:
            call.cause = str(error)
            return _problem(call, GatewayProblem.UPSTREAM_FAILED, may_have_run=True)
        except TimeoutError:
            call.cause = "TimeoutError"
            return _problem(call, GatewayProblem.UPSTREAM_TIMEOUT, may_have_run=True)
        call.late_status = reply.code.name if call.late else 0
        return reply

    async def _ask(self, call: GrpcCall, metadata: Metadata) -> Reply:
        # This must time out before the silence limit, which cannot tell that nothing was sent.
        channel = await self._upstream.connected(self._timeout / 2)
        if call.keyed:
            seconds = max(self._timeout, self._deadline) + _DEADLINE_MARGIN
        else:
            seconds = call.context.time_remaining()
        sent = start_unary(channel, call.path, call.data, metadata, seconds)
        try:
            response = await sent
        except AioRpcError:
            response = None
        finally:
            sent.cancel()
        return await _reply(sent, response)


async def _reply(sent: Any, response: bytes | None) -> Reply:
    code, details = await sent.code(), await sent.details() or ""
    if code is StatusCode.OK and response is None:
        raise NotAnswered("no message")
    # gRPC turns some resets into RESOURCE_EXHAUSTED or PERMISSION_DENIED, which would free the key.
    if code is not StatusCode.OK and "RST_STREAM" in details:
        raise NotAnswered("RST_STREAM")
    if code is StatusCode.RESOURCE_EXHAUSTED and _TOO_LARGE_TO_SEND.search(details):
        raise NotAnswered("the response is over the service's limit")
    initial, early = response_metadata(await sent.initial_metadata())
    trailing, outcomes = response_metadata(await sent.trailing_metadata())
    reply = Reply(response, code, details, initial, trailing)
    reply.verdict = declared_verdict(early + outcomes)
    if code is StatusCode.UNIMPLEMENTED:
        # The rules know a generated stub by this error. In other languages it is only a status.
        reply.error = NotImplementedError()
    return reply


def _problem(call: GrpcCall, problem: GatewayProblem, *, may_have_run: bool) -> Reply:
    """Answer in the service's place, and tell the rules what that means for the key."""
    refused, verdict = instead_of_upstream(problem, may_have_run=may_have_run)
    reply = call.reply_to(refused)
    reply.verdict = verdict
    return reply
