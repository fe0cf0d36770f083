"""A key's life as the contract describes it, for the state machine to compare the rules with."""

from dataclasses import dataclass, field
from math import inf

from semel_server.core.record import Checkpoint, Result


@dataclass
class Attempt:
    token: str
    attempt_id: str
    lease: int
    until: int
    has_receipt: bool
    ending: str | None = None
    revoked: bool = False
    unbind: bool = False
    # The account was erased while this was the latest attempt.
    erased: bool = False


@dataclass
class Life:
    """A key from its first grant until it is forgotten."""

    fingerprint: str = ""
    strict: str = ""
    retention: int = 0
    # A checkpoint was erased, and no operator or result has made up for it.
    blind: bool = False
    # Some revoked attempt has sent a result.
    late: bool = False
    # The doubt, if there is one, goes back to a caller that did not reconcile.
    bare: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    # The attempts before this index have been resolved.
    resolved: int = 0
    # Since then, a result has come from an attempt that was thought not to have run.
    contradicted: bool = False
    hold: bool = False
    result: Result | None = None
    checkpoint: Checkpoint | None = None
    expires: float = inf
    forgotten: float = inf

    @property
    def last(self):
        return self.attempts[-1]

    def live(self, now):
        return self.last.ending is None and now < self.last.until

    def unaccounted(self):
        """Whether some attempt may have acted, and no result says so."""
        endings = {attempt.ending for attempt in self.attempts[self.resolved :]}
        doubt = self.contradicted or self.blind or bool(endings & {None, "unknown"})
        return self.result is None and doubt

    def matches(self, fingerprint, strict):
        if self.free():
            return True
        return strict == self.strict if strict and self.strict else fingerprint == self.fingerprint

    def free(self):
        """Whether nothing has seen any payload of this key."""
        return all(a.unbind for a in self.attempts) and not (self.late or self.unaccounted())

    def a_retry_settles_it(self):
        open_ = [a for a in self.attempts[self.resolved :] if a.ending in (None, "unknown")]
        return all(a.has_receipt for a in open_) and not (self.contradicted or self.blind)

    def in_doubt(self, now):
        return self.unaccounted() and not self.live(now)

    def grow_old(self, now):
        """Retention ends only for a result. Any other record stays, and its doubt is held."""
        if self.result is None and now >= self.expires:
            self.hold |= self.unaccounted()
            self.expires = self.forgotten

    def written(self, policy, now):
        self.hold |= policy.hold
        start = max(now, self.last.until) if self.last.ending is None else now
        retention = max(policy.retention, self.retention)
        self.expires = inf if self.hold and self.unaccounted() else start + retention
        may_have_acted = self.unaccounted() or self.result or self.checkpoint
        self.forgotten = self.expires + (policy.tombstone if may_have_acted else 0)
