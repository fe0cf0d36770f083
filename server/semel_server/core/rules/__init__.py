"""The rules of Semel, as pure functions. Nothing else decides anything about a record.

`decide` is the one way in. The engine calls it for every command, and stores what it returns.
"""

from semel_server.core.commands import (
    Abandon,
    Answer,
    Claim,
    Command,
    Finish,
    Lookup,
    Renew,
    Verdict,
)
from semel_server.core.record import Record
from semel_server.core.rules.changes import MAX_HISTORY, MAX_REVOKED, Decision
from semel_server.core.rules.claims import decide_claim, decide_observed
from semel_server.core.rules.owners import decide_abandon, decide_finish, decide_renew
from semel_server.core.rules.repairs import decide_repair
from semel_server.core.rules.runs import runs_of
from semel_server.core.rules.standing import (
    as_of,
    has_content,
    in_doubt,
    is_held,
    is_live,
    is_open,
    matches,
    reap_at,
)
from semel_server.core.rules.withdrawals import decide_withdrawal

__all__ = [
    "MAX_HISTORY",
    "MAX_REVOKED",
    "Decision",
    "as_of",
    "decide",
    "has_content",
    "in_doubt",
    "is_held",
    "is_live",
    "is_open",
    "matches",
    "reap_at",
    "runs_of",
]


def decide(stored: Record | None, command: Command, now: int, serving_since: int = 0) -> Decision:
    """Apply one command. `serving_since` is when this server last regained its store."""
    record = as_of(stored, now)
    if isinstance(command, Claim):
        if command.observed:
            return decide_observed(record, command, now, serving_since)
        return decide_claim(record, command, now, serving_since)
    if isinstance(command, Finish):
        return decide_finish(record, command, now)
    if isinstance(command, Renew):
        return decide_renew(record, command, now)
    if isinstance(command, Abandon):
        return (decide_withdrawal if command.attempt_id else decide_abandon)(record, command, now)
    if not isinstance(command, Lookup):
        return decide_repair(record, command, now, serving_since)
    pending_for = record.lease_ends_at - now if record and is_live(record, now) else 0
    return None, Answer(Verdict.LOOKUP, record, now, pending_for)
