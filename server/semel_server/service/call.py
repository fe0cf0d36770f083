"""A call as the service sees it, with nothing of gRPC in it."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from semel_server.core.commands import Actor, Command
from semel_server.core.errors import Refusal
from semel_server.core.machine import THIS_MACHINE, Machine
from semel_server.service.access import Caller, Role
from semel_server.service.reply_budget import ReplyAccount

# The most that W3C Trace Context asks anyone to pass on.
_TRACE_CHARACTERS = 512


class Call(Struct):
    """A unary call, or one request on a stream, whose caller has passed the access check.

    `rpc` makes it.
    """

    # When the caller stops listening, by the monotonic clock.
    deadline: float
    caller: Caller
    actor: Actor
    size: int
    authorization: str
    trace_headers: Mapping[str, str]
    replies: ReplyAccount
    # The handler leaves here what it decided, for traces. `command` is set if there was just one.
    outcomes: Sequence[object] = ()
    command: Command | None = None
    # Gives the monotonic clock, and the tokens of grants.
    machine: Machine = THIS_MACHINE

    def time_remaining(self) -> float | None:
        left = self.deadline - self.machine.monotonic()
        return None if left == math.inf else max(left, 0.0)

    @property
    def relayed_metadata(self) -> list[tuple[str, str]]:
        """What goes along to the home region. A stream's trace fields may hold any text."""
        metadata = [("authorization", self.authorization)] if self.authorization else []
        for name in ("traceparent", "tracestate"):
            value = self.trace_headers.get(name, "")
            if 0 < len(value) <= _TRACE_CHARACTERS and value.isascii() and value.isprintable():
                metadata.append((name, value))
        return metadata


class Method(NamedTuple):
    """The least role that may call it, and what makes its serialised response or its refusal."""

    role: Role
    handle: Callable[[Any, Call], Awaitable[bytes | Refusal]]
