"""A call as the service sees it, with nothing of gRPC in it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from semel_server.core.commands import Actor
from semel_server.core.errors import Refusal
from semel_server.service.access import Caller, Role


class Call(Struct):
    """One request from a caller who has passed the method's access check. `rpc` makes it."""

    # Gives the seconds until the caller's deadline, or None if it set none.
    time_remaining: Callable[[], float | None]
    caller: Caller
    actor: Actor
    size: int
    authorization: str
    traceparent: str
    # The handler leaves here what it decided, for traces.
    outcomes: Sequence[object] = ()


class Method(NamedTuple):
    """The least role that may call it, and what makes its serialised response or its refusal."""

    role: Role
    handle: Callable[[Any, Call], Awaitable[bytes | Refusal]]
