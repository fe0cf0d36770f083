"""What running work sees of its attempt."""

import time
from contextlib import suppress
from contextvars import ContextVar, Token
from typing import Any, TypeVar, overload

from semel import _json
from semel._transport import wire
from semel._transport.call import Call
from semel._transport.renewer import Lease
from semel._transport.session import Session
from semel._transport.sync_async import BLOCKING, SUSPENDING, Driver, finish
from semel._values import keys
from semel.model import Checkpoint

T = TypeVar("T")

_current: ContextVar["Work | None"] = ContextVar("semel.current", default=None)


class Work:
    """What running work may know and do. `semel.current()` returns it."""

    attempt = 0
    """Counts the key's grants from 1. It can serve as a fencing token."""
    previous_unknown = False
    """An earlier attempt may have acted."""
    checkpoint: Checkpoint | None = None
    """The latest recovery point, from this attempt or an earlier one."""

    _token = ""
    _lease: Lease | None = None
    _outer: "Work | None" = None
    _running = False
    _sequence = 0
    _context: "Token[Work | None] | None" = None

    def __init__(self, session: Session, scope: str, key: str) -> None:
        self._session = session
        self.namespace = session.namespace
        self.scope = scope
        self.key = key

    @property
    def lease_lost(self) -> bool:
        """Another attempt has the key, or may have: the lease ran out and is not yet renewed."""
        lease = self._lease
        return lease is None or lease.lost or time.monotonic() > lease.ends_at

    def downstream_key(self, step: str) -> str:
        """An idempotency key for a provider: a UUID that is the same on every attempt."""
        return keys.downstream_key(self.namespace, self.scope, self.key, step)

    @overload
    def load_checkpoint(self) -> Any: ...
    @overload
    def load_checkpoint(self, type: type[T]) -> T | None: ...
    def load_checkpoint(self, type: Any = Any) -> Any:
        """Returns the value that was last saved, as `type`, or None if there is none."""
        return None if self.checkpoint is None else _json.decode(self.checkpoint.data, type)

    def save_checkpoint(self, value: object) -> None:
        """Stores `value` as JSON for later attempts. Raises LeaseLostError after a takeover."""
        finish(self._save_checkpoint(BLOCKING, value))

    async def asave_checkpoint(self, value: object) -> None:
        """`save_checkpoint` for async code."""
        await self._save_checkpoint(SUSPENDING, value)

    async def _save_checkpoint(self, driver: Driver, value: object) -> None:
        if self._lease is None:
            raise RuntimeError("this attempt does not own its key")
        # A save that timed out may still land, so its sequence is never used again.
        self._sequence += 1
        checkpoint = Checkpoint(self._sequence, _json.encode(value))
        call = renewal(
            self._session, self.scope, self.key, self._token, self._lease.seconds, checkpoint
        )
        await driver.run(self._session.transport, call)
        self._lease.note(call)
        call.result()
        if self.checkpoint is None or self.checkpoint.sequence < checkpoint.sequence:
            self.checkpoint = checkpoint

    def _activate(self) -> None:
        self._outer = _running_work()
        self._running = True
        self._context = _current.set(self)

    def _deactivate(self) -> None:
        self._running = False
        context, self._context = self._context, None
        if context is not None:
            with suppress(ValueError):  # A streamed response may end in another context.
                _current.reset(context)


def renewal(
    session: Session,
    scope: str,
    key: str,
    token: str,
    seconds: float,
    checkpoint: Checkpoint | None = None,
) -> Call[float]:
    request = wire.renew_request(session.namespace, scope, key, token, seconds, checkpoint)
    return Call("renew", request, wire.read_renew, session.timeout)


def _running_work() -> Work | None:
    work = _current.get()
    while work is not None and not work._running:
        work = work._outer
    return work


def current() -> Work:
    """Returns the attempt that the calling code runs in. Raises LookupError outside one."""
    work = _running_work()
    if work is None:
        raise LookupError("semel.current() works only inside an idempotent function or block")
    return work
