"""Holds an ending back until the work's writes commit, and replays a result that is held back."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from semel._attempt import claims
from semel._attempt.commits import pending, transactions
from semel._attempt.commits.pending import Pending
from semel._attempt.commits.writes import Wait, writes_of
from semel._attempt.ending import ROLLED_BACK, Ending
from semel._transport import wire
from semel.model import Result

if TYPE_CHECKING:
    from semel._attempt.lifecycle import Lifecycle

log = logging.getLogger("semel")


def await_commit(
    attempt: "Lifecycle", ending: Ending, record: Callable[[Ending], Wait | None]
) -> Ending | None:
    """Returns the ending to record now, or None if a commit or rollback will call `record`.

    This is the only place where an ending waits for a commit. What waits refers to no attempt,
    and so to no connection: one that is dropped must still be freed.
    """
    writes, name, held = attempt.writes, attempt.name, None

    def decide() -> Ending:
        allowed: Ending = writes.allow(ending)
        if allowed is ROLLED_BACK:
            log.warning("The outcome at %s is unknown: %s", name, writes.doubt)
        return allowed

    def settle() -> Wait | None:
        wait = record(allowed := decide())
        if held is not None:
            held.settle(allowed is ending)
        return wait

    success = writes.needs_all = ending.failure is None
    if (success or ending.if_committed) and writes.any_open() and writes.allow(ending) is ending:
        if success and attempt.protected:
            result = wire.within_limits(ending.result or Result())
            held = Pending(result, attempt.fingerprints, attempt.attempt, writes, attempt.arguments)
        if transactions.await_commit(writes, settle):
            if held is not None:
                attempt.pending = held
                pending.waiting[attempt.namespace, attempt.scope, attempt.key] = held
            return None
    return decide()


def replay_pending(attempt: "Lifecycle") -> bool:
    """Replays a result that waits for the commit of the transaction that the attempt is in.

    Asking Semel would wait for a commit that cannot come until this call returns.
    """
    found = pending.waiting.get((attempt.namespace, attempt.scope, attempt.key))
    if found is None or not found.encloses(attempt.arguments):
        return False
    if not found.fingerprints.matches(attempt.fingerprints):
        raise claims.mismatch(attempt.name)
    attempt.pending, attempt.replay, attempt.attempt = found, found.result, found.attempt
    transactions.share(found.writes, writes_of(attempt.outer))
    if attempt.outer is not None:
        attempt.outer.acted()
    return True
