"""One gRPC call on its way through the gateway."""

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import Any

from grpc import StatusCode

from semel._for_server.grpc import PROBLEM_TRAILER, PUSHBACK_TRAILER, REPLAYED, Metadata, Reply
from semel_server.gateway.exchange import Exchange, Traffic
from semel_server.gateway.grpc.metadata import as_metadata
from semel_server.gateway.headers import RawHeaders
from semel_server.gateway.problems import GatewayProblem, Refused

_CODES = {
    GatewayProblem.MALFORMED: StatusCode.INVALID_ARGUMENT,
    GatewayProblem.TOO_SLOW: StatusCode.DEADLINE_EXCEEDED,
    GatewayProblem.INTERNAL: StatusCode.INTERNAL,
    GatewayProblem.UNKNOWN_METHOD: StatusCode.UNIMPLEMENTED,
    GatewayProblem.UPSTREAM_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
}


class GrpcCall(Exchange):
    """The state of one gRPC call in the gateway.

    It has a task of its own, since gRPC cancels a handler whose caller has gone. The guard takes it
    in place of a server's context. `report` logs what has been noted on it.
    """

    has_key = False
    data = b""
    """A unary call's request, which goes on exactly as it came."""

    def __init__(
        self,
        traffic: Traffic,
        path: str,
        headers: RawHeaders,
        context: Any,
        report: Callable[[Exchange], None],
    ) -> None:
        # The log has the method's name only once it is known to be one of the service's.
        super().__init__(traffic, "", headers)
        self.path = path
        self.context = context
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        """What the caller is to be sent. It is cancelled if the caller goes first."""
        self._report = report
        self._reported = False

    @property
    def keyed(self) -> bool:
        return self.has_key

    @property
    def late(self) -> bool:
        return self in self.traffic.late

    @cached_property
    def metadata(self) -> Metadata:
        return as_metadata(self.headers)

    def invocation_metadata(self) -> Metadata:
        return self.metadata

    def dismiss_client(self, refused: Refused) -> None:
        self.traffic.late.add(self)
        self.answer(self.reply_to(refused))

    def reply_to(self, refused: Refused) -> Reply:
        """Make the gRPC reply for one of the gateway's own refusals."""
        problem = refused.problem
        self.problem = problem.slug
        reply = Reply(
            code=_CODES.get(problem, StatusCode.UNAVAILABLE),
            details=f"{problem.title}. {refused.detail}",
            trailing=[(PROBLEM_TRAILER, problem.slug)],
        )
        if problem.retry_after:
            reply.trailing.append((PUSHBACK_TRAILER, str(problem.retry_after * 1000)))
        return reply

    def answer(self, reply: Reply) -> None:
        """Send the reply to the caller, and log the call. Later replies are ignored."""
        if self._reported:
            return
        if not self.forwarded:
            self.replayed = REPLAYED in reply.trailing
            if not self.replayed:
                self.problem = str(dict(reply.trailing).get(PROBLEM_TRAILER, ""))
        if not self.reply.done():
            self.status = reply.code.name
            self.reply.set_result(reply)
        self._reported = True
        self._report(self)
