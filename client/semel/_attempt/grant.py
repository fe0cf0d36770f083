"""The right to run an operation: a token, and a lease that is kept until the attempt ends."""

import copy
import logging
import math
import sys
from collections.abc import Sequence
from functools import partial

from semel import limits
from semel._attempt.ending import Ending
from semel._attempt.waiting import run_at_most
from semel._transport import wire
from semel._transport.call import Call, may_pass
from semel._transport.recorder import record_name
from semel._transport.renewer import Lease
from semel._transport.session import Session
from semel._transport.sync_async import Driver
from semel.errors import SemelError
from semel.model import Checkpoint, Result, Source
from semel.v1 import idempotency_pb2 as pb

__all__ = ["Grant", "record_name"]

log = logging.getLogger("semel")


class Grant:
    """Sends what only a key's owner may send. A `Lifecycle` makes one from its Claim's answer.

    The lease is renewed for as long as something refers to this, and no ending has landed.
    """

    source: Source | None = None
    """Where the attempt's result comes from, if it looked for an earlier one."""

    _ending: Call[None] | None = None
    # The recorder has the ending, and says so itself if that is delayed.
    _recorder_has_it = False

    def __init__(self, session: Session, scope: str, key: str, claim: Call[None]) -> None:
        self._session = session
        self._scope = scope
        self._key = key
        self._token = token = claim.response.token
        self.attempt = claim.response.attempt
        seconds = wire.read_seconds(claim.response.lease)
        renew = partial(_renewal, session, scope, key, token, seconds)
        self.lease = Lease(self, seconds, claim.sent_at, renew)

    def keep(self) -> None:
        """Starts to renew the lease. Raises RuntimeError if no thread can start."""
        self._session.renewer.keep(self.lease)

    async def save(self, driver: Driver, checkpoint: Checkpoint) -> None:
        session = self._session
        call = _renewal(
            session, self._scope, self._key, self._token, self.lease.seconds, checkpoint
        )
        await driver.run(session.transport, call)
        self.lease.note(call)
        call.result()

    def call_for(self, ending: Ending) -> Call[None] | None:
        """The Complete or Fail to send, if any. Raises if the ending cannot be sent."""
        session = self._session
        names = session.namespace, self._scope, self._key, self._token
        result = None if ending.result is None else wire.within_limits(ending.result)
        if ending.failure is None:
            request = wire.complete_request(*names, Result() if result is None else result)
            if self.source:
                request.source = wire.SOURCES[self.source]
            return Call("complete", request, wire.read_nothing, session.record_timeout)
        # A forked child that exits unwinds through work that its parent is still doing.
        if self.lease.inherited:
            return None
        message = "".join(
            c if c.isprintable() else " " for c in ending.message[: limits.MESSAGE_CHARACTERS]
        )
        request = wire.fail_request(*names, ending.failure, result, message)
        request.unbind = ending.unbind
        if self.source and ending.finishes:
            request.source = wire.SOURCES[self.source]
        timeout = session.record_timeout if ending.finishes else session.timeout
        return Call("fail", request, wire.read_nothing, timeout)

    async def send(self, driver: Driver, call: Call[None]) -> None:
        """Sends an ending and waits for it. The lease is kept until it lands, whoever waits."""
        try:
            self._hand_over(call, math.inf)
            await driver.run(self._session.transport, call)
        except BaseException:
            if not sys.is_finalizing():
                self._session.transport.ensure_started(call)
                self._session.transport.when_done(call, partial(self._ended_unwatched, call))
            raise
        if call.error is not None:
            # The call's own error would form a cycle with it, which keeps the result in memory.
            raise copy.copy(call.error)

    def send_later(
        self, call: Call[None] | None, along: Sequence[Call[None]] = (), caller_waits: float = 0
    ) -> None:
        """Starts to send an ending. `along` are other calls that leave in the same request."""
        # A dying interpreter closes open generators and tasks. By then no thread can run, and
        # one may have stopped with a lock in hand.
        if sys.is_finalizing():
            return
        transport = self._session.transport
        if call is None:
            transport.start(along)
            return
        try:
            self._hand_over_unwatched(call, caller_waits)
            transport.start([call, *along])
        except BaseException:  # Or the recorder would keep the lease for a call that never left.
            transport.ensure_started(call)
            raise

    async def send_within(self, driver: Driver, call: Call[None] | None, seconds: float) -> None:
        """`send_later` and a bounded wait. The endings of one turn of a loop share a request."""
        if not driver.suspends:
            self.send_later(call, caller_waits=seconds)
            self.block(seconds)
        elif call is not None and not sys.is_finalizing():
            self._hand_over_unwatched(call, seconds)
            await run_at_most(self._session.transport, call, seconds)

    async def wait(self, driver: Driver) -> SemelError | None:
        """Waits for what `send_later` started, and returns the error if it did not land."""
        if (call := self._ending) is None:
            return None
        await driver.wait(self._session.transport, call)
        return call.error if call.done else None

    def block(self, seconds: float) -> None:
        if self._ending is not None:
            self._session.transport.wait(self._ending, seconds)

    def let_go(self) -> None:
        self._session.renewer.drop(self.lease)

    def _hand_over(self, call: Call[None], caller_waits: float) -> None:
        # An unknown outcome is not worth keeping: a lease that lapses says the same.
        if call.method == "fail" and call.request.kind == pb.FAILURE_KIND_UNKNOWN:
            call.then = (self.let_go,)
        else:
            self._recorder_has_it = True
            self._session.recorder.take(call, self, caller_waits)

    def _hand_over_unwatched(self, call: Call[None], caller_waits: float) -> None:
        self._ending = call
        self._hand_over(call, caller_waits)
        call.then += (partial(self._ended_unwatched, call),)

    def _ended_unwatched(self, call: Call[None]) -> None:
        if call.error is not None:
            self.warn_unrecorded(call.error)

    def warn_unrecorded(self, error: SemelError) -> None:
        if not (self._recorder_has_it and may_pass(error)):
            name = record_name(self._scope, self._key)
            log.warning(
                "The end of attempt %d at %s is not recorded: %s", self.attempt, name, error
            )


def _renewal(
    session: Session,
    scope: str,
    key: str,
    token: str,
    seconds: float,
    checkpoint: Checkpoint | None = None,
) -> Call[float]:
    request = wire.renew_request(session.namespace, scope, key, token, seconds, checkpoint)
    return Call("renew", request, wire.read_renew, session.timeout)
